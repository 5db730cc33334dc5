//go:build kernel

package rdma

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net/netip"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/guest"
	"github.com/verbline/verbline/internal/verbs/ibverbs"
)

func kernelNode(t *testing.T, tune ...func(*Config)) *node {
	return newNode(t, ibverbs.New(), guest.Local(t).Addr, append([]func(*Config){unhurried}, tune...)...)
}

// sinkRole is a server that answers each stream's end with its checksum.
func sinkRole(t *testing.T) guest.Command {
	return guest.Role(t, "sink", func() {
		n := kernelNode(t, func(c *Config) {
			c.Report = func(event report.Event) { fmt.Printf("event %+v\n", event) } // shown if the test fails
		})
		l := n.listen(t)
		stop := make(chan struct{})
		var wg sync.WaitGroup
		wg.Go(func() {
			for {
				select {
				case a := <-l.Accepted():
					c := newEnd(t, a.Link, a.Addrs)
					go func() {
						sum := crc32.NewIEEE()
						if _, err := io.Copy(sum, c); err == nil {
							_, _ = c.Write(sum.Sum(nil)) // the client checks what arrives
						}
						_ = c.Close()
					}()
				case <-stop:
					return
				}
			}
		})
		fmt.Println("listening", l.Addr())
		for guest.Line() != "" {
			fmt.Println("queue pairs", n.stats().QPs)
		}
		close(stop)
		wg.Wait()
		n.Close() // without lingering for clients that are gone
	})
}

func startSink(t *testing.T, role guest.Command) (*guest.Process, netip.AddrPort) {
	p := guest.Peer(t).Start(t, role)
	return p, netip.MustParseAddrPort(p.Await(t, "listening"))
}

// finishSum ends a stream to the sink, which has been sent data.
func finishSum(c end, data []byte) error {
	if err := c.CloseWrite(); err != nil {
		return err
	}
	return read(c, binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(data)))
}

func sendToSink(c end, data []byte) error {
	if _, err := c.Write(data); err != nil {
		return err
	}
	return finishSum(c, data)
}

func TestKernelRemoteAccess(t *testing.T) {
	n := kernelNode(t)
	l := n.listen(t)
	a, b := n.dial(t, l.Addr()), accept(t, l)
	grow(t, a, b, firstWindow)
	guest.Eventually(t, "the windows go back", func() bool { return kernelPinned() <= 2*32<<10 })
	remoteAccess(t, a, b, 1<<20)

	write(t, a, pattern()[:5000])
	transfer(t, b, a, 1)
	a.link.fail(faultClosed)
	check(t, read(b, pattern()[:5000]))
	wantError(t, readError(b), syscall.ECONNRESET)
}

func TestKernelLoss(t *testing.T) {
	_, addr := startSink(t, sinkRole(t))
	patient := kernelNode(t, func(c *Config) { c.PeerTimeout = peerTimeout }).dial(t, addr)
	hasty := kernelNode(t, func(c *Config) { c.RetryCount = 0 }).dial(t, addr)
	out, back := guest.Local(t).Netem(t, "loss 3%"), guest.Peer(t).Netem(t, "loss 3%")
	failed := start(func() error { return sendToSink(hasty, pattern()[:2<<20]) })
	check(t, sendToSink(patient, pattern()[:2<<20]))
	wantError(t, failed(), nil, "retry", "rxe0 port 1", addr.String())
	if dropped := out.Dropped(t); dropped == 0 || back.Dropped(t) == 0 {
		t.Errorf("netem dropped %d packets on the way out and %d back", dropped, back.Dropped(t))
	}
}

