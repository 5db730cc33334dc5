//go:build kernel && linux && cgo

package ibverbs

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/testkit/guest"
	"github.com/verbline/verbline/internal/testkit/verbstest"
	"github.com/verbline/verbline/internal/verbs"
)

func descriptors() (open []string) {
	for _, fd := range entries("/proc/self/fd") {
		if target, _ := os.Readlink("/proc/self/fd/" + fd); strings.Contains(target, "infiniband") {
			open = append(open, target)
		}
	}
	return open
}

func TestKernelSuite(t *testing.T) {
	host := verbstest.Host{Driver: New(), Addr: guest.Local(t).Addr}
	verbstest.Run(t, func(*testing.T) (dialer, listener verbstest.Host) { return host, host })
	if open := descriptors(); len(open) != 0 {
		t.Errorf("left open: %v", open)
	}
}

// bound returns an ID that is bound to addr, and its route.
func bound(t *testing.T, cm verbs.CM, addr netip.Addr) (verbs.ID, verbs.Route) {
	t.Helper()
	id := must(cm.CreateID())
	if err := id.Bind(netip.AddrPortFrom(addr, 0), false); err != nil {
		t.Fatal(err)
	}
	return id, must(id.Route())
}

func TestKernelChildInheritsNoDescriptor(t *testing.T) {
	cm := must(New().OpenCM())
	defer cm.Close()
	_, route := bound(t, cm, guest.Local(t).Addr)
	device := must(New().Open(route.Device))
	defer device.Close()
	defer must(device.CreateCompChannel()).Close()
	if open := descriptors(); len(open) < 5 {
		t.Fatalf("this process shows only %v", open)
	}
	if list := guest.Local(t).Start(t, guest.Exec("ls", "-l", "/proc/self/fd/")).Finish(t); strings.Contains(list, "infiniband") {
		t.Errorf("a child has:\n%s", list)
	}
}

func TestKernelWaitHoldsNoThread(t *testing.T) {
	device := must(New().Open(must(New().Devices())[0].Name))
	defer device.Close()
	const waiters = 64
	ended := make(chan error)
	var channels []verbs.CompChannel
	for range waiters {
		c := must(device.CreateCompChannel())
		defer c.Close()
		channels = append(channels, c)
		go func() {
			_, err := verbstest.NextNotified(c)
			ended <- err
		}()
	}
	stacks := make([]byte, 1<<20)
	guest.Eventually(t, "every waiter to park in the netpoller", func() bool {
		return strings.Count(string(stacks[:runtime.Stack(stacks, true)]), "[IO wait") >= waiters
	})
	for _, c := range channels {
		c.Interrupt()
		if err := <-ended; !errors.Is(err, os.ErrClosed) {
			t.Errorf("an interrupted Wait: %v", err)
		}
	}
}

func await(t *testing.T, source verbs.Source) {
	t.Helper()
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(source.Subscribe(nil)), Events: unix.POLLIN}}, int(guest.Patience/time.Millisecond))
		if n == 1 {
			return
		} else if !errors.Is(err, unix.EINTR) {
			t.Fatalf("no event: %v", err)
		}
	}
}

func awaitAsync(t *testing.T, device verbs.Device, want verbs.AsyncType) verbs.AsyncEvent {
	t.Helper()
	for {
		await(t, device)
		if event, ok, err := device.NextEvent(); err != nil || !ok {
			t.Fatalf("a readable descriptor gave no event: %v", err)
		} else if event.Type == want {
			return event
		}
	}
}

func TestKernelAsyncEvents(t *testing.T) {
	guest.Require(t)
	device := must(New().Open(guest.Device))
	defer device.Close()
	want := verbs.Port{Number: 1, Active: true, MTU: 1024, Interface: guest.Interface}
	if listed, open := must(New().Devices())[0], device.Info(); !slices.Equal(listed.Ports, []verbs.Port{want}) || fmt.Sprint(listed) != fmt.Sprint(open) {
		t.Errorf("sysfs says %+v and the open device %+v, want port %+v", listed, open, want)
	}
	if counters := device.Counters(); len(counters) == 0 {
		t.Error("no counters")
	}

	plug := guest.PullCable(t)
	if event := awaitAsync(t, device, verbs.PortError); event.Port != 1 || must(device.QueryPort(1)).Active {
		t.Errorf("got %+v, and the port is %+v", event, must(device.QueryPort(1)))
	}
	plug()
	awaitAsync(t, device, verbs.PortActive)

	// Flushing more receives than a CQ holds overruns it.
	channel := must(device.CreateCompChannel())
	defer channel.Close()
	cq := must(device.CreateCQ(1, channel, 0))
	defer cq.Close()
	pd := must(device.AllocPD())
	defer pd.Close()
	qp := must(pd.CreateQP(verbs.QPConfig{CQ: cq, SendDepth: 1, RecvDepth: 16}))
	defer qp.Close()
	initial := verbs.QPAttr{Mask: verbs.AttrState | verbs.AttrAccess | verbs.AttrPKeyIndex | verbs.AttrPort, State: verbs.StateInit, Port: 1}
	must(0, qp.Modify(&initial))
	must(qp.PostRecv(make([]verbs.RecvRequest, 16)))
	must(0, qp.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateError}))
	if event := awaitAsync(t, device, verbs.CQError); event.CQ != cq {
		t.Errorf("the overrun names CQ %p, want %p", event.CQ, cq)
	}
}

// The second device has the first one's GUID, as functions of one adapter can.
func TestKernelSeveralDevices(t *testing.T) {
	here := guest.Local(t)
	here.Change(t, `ip link add side address $(</sys/class/net/eth0/address) up type dummy
		ip addr add 203.0.113.1/24 dev side
		rdma link add rxe1 type rxe netdev side`, "ip link del side; ! test -e /sys/class/infiniband/rxe1 || rdma link del rxe1 || true")
	if devices := must(New().Devices()); len(devices) != 2 || devices[0].GUID != devices[1].GUID {
		t.Fatalf("devices are %+v", devices)
	}
	cm := must(New().OpenCM())
	defer cm.Close()
	_, first := bound(t, cm, here.Addr)
	id, second := bound(t, cm, netip.MustParseAddr("203.0.113.1"))
	if first.Device != guest.Device || second.Device != "rxe1" || second.Port != 1 {
		t.Errorf("routes are %+v and %+v", first, second)
	}
	if err := must(cm.CreateID()).Bind(netip.MustParseAddrPort("203.0.113.2:9000"), false); err == nil || errors.Is(err, unix.EADDRINUSE) {
		t.Errorf("binding an address of another host: %v", err)
	}

	here.Shell(t, "rdma link del rxe1")
	await(t, cm)
	if event, _, err := cm.NextEvent(); event.Type != verbs.DeviceRemoval || event.ID != id {
		t.Errorf("removal gave %+v, %v", event, err)
	}
	if err := id.Close(); err != nil {
		t.Errorf("closing an ID of a removed device: %v", err)
	}
}
