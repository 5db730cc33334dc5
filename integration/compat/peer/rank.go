package main

import (
	"io"
	"sync"

	"github.com/verbline/verbline/group"
)

// beRank sends messages of every size to every other rank, and checks theirs.
// paths names the path that this rank must take to each rank.
func beRank(paths []string) {
	g := get(group.Join(ctx, group.Config{}))
	expect(g.Size() == len(paths), "the group has %d ranks", g.Size())
	expect((g.SharedBytes() > 0) == (paths[g.Rank()] == "shm"), "the segment has %d bytes", g.SharedBytes())
	message := func(from, to, i int) []byte { return data(100*from+10*to+i, sizes[i%len(sizes)]) }
	count := 3 * len(sizes)

	var senders sync.WaitGroup
	for to := range g.Size() {
		if to == g.Rank() {
			continue
		}
		senders.Go(func() {
			for i := range count {
				must(g.Send(ctx, to, message(g.Rank(), to, i)))
			}
			path, _ := g.Path(to)
			expect(path.String() == paths[to], "the path to rank %d is %v, want %s", to, path, paths[to])
		})
	}
	received := make([]int, g.Size())
	for range count * (g.Size() - 1) {
		got, from, err := g.Recv(ctx, nil)
		must(err)
		expectBytes(got, message(from, g.Rank(), received[from]))
		received[from]++
	}
	senders.Wait()
	for range 20 {
		must(g.Barrier(ctx))
	}
	if g.Rank() == 0 { // it sees the others leave, and none of them die
		_, _, err := g.Recv(ctx, nil)
		expectError(err, io.EOF)
	}
	must(g.Close())
}
