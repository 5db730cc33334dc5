//go:build linux

package soak

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/quota"
)

var (
	duration = flag.Duration("soak", 2*time.Second, "how long TestSoak runs")
	kills    = flag.Int("kills", 80, "how many processes TestKills kills on each path")
)

// A census is what the process holds while nothing is connected.
type census struct {
	goroutines, descriptors, segments, mappings int
	heap                                        uint64
}

func takeCensus(t *testing.T) census {
	runtime.GC()
	runtime.GC() // the first only moves pooled buffers aside
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, err := os.ReadDir("/proc/self/fd")
	maps, err2 := os.ReadFile("/proc/self/maps")
	if err := errors.Join(err, err2); err != nil {
		t.Fatal(err)
	}
	segments := bytes.Count(maps, []byte("memfd:")) - bytes.Count(maps, []byte("memfd:verbline-table")) // each Node keeps its table of connections
	return census{runtime.NumGoroutine(), len(descriptors), segments, bytes.Count(maps, []byte("\n")), memory.HeapAlloc}
}

// within allows for the runtime's threads and the pools, which follow the peak
// load, and for a poller that load has started since the base.
func (c census) within(base census) bool {
	return c.goroutines <= base.goroutines+2 && c.descriptors <= base.descriptors && c.segments == 0 &&
		c.mappings <= base.mappings+96 && c.heap <= base.heap+8<<20
}

// ofTheDevice is the most that an open device holds with no connection.
var ofTheDevice = map[quota.Resource]int64{
	quota.HCAHandle: 1, quota.PD: 1, quota.MR: 1, quota.PinnedBytes: int64(os.Getpagesize()),
	quota.CQ: int64(runtime.GOMAXPROCS(0)), quota.HCAObject: int64(2 + runtime.GOMAXPROCS(0)),
}

// settle waits for connections that are still closing, and fails if growth remains.
func settle(t *testing.T, base census, nodes ...*verbline.Node) {
	t.Helper()
	var now census
	var held []quota.Usage
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		now, held = takeCensus(t), nil
		for _, node := range nodes {
			for _, u := range node.Quota().Usage() {
				if u.Use > ofTheDevice[u.Resource] {
					held = append(held, u)
				}
			}
		}
		if len(held) == 0 && (base == census{} || now.within(base)) {
			return
		}
	}
	t.Fatalf("the process holds %+v and at first held %+v; still charged: %+v", now, base, held)
}

func TestKills(t *testing.T) {
	for _, path := range []verbline.Path{verbline.PathSHM, verbline.PathRDMA} {
		t.Run(path.String(), func(t *testing.T) {
			const lanes = 4
			var survivors []*survivor
			var nodes []*verbline.Node
			for range lanes {
				s := newSurvivor(t, path)
				survivors, nodes = append(survivors, s), append(nodes, s.node)
			}
			settle(t, census{}, nodes...)
			base := takeCensus(t)
			var midway atomic.Int64
			var running sync.WaitGroup
			for _, s := range survivors {
				running.Go(func() {
					for i := 0; i < *kills/lanes && !t.Failed(); i++ {
						if pieces, err := s.outlive(); err != nil {
							t.Error(err)
						} else if pieces > 0 {
							midway.Add(1)
						}
					}
				})
			}
			running.Wait()
			if t.Logf("%d kills, %d of them amid traffic", *kills, midway.Load()); midway.Load() == 0 {
				t.Error("no victim lived to echo anything")
			}
			settle(t, base, nodes...)
		})
	}
}

// A load does one piece of work from start to end.
type load struct {
	name string
	once func() error
	done atomic.Int64
}

func TestSoak(t *testing.T) {
	loads := []*load{{name: "lossy rdma", once: lossyFabric(t)}}
	nodes, once := cutFabric(t)
	loads = append(loads, &load{name: "cut rdma", once: once})
	for _, path := range []verbline.Path{verbline.PathSHM, verbline.PathRDMA, verbline.PathTCP} {
		node, once := churn(t, path)
		nodes, loads = append(nodes, node), append(loads, &load{name: path.String(), once: once})
		if path != verbline.PathTCP {
			s := newSurvivor(t, path)
			nodes, loads = append(nodes, s.node), append(loads, &load{name: "kills on " + path.String(), once: func() error {
				_, err := s.outlive()
				return err
			}})
		}
	}
	// Growth shows between phases, when all is quiet.
	var base census
	phase := min(*duration/3, 30*time.Second)
	for start := time.Now(); (base == census{} || time.Since(start) < *duration) && !t.Failed(); {
		var running sync.WaitGroup
		end := time.Now().Add(phase)
		for _, l := range loads {
			running.Go(func() {
				for more := true; more && !t.Failed(); more = time.Now().Before(end) {
					if err := l.once(); err != nil {
						t.Errorf("%s: %v", l.name, err)
					}
					l.done.Add(1)
				}
			})
		}
		running.Wait()
		if settle(t, base, nodes...); base == (census{}) {
			base, start = takeCensus(t), time.Now().Add(-phase)
		}
	}
	for _, l := range loads {
		t.Logf("%s: %d rounds", l.name, l.done.Load())
	}
	t.Logf("at first %+v, at last %+v", base, takeCensus(t))
}