func TestKernelCable(t *testing.T) {
	_, addr := startSink(t, sinkRole(t))
	n := kernelNode(t)
	c, data := n.dial(t, addr), pattern()[:2<<20]
	write(t, c, data[:1<<20])
	plug := guest.PullCable(t)
	written := startWrite(c, data[1<<20:])
	_, err := n.tryDial(t, addr, nil, time.Second)
	wantReason(t, err, report.PortDown, "rxe0 port 1")
	time.Sleep(2 * time.Second) // the outage itself
	plug()
	check(t, written())
	check(t, finishSum(c, data))
	guest.Eventually(t, "the port's return is reported", func() bool { return len(n.events(report.EventPortUp)) > 0 })
	if len(n.events(report.EventPortDown)) == 0 {
		t.Error("the port's fall is not reported")
	}
	guest.Eventually(t, "dials work again", func() bool {
		_, err := n.tryDial(t, addr, nil, 10*time.Second)
		return err == nil
	})

	// Soft-RoCE retries for ever, so only the keepalive can end this one.
	idle := kernelNode(t, func(c *Config) { c.PeerTimeout = 3 * time.Second }).dial(t, addr)
	guest.PullCable(t)
	wantError(t, readError(idle), syscall.ETIMEDOUT, "keepalive", "rxe0 port 1")
}

func TestKernelStoppedPeerIsAlive(t *testing.T) {
	p, addr := startSink(t, sinkRole(t))
	c := kernelNode(t, func(c *Config) { c.PeerTimeout = 3 * time.Second }).dial(t, addr)
	write(t, c, pattern()[:100<<10]) // more than a window, so the peer has accepted
	p.Signal(t, syscall.SIGSTOP)
	check(t, c.SetWriteDeadline(time.Now().Add(4*time.Second)))
	n, err := c.Write(pattern()[100<<10:])
	wantError(t, err, os.ErrDeadlineExceeded)
	p.Signal(t, syscall.SIGCONT)
	check(t, c.SetWriteDeadline(time.Time{}))
	check(t, finishSum(c, pattern()[:100<<10+n]))

	c = kernelNode(t).dial(t, addr)
	p.Signal(t, syscall.SIGKILL)
	wantError(t, readError(c), syscall.ECONNRESET)
}

func TestKernelDeviceRemoval(t *testing.T) {
	guest.Require(t)
	here, n := guest.Local(t), kernelNode(t)
	bound := n.listen(t)
	wildcard := n.listenOn(t, netip.MustParseAddrPort("0.0.0.0:0"))
	const add = "rdma link add " + guest.Device + " type rxe netdev " + guest.Interface
	t.Cleanup(func() { here.Shell(t, "rdma link show "+guest.Device+"/1 || "+add) })

	for _, state := range []string{"busy", "idle", "unused"} {
		a, b := n.dial(t, bound.Addr()), accept(t, bound)
		calls := []func() error{func() error { return readError(a) }, func() error { return readError(b) }}
		switch state {
		case "busy":
			grow(t, a, b, firstWindow)
			calls[0] = start(func() (err error) {
				for err == nil {
					_, err = a.Write(pattern())
				}
				return err
			})
			calls[1] = start(func() error {
				_, err := io.Copy(io.Discard, b)
				return err
			})
		case "unused":
			check(t, errors.Join(a.Close(), b.Close()))
		}
		began := time.Now()
		here.Shell(t, "rdma link del "+guest.Device)
		t.Logf("%s: rdma link del took %v", state, time.Since(began))
		for _, call := range calls {
			wantError(t, call(), nil)
		}
		_, err := n.tryDial(t, bound.Addr(), nil, 0)
		wantReason(t, err, report.NoDevice)

		here.Shell(t, add)
		for _, l := range []*Listener{bound, wildcard} {
			guest.Eventually(t, "the listener is live again", func() bool { return l.Live() == nil })
			exchange(t, n.dial(t, netip.AddrPortFrom(here.Addr, l.Addr().Port())), accept(t, l))
		}
	}
}

func TestKernelDialFailures(t *testing.T) {
	p, addr := startSink(t, sinkRole(t))
	n := kernelNode(t)
	check(t, sendToSink(n.dial(t, addr), nil))
	_, err := n.tryDial(t, netip.AddrPortFrom(guest.Peer(t).PlainAddr, addr.Port()), nil, 0)
	wantReason(t, err, report.NoRoute, "eth1")
	l := n.Listen(netip.AddrPortFrom(guest.Local(t).PlainAddr, 0), false, nil)
	defer l.Close()
	wantReason(t, l.Live(), report.NoRoute, "eth1")
	before := measure(t, n)

	_, errs := storm(t, n, netip.AddrPortFrom(addr.Addr(), 1), 100)
	wantReason(t, errs[99], report.NoListener)
	for i := range 50 {
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*300*time.Microsecond)
		if l, addrs, err := n.Dial(ctx, netip.AddrPort{}, addr, nil, 0); err == nil {
			check(t, newEnd(t, l, addrs).Close())
		}
		cancel()
	}
	silence := guest.Peer(t).Netem(t, "loss 100%")
	_, err = n.tryDial(t, addr, nil, 300*time.Millisecond)
	wantReason(t, err, report.Timeout)
	silence.Remove(t)

	settle(t, n, before)
	guest.Eventually(t, "the server has no queue pairs", func() bool {
		p.Send(t, "count")
		return p.Await(t, "queue pairs") == "0"
	})
}

