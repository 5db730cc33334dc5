//go:build kernel

package rdma_test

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

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/guest"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/verbs/ibverbs"
)

func kernelNode(t *testing.T, tune ...func(*rdma.Config)) *Node {
	return NewNode(t, ibverbs.New(), guest.Local(t).Addr, append([]func(*rdma.Config){Unhurried}, tune...)...)
}

// sinkRole is a server that answers each stream's end with its checksum.
func sinkRole(t *testing.T) guest.Command {
	return guest.Role(t, "sink", func() {
		n := kernelNode(t, func(c *rdma.Config) {
			c.Report = func(event report.Event) { fmt.Printf("event %+v\n", event) } // shown if the test fails
		})
		l := n.ListenAnywhere(t)
		stop := make(chan struct{})
		var wg sync.WaitGroup
		wg.Go(func() {
			for {
				select {
				case a := <-l.Accepted():
					c := NewEnd(t, a.Link, a.Addrs)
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
			fmt.Println("queue pairs", n.DeviceStats().QPs)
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
func finishSum(c End, data []byte) error {
	if err := c.CloseWrite(); err != nil {
		return err
	}
	return Read(c, binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(data)))
}

func sendToSink(c End, data []byte) error {
	if _, err := c.Write(data); err != nil {
		return err
	}
	return finishSum(c, data)
}

func TestKernelRemoteAccess(t *testing.T) {
	n := kernelNode(t)
	l := n.ListenAnywhere(t)
	a, b := n.MustDial(t, l.Addr()), Accept(t, l)
	grow(t, a, b)
	guest.Eventually(t, "the windows go back", func() bool { return rdma.KernelPinned() <= 2*32<<10 })
	RemoteAccess(t, a, b, 1<<20)

	Write(t, a, Pattern()[:5000])
	Transfer(t, b, a, 1)
	a.Link.Reset()
	Check(t, Read(b, Pattern()[:5000]))
	WantError(t, ReadError(b), syscall.ECONNRESET)
}

func TestKernelLoss(t *testing.T) {
	_, addr := startSink(t, sinkRole(t))
	patient := kernelNode(t, func(c *rdma.Config) { c.PeerTimeout = PeerTimeout }).MustDial(t, addr)
	hasty := kernelNode(t, func(c *rdma.Config) { c.RetryCount = 0 }).MustDial(t, addr)
	out, back := guest.Local(t).Netem(t, "loss 3%"), guest.Peer(t).Netem(t, "loss 3%")
	failed := Start(func() error { return sendToSink(hasty, Pattern()[:2<<20]) })
	Check(t, sendToSink(patient, Pattern()[:2<<20]))
	WantError(t, failed(), nil, "retry", "rxe0 port 1", addr.String())
	if dropped := out.Dropped(t); dropped == 0 || back.Dropped(t) == 0 {
		t.Errorf("netem dropped %d packets on the way out and %d back", dropped, back.Dropped(t))
	}
}

func TestKernelCable(t *testing.T) {
	_, addr := startSink(t, sinkRole(t))
	n := kernelNode(t)
	c, data := n.MustDial(t, addr), Pattern()[:2<<20]
	Write(t, c, data[:1<<20])
	plug := guest.PullCable(t)
	written := StartWrite(c, data[1<<20:])
	_, err := n.TryDial(t, addr, nil, time.Second)
	WantReason(t, err, report.PortDown, "rxe0 port 1")
	time.Sleep(2 * time.Second) // the outage itself
	plug()
	Check(t, written())
	Check(t, finishSum(c, data))
	guest.Eventually(t, "the port's return is reported", func() bool { return len(n.Events(report.EventPortUp)) > 0 })
	if len(n.Events(report.EventPortDown)) == 0 {
		t.Error("the port's fall is not reported")
	}
	guest.Eventually(t, "dials work again", func() bool {
		_, err := n.TryDial(t, addr, nil, 10*time.Second)
		return err == nil
	})

	// Soft-RoCE retries for ever, so only the keepalive can end this one.
	idle := kernelNode(t, func(c *rdma.Config) { c.PeerTimeout = 3 * time.Second }).MustDial(t, addr)
	guest.PullCable(t)
	WantError(t, ReadError(idle), syscall.ETIMEDOUT, "keepalive", "rxe0 port 1")
}

func TestKernelStoppedPeerIsAlive(t *testing.T) {
	p, addr := startSink(t, sinkRole(t))
	c := kernelNode(t, func(c *rdma.Config) { c.PeerTimeout = 3 * time.Second }).MustDial(t, addr)
	Write(t, c, Pattern()[:100<<10]) // more than a window, so the peer has accepted
	p.Signal(t, syscall.SIGSTOP)
	Check(t, c.SetWriteDeadline(time.Now().Add(4*time.Second)))
	n, err := c.Write(Pattern()[100<<10:])
	WantError(t, err, os.ErrDeadlineExceeded)
	p.Signal(t, syscall.SIGCONT)
	Check(t, c.SetWriteDeadline(time.Time{}))
	Check(t, finishSum(c, Pattern()[:100<<10+n]))

	c = kernelNode(t).MustDial(t, addr)
	p.Signal(t, syscall.SIGKILL)
	WantError(t, ReadError(c), syscall.ECONNRESET)
}

func TestKernelDeviceRemoval(t *testing.T) {
	guest.Require(t)
	here, n := guest.Local(t), kernelNode(t)
	bound := n.ListenAnywhere(t)
	wildcard := n.ListenOn(t, netip.MustParseAddrPort("0.0.0.0:0"))
	add := "rdma link add " + guest.Device + " type " + guest.Driver + " netdev " + guest.Interface
	t.Cleanup(func() { here.Shell(t, "rdma link show "+guest.Device+"/1 || "+add) })

	for _, state := range []string{"busy", "idle", "unused"} {
		a, b := n.MustDial(t, bound.Addr()), Accept(t, bound)
		calls := []func() error{func() error { return ReadError(a) }, func() error { return ReadError(b) }}
		switch state {
		case "busy":
			grow(t, a, b)
			calls[0] = Start(func() (err error) {
				for err == nil {
					_, err = a.Write(Pattern())
				}
				return err
			})
			calls[1] = Start(func() error {
				_, err := io.Copy(io.Discard, b)
				return err
			})
		case "unused":
			Check(t, errors.Join(a.Close(), b.Close()))
		}
		began := time.Now()
		here.Shell(t, "rdma link del "+guest.Device)
		t.Logf("%s: rdma link del took %v", state, time.Since(began))
		for _, call := range calls {
			WantError(t, call(), nil)
		}
		_, err := n.TryDial(t, bound.Addr(), nil, 0)
		WantReason(t, err, report.NoDevice)

		here.Shell(t, add)
		for _, l := range []*rdma.Listener{bound, wildcard} {
			guest.Eventually(t, "the listener is live again", func() bool { return l.Live() == nil })
			Exchange(t, n.MustDial(t, netip.AddrPortFrom(here.Addr, l.Addr().Port())), Accept(t, l))
		}
	}
}

func TestKernelDialFailures(t *testing.T) {
	p, addr := startSink(t, sinkRole(t))
	n := kernelNode(t)
	Check(t, sendToSink(n.MustDial(t, addr), nil))
	_, err := n.TryDial(t, netip.AddrPortFrom(guest.Peer(t).PlainAddr, addr.Port()), nil, 0)
	WantReason(t, err, report.NoRoute, "eth1")
	l := n.Listen(Protocols, netip.AddrPortFrom(guest.Local(t).PlainAddr, 0), rdma.ListenOptions{})
	defer l.Close()
	WantReason(t, l.Live(), report.NoRoute, "eth1")
	before := measure(t, n)

	_, errs := storm(t, n, netip.AddrPortFrom(addr.Addr(), 1), 100)
	WantReason(t, errs[99], report.NoListener)
	for i := range 50 {
		ctx, cancel := context.WithTimeout(t.Context(), time.Duration(i)*300*time.Microsecond)
		if l, addrs, err := n.Dial(ctx, Protocols[0], addr, rdma.DialOptions{}); err == nil {
			Check(t, NewEnd(t, l, addrs).Close())
		}
		cancel()
	}
	silence := guest.Peer(t).Netem(t, "loss 100%")
	_, err = n.TryDial(t, addr, nil, 300*time.Millisecond)
	WantReason(t, err, report.Timeout)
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
			Check(t, sendToSink(kernelNode(t).MustDial(t, addr), Pattern()[:512<<10]))
		})
	}
}

func TestKernelMemlock(t *testing.T) {
	sink := sinkRole(t)
	client := guest.Role(t, "client", func() {
		n, addr := kernelNode(t), netip.MustParseAddrPort(guest.Line())
		limit, _ := rdma.MemlockLimit()
		// A busy connection takes what it may, and must leave room for a hundred in 8 MiB.
		busy := n.MustDial(t, addr)
		data := Pattern()[:min(limit, 4<<20)]
		Write(t, busy, data)
		ends, errs := storm(t, n, addr, int(limit/native.IdlePinned)+1)
		if len(errs) == 0 || int64(len(ends)) < 100*limit/(8<<20) {
			t.Fatalf("%d dials succeed and %d fail", len(ends), len(errs))
		}
		for _, err := range errs {
			WantReason(t, err, report.Memlock, "memlock limit is", "is pinned", "ulimit -l")
		}
		fmt.Println("refused:", errs[0])
		Check(t, finishSum(busy, data))
		if limit == 8<<20 { // without the busy one, at least 584 fit
			Check(t, busy.Close())
			more, errs := storm(t, n, addr, max(584-len(ends), 0))
			Check(t, errors.Join(errs...))
			ends = append(ends, more...)
		}
		for _, e := range ends[:min(len(ends), 1)] {
			Check(t, sendToSink(e, Pattern()[:200<<10]))
		}
		_ = busy.Close() // it may be closed already
		closeAll(t, ends)
		Check(t, sendToSink(n.MustDial(t, addr), nil))
	})
	_, addr := startSink(t, sink)
	limits := map[int]string{64 << 10: "64 KiB", 1 << 20: "1 MiB"}
	if guest.Long() {
		limits[8<<20] = "8 MiB" // the usual limit, which takes 700 dials to reach
	}
	for limit, words := range limits {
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

func measure(t *testing.T, n *Node) footprint {
	fds, err := os.ReadDir("/proc/self/fd")
	Check(t, err)
	f := footprint{
		"CQs": n.DeviceStats().CQs, "pinned bytes": int(rdma.KernelPinned()),
		"goroutines": runtime.NumGoroutine(), "descriptors": len(fds),
	}
	// As in "0: rxe0: pd 1 cq 1 qp 1 cm_id 0 mr 0 ctx 0 srq 0".
	fields := strings.Fields(guest.Local(t).Shell(t, "rdma resource show "+guest.Device))
	for i := 2; i+1 < len(fields); i += 2 {
		f[fields[i]], err = strconv.Atoi(fields[i+1])
		Check(t, err)
	}
	if f["qp"] == 0 {
		t.Fatalf("cannot read %q", fields)
	}
	return f
}

// settle waits until nothing exceeds base. The accepting side and the kernel let
// go a little after Close.
func settle(t *testing.T, n *Node, base footprint) {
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
