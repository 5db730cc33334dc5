//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/exampletest"
)

func TestMain(m *testing.M) { child.Main(m, main) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCommand(t *testing.T) {
	host := exampletest.NewHost(verbline.PathSHM)
	server := exampletest.Serve(t, host.Command(t, "serve", host.AnyPort(), "80"))
	do := func(verb string, args ...string) child.Result {
		return child.Run(t, host.Command(t, append([]string{verb, server.Addr}, args...)...))
	}
	do("get", "colour").Expect(t, 1, "not in the cache")
	do("set", "colour", "green").Expect(t, 0)
	do("get", "colour").Expect(t, 0, "green")
	do("set", "colour", "").Expect(t, 1, "from 1 to")
	do("get", strings.Repeat("k", maxKey+1)).Expect(t, 1, "a key may have")

	// Two of the largest values do not fit together.
	largest := fillValue(make([]byte, maxValue), 1, 1)
	for _, key := range []string{"first", "second"} {
		set := host.Command(t, "set", server.Addr, key, "-")
		set.Stdin = bytes.NewReader(largest)
		child.Run(t, set).Expect(t, 0)
	}
	if got := do("get", "second").Expect(t, 0).Stdout; got != string(largest) {
		t.Errorf("got %d bytes that differ from those set", len(got))
	}
	do("get", "first").Expect(t, 1, "not in the cache")
	check(t, server.Signal(os.Interrupt))
	server.Wait().Expect(t, 0)
}

const recordSize = 16

func record(key, version uint32, size int) []byte {
	b := binary.LittleEndian.AppendUint64(make([]byte, 0, recordSize), uint64(key)<<32|uint64(version))
	return binary.LittleEndian.AppendUint64(b, uint64(size))
}

// fillValue repeats a record of the key, a version and the size, so that any part
// of another value shows.
func fillValue(value []byte, key, version uint32) []byte {
	for n := copy(value, record(key, version, len(value))); n < len(value); {
		n += copy(value[n:], value[:n])
	}
	return value
}

func isWhole(value []byte, key uint32) bool {
	return bytes.HasPrefix(value, record(key, binary.LittleEndian.Uint32(value), len(value))) &&
		bytes.HasPrefix(value, value[recordSize:])
}

// churn gets and sets a few keys, with values of any size up to largest, and checks
// all that it gets. It calls progress after every few hits. Most of its time goes
// to copying values, so that a signal often stops it in the middle of one.
func churn(ctx context.Context, c *client, largest int, progress func()) error {
	buf := make([]byte, 64+largest)
	for hits := 0; ; {
		key := rand.Uint32N(12)
		size := 64 + rand.N(largest>>(rand.N(2)*rand.N(12)))
		if err := c.set(ctx, fmt.Sprint(key), fillValue(buf[:size], key, rand.Uint32())); err != nil {
			return err
		}
		for i := range uint32(8) { // its own key, and now and then another
			key := (key + i/7*rand.Uint32N(12)) % 12
			switch got, err := c.get(ctx, fmt.Sprint(key), buf); {
			case errors.Is(err, errMiss):
			case err != nil:
				return err
			case !isWhole(got, key):
				return fmt.Errorf("key %d gave a torn value, or another's", key)
			default:
				hits++
			}
		}
		if hits >= 8 {
			hits = 0
			progress()
		}
	}
}

func TestClientsThatStopAndDieSeeOnlyWholeValues(t *testing.T) {
	// Only on shm can a stopped client be in the middle of a copy.
	rounds := map[verbline.Path]int{verbline.PathSHM: 32, verbline.PathRDMA: 12, verbline.PathTCP: 12}
	for path, largest := range map[verbline.Path]int{verbline.PathSHM: 2 << 20, verbline.PathRDMA: 256 << 10, verbline.PathTCP: 256 << 10} {
		t.Run(path.String(), func(t *testing.T) {
			role := child.NewRole(t, "client", func(args []string) {
				c, err := connect(t.Context(), exampletest.NewHost(path).Node(t), args[0])
				check(t, err)
				check(t, churn(t.Context(), c, largest, func() { fmt.Println("progress") }))
			})
			t.Parallel()
			ctx, cancel := context.WithTimeout(t.Context(), exampletest.Patience)
			defer cancel()
			node, address := startServer(ctx, t, path, 3*largest)
			start := func() *child.Process { return child.Start(t, role.Command(t, address)) }
			clients := []*child.Process{start(), start(), start()}
			for round := range rounds[path] {
				i := rand.N(len(clients))
				advance(t, clients[i])
				time.Sleep(rand.N(2 * time.Millisecond))
				check(t, clients[i].Signal(syscall.SIGSTOP))
				time.Sleep(rand.N(3 * grace)) // the others evict what it is using
				if round%4 > 0 {
					check(t, clients[i].Signal(syscall.SIGCONT))
					advance(t, clients[i])
					continue
				}
				check(t, clients[i].Kill())
				clients[i].Wait().Expect(t, -1)
				clients[i] = start()
			}
			for _, c := range clients {
				advance(t, c)
				check(t, c.Kill())
				c.Wait().Expect(t, -1)
			}

			// No room stays with the dead: one value can have all of it.
			c, err := connect(ctx, node, address)
			check(t, err)
			check(t, errors.Join(c.set(ctx, "all", make([]byte, 3*largest)), c.calls.Close()))
		})
	}
}

// If a reservation could be evicted as a value can, two writers might take the
// room from each other for ever.
func TestAReservationKeepsItsRoomWhileItIsFilled(t *testing.T) {
	const size = 4096
	ctx, cancel := context.WithTimeout(t.Context(), exampletest.Patience)
	defer cancel()
	node, address := startServer(ctx, t, verbline.PathSHM, size)
	c, err := connect(ctx, node, address)
	check(t, err)
	defer c.calls.Close()

	first, err := c.call(ctx, opReserve, size, "first")
	check(t, err)
	brief, stop := context.WithTimeout(ctx, 2*grace)
	defer stop()
	if err := c.set(brief, "second", make([]byte, size)); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("while the arena is reserved, a set gives %v", err)
	}
	_, err = c.call(ctx, opCommit, binary.LittleEndian.Uint64(first), "")
	check(t, errors.Join(err, c.set(ctx, "second", make([]byte, size))))
}

// startServer serves a cache until ctx ends, and returns a Node for its clients.
func startServer(ctx context.Context, t *testing.T, path verbline.Path, arenaSize int) (_ *verbline.Node, address string) {
	host := exampletest.NewHost(path)
	node := host.Node(t)
	listener, err := (&verbline.ListenConfig{Node: node}).Listen(ctx, "tcp", host.AnyPort())
	check(t, err)
	var server sync.WaitGroup
	t.Cleanup(server.Wait)
	server.Go(func() {
		if err := serve(ctx, node, listener, arenaSize); err != nil {
			t.Error(err)
		}
	})
	return exampletest.NewHost(path).Node(t), listener.Addr().String()
}

// advance waits until a client has made progress since the call.
func advance(t *testing.T, client *child.Process) {
	t.Helper()
	for client.Stdout.Await(t, "progress"); client.Stdout.Buffered() > 0; {
		client.Stdout.Await(t, "progress")
	}
	client.Stdout.Await(t, "progress")
}