func TestKernelMTUsMayDiffer(t *testing.T) {
	role := sinkRole(t)
	set := "ip link set " + guest.Interface + " mtu "
	for _, small := range []*guest.Host{guest.Local(t), guest.Peer(t)} {
		t.Run(small.Addr.String(), func(t *testing.T) {
			for _, h := range []*guest.Host{guest.Local(t), guest.Peer(t)} {
				mtu := map[bool]string{true: "1500", false: "9000"}[h.Addr == small.Addr]
				h.Change(t, set+mtu, set+h.Shell(t, "cat /sys/class/net/"+guest.Interface+"/mtu"))
			}
			_, addr := startSink(t, role)
			check(t, sendToSink(kernelNode(t).dial(t, addr), pattern()[:512<<10]))
		})
	}
}

func TestKernelMemlock(t *testing.T) {
	sink := sinkRole(t)
	client := guest.Role(t, "client", func() {
		n, addr := kernelNode(t), netip.MustParseAddrPort(guest.Line())
		limit, _ := MemlockLimit()
		// A busy connection takes what it may, and must leave room for a hundred.
		busy := n.dial(t, addr)
		data := pattern()[:min(limit, 4<<20)]
		write(t, busy, data)
		ends, errs := storm(t, n, addr, int(limit/IdlePinned)+1)
		if len(errs) == 0 || limit == 8<<20 && len(ends) < 100 {
			t.Fatalf("%d dials succeed and %d fail", len(ends), len(errs))
		}
		for _, err := range errs {
			wantReason(t, err, report.Memlock, "memlock limit is", "is pinned", "ulimit -l")
		}
		fmt.Println("refused:", errs[0])
		check(t, finishSum(busy, data))
		for _, e := range ends[:min(len(ends), 1)] {
			check(t, sendToSink(e, pattern()[:200<<10]))
		}
		closeAll(t, append(ends, busy))
		check(t, sendToSink(n.dial(t, addr), nil))
	})
	_, addr := startSink(t, sink)
	for limit, words := range map[int]string{64 << 10: "64 KiB", 8 << 20: "8 MiB"} {
		p := guest.Local(t).Start(t, client.Unprivileged(limit))
		p.Send(t, addr.String())
		if refusal := p.Await(t, "refused:"); !strings.Contains(refusal, "limit is "+words) {
			t.Errorf("%q does not name the limit", refusal)
		}
		p.Finish(t)
	}
}

// A footprint is what the process and the kernel hold.
type footprint map[string]int

func measure(t *testing.T, n *node) footprint {
	fds, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	f := footprint{
		"CQs": n.stats().CQs, "pinned bytes": int(kernelPinned()),
		"goroutines": runtime.NumGoroutine(), "descriptors": len(fds),
	}
	// As in "0: rxe0: pd 1 cq 1 qp 1 cm_id 0 mr 0 ctx 0 srq 0".
	fields := strings.Fields(guest.Local(t).Shell(t, "rdma resource show "+guest.Device))
	for i := 2; i+1 < len(fields); i += 2 {
		f[fields[i]], err = strconv.Atoi(fields[i+1])
		check(t, err)
	}
	if f["qp"] == 0 {
		t.Fatalf("cannot read %q", fields)
	}
	return f
}

// settle waits until nothing exceeds base. The accepting side and the kernel let
// go a little after Close.
func settle(t *testing.T, n *node, base footprint) {
	t.Helper()
	guest.Eventually(t, fmt.Sprint("the footprint is back at ", base), func() bool {
		for name, count := range measure(t, n) {
			if count > base[name] {
				return false
			}
		}
		return true
	})
}