// churn returns a load of several connections at once: a stream, messages, and remote memory.
func churn(t *testing.T, path verbline.Path) (*verbline.Node, func() error) {
	host := bench.RandomLoopback()
	node, err := bench.Endpoint{Path: path, Host: host, Software: path == verbline.PathRDMA}.Open()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = node.Close() })
	return node, func() error {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		l, err := (&verbline.ListenConfig{Node: node}).Listen(ctx, "tcp", netip.AddrPortFrom(host, 0).String())
		if err != nil {
			return err
		}
		defer l.Close()
		var errs [3]error
		var running sync.WaitGroup
		for i := range errs {
			a, err := (&verbline.Dialer{Node: node}).DialContext(ctx, "tcp", l.Addr().String())
			if err != nil {
				return err
			}
			b, err := l.Accept()
			if err != nil {
				return err
			}
			running.Go(func() {
				if i == 2 {
					errs[i] = withRemote(ctx, node, node, a, b, func(r *verbline.Remote) error { return accessRemotely(ctx, r) })
				} else {
					errs[i] = echoPieces(ctx, a, b, i == 1, 1+rand.IntN(100))
				}
			})
		}
		running.Wait()
		return errors.Join(errs[:]...)
	}
}

func echoPieces(ctx context.Context, a, b net.Conn, messages bool, count int) error {
	var echoing sync.WaitGroup
	echoing.Go(func() {
		_ = echo(b, messages)
		_ = b.Close()
	})
	_, err := converse(ctx, a, messages, count)
	echoing.Wait()
	return err
}

// withRemote makes a Channel of a and b, and gives use a Region of b's Node.
func withRemote(ctx context.Context, holding, node *verbline.Node, a, b net.Conn, use func(*verbline.Remote) error) error {
	var owning sync.WaitGroup
	defer b.Close()
	defer a.Close()
	var owner *verbline.Channel
	var ownerErr error
	owning.Go(func() { owner, ownerErr = node.NewChannel(ctx, b, verbline.ChannelConfig{}) })
	holder, err := holding.NewChannel(ctx, a, verbline.ChannelConfig{})
	if owning.Wait(); err != nil || ownerErr != nil {
		return errors.Join(err, ownerErr)
	}
	defer owner.Close()
	defer holder.Close()
	region, err := node.NewRegion(1<<20, verbline.ReadWrite)
	if err != nil {
		return err
	}
	defer region.Close()
	handle, err := region.Handle(verbline.ReadWrite)
	if err != nil {
		return err
	}
	remote, err := holder.Attach(ctx, handle)
	if err != nil {
		return err
	}
	return use(remote)
}

func accessRemotely(ctx context.Context, remote *verbline.Remote) error {
	for range 10 {
		want := piece(rand.Int())
		got, offset := make([]byte, len(want)), rand.Int64N(int64(1<<20-len(want)+1))
		if err := errors.Join(remote.Write(ctx, want, offset), remote.Read(ctx, got, offset)); err != nil {
			return err
		}
		if !bytes.Equal(got, want) {
			return fmt.Errorf("%w: %d remote bytes at %d", errDamaged, len(want), offset)
		}
	}
	return nil
}

// lossyFabric returns a load on two software devices whose network, in memory, loses packets.
func lossyFabric(t *testing.T) func() error {
	network := simnet.NewNetwork(rand.Uint64())
	t.Cleanup(network.Close)
	network.SetFaults(simnet.Faults{Loss: 0.01})
	var engines [2]*rdma.Engine
	var host netip.Addr
	for i := range engines {
		host = bench.RandomLoopback()
		driver, err := network.Attach(host, simnet.Profile{})
		if err != nil {
			t.Fatal(err)
		}
		engines[i] = rdma.New(rdma.Config{
			Driver: driver, CQSize: 1024, RetryCount: 7, RNRRetryCount: 7, AckTimeout: 134 * time.Millisecond,
			PeerTimeout: patience, Quota: quota.NewRoot(), Report: func(report.Event) {},
		})
		t.Cleanup(engines[i].Close)
	}
	l := engines[1].Listen([]rdma.Protocol{native.Protocol{}}, netip.AddrPortFrom(host, 7), rdma.ListenOptions{})
	t.Cleanup(l.Close)
	return func() error {
		ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
		defer cancel()
		dialed, _, err := engines[0].Dial(ctx, native.Protocol{}, l.Addr(), rdma.DialOptions{})
		if err != nil {
			return err
		}
		a := stream.New(dialed, stream.Config{Linger: time.Second})
		select {
		case accepted := <-l.Accepted():
			return echoPieces(ctx, a, stream.New(accepted.Link, stream.Config{Linger: time.Second}), false, 1+rand.IntN(20))
		case <-ctx.Done():
			return errors.Join(ctx.Err(), a.Close())
		}
	}
}
