package launchers

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline/group"
	"github.com/verbline/verbline/internal/testkit/child"
)

var (
	stalled  = flag.Int("stalled", -1, "in a rank: the rank that reads nothing until the others are done with each other")
	patience = flag.Duration("patience", 2*time.Minute, "in a rank: how long the whole job may take")
)

func TestMain(m *testing.M) { child.Main(m, rankMain) }

func rankMain() {
	flag.Parse()
	ctx, cancel := context.WithTimeout(context.Background(), *patience)
	defer cancel()
	if err := beRank(ctx, *stalled); err != nil {
		fmt.Println("failed:", err)
		os.Exit(1)
	}
}

// sizes lie around the boundaries of the default and of the smallest settings.
// Together they are more than a receiver's queue and buffers can hold.
var sizes = []int{0, 1, 63, 64, 65, 1000, 4095, 4096, 4097, 7136, 7137, 65535, 65536, 65537, 200 << 10, 12}

// beRank exchanges messages with every rank, and prints one line about it.
func beRank(ctx context.Context, stalled int) error {
	g, err := group.Join(ctx, group.Config{})
	if err != nil {
		return err
	}
	if err := allToAll(ctx, g, stalled); err != nil {
		return fmt.Errorf("rank %d: %w", g.Rank(), err)
	}
	var paths []string
	for rank := range g.Size() {
		if path, ok := g.Path(rank); ok {
			paths = append(paths, path.String())
		} else {
			paths = append(paths, "none")
		}
	}
	fmt.Printf("rank %d of %d: segments %v, paths %v\n", g.Rank(), g.Size(), segments(), paths)
	if err := g.Barrier(ctx); err != nil {
		return err
	}
	return g.Close()
}

// segments returns the sizes of the group's mappings, as the kernel has them.
func segments() (sizes []uint64) {
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		var start, end uint64
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err == nil && strings.Contains(line, "memfd:verbline-group") {
			sizes = append(sizes, end-start)
		}
	}
	return sizes
}

func allToAll(ctx context.Context, g *group.Group, stalled int) error {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	check := func(err error) {
		if err != nil {
			fail(err)
		}
	}
	var flowing sync.WaitGroup
	held := make(chan struct{})
	for to := range g.Size() {
		if to == stalled {
			go func() { check(send(ctx, g, to)); close(held) }()
		} else {
			flowing.Go(func() { check(send(ctx, g, to)) })
		}
	}
	if g.Rank() != stalled {
		check(receive(ctx, g))
	}
	flowing.Wait()
	if stalled < 0 {
		return context.Cause(ctx)
	}
	select {
	case <-held:
		check(errors.New("a rank that reads nothing took everything"))
	default:
	}
	if check(g.Barrier(ctx)); g.Rank() == stalled {
		check(receive(ctx, g))
	}
	<-held
	return context.Cause(ctx)
}

// checksum covers a message's body, its two ranks and its place in the order.
func checksum(body []byte, from, to, n int) uint32 {
	return crc32.Update(uint32(from<<20|to<<10|n), crc32.IEEETable, body)
}

// size gives each pair of ranks the sizes in another order.
func size(from, to, n int) int { return sizes[(3*from+to+n)%len(sizes)] }

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 256<<10)
	for at := 0; at < len(b); at += 8 {
		binary.LittleEndian.PutUint64(b[at:], rand.Uint64())
	}
	return b
})

// send ends each message with its checksum, if it has the room.
func send(ctx context.Context, g *group.Group, to int) error {
	var msg []byte
	for n := range sizes {
		msg = append(msg[:0], noise()[rand.N(4096):][:size(g.Rank(), to, n)]...)
		if body := len(msg) - 4; body >= 0 {
			binary.LittleEndian.PutUint32(msg[body:], checksum(msg[:body], g.Rank(), to, n))
		}
		if err := g.Send(ctx, to, msg); err != nil {
			return err
		}
	}
	return nil
}

func receive(ctx context.Context, g *group.Group) error {
	var buf []byte
	next := make([]int, g.Size())
	for range g.Size() * len(sizes) {
		msg, from, err := g.Recv(ctx, buf)
		if err != nil {
			return err
		}
		n, body := next[from], len(msg)-4
		if len(msg) != size(from, g.Rank(), n) ||
			body >= 0 && binary.LittleEndian.Uint32(msg[body:]) != checksum(msg[:body], from, g.Rank(), n) {
			return fmt.Errorf("message %d from rank %d is damaged", n, from)
		}
		next[from], buf = n+1, msg
	}
	return nil
}
