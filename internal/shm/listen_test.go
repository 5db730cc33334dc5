//go:build linux

package shm

import (
	"errors"
	"io"
	"net/netip"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/wait"
)

// dial returns a link that nobody has bound or accepted.
func (r *rig) dial(t *testing.T, from netip.AddrPort, fallbackDelay time.Duration) (*conn, link.Addrs, error) {
	l, addrs, err := r.Dial(t.Context(), from, r.address, r.group, fallbackDelay)
	if err != nil {
		return nil, addrs, err
	}
	t.Cleanup(func() { link.Discard(l) })
	return l.(*conn), addrs, nil
}

func (r *rig) mustDial(t *testing.T) *conn {
	t.Helper()
	c, _, err := r.dial(t, netip.AddrPort{}, 0)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// bind gives a link an owner, and returns the count of its calls of NotAccepted.
func bind(l link.Link) *atomic.Int32 {
	var send, recv wait.Mutex
	var calls atomic.Int32
	send.Init()
	recv.Init()
	l.Bind(link.Owner{SendLock: &send, RecvLock: &recv, NotAccepted: func() { calls.Add(1) }})
	return &calls
}

func TestAcceptanceEndsTheWaitAfterClose(t *testing.T) {
	r := newRig(t)
	c := r.mustDial(t)
	refusals, taken := bind(c), (<-r.listener.Accepted()).Link
	if c.Close(); c.Accepted() || !taken.Accepted() {
		t.Fatal("only the listener's end counts as accepted before Bind")
	}
	go func() {
		eventually(t, "the dialer parks", func() bool { return c.send.writer.Load()&flagParked != 0 })
		bind(taken)
	}()
	for !c.Accepted() {
		c.Wait(link.Send)
	}
	r.listener.Close()
	link.Discard(taken)
	eventually(t, "the hang-up arrives", c.down.Load)
	if err := c.failure(); errors.Is(err, link.ErrNotAccepted) || refusals.Load() != 0 {
		t.Errorf("an accepted link fails with %v, after %d refusals", err, refusals.Load())
	}
}

func TestDialerLearnsThatItWasNeverAccepted(t *testing.T) {
	r := newRig(t)
	open, closed, unbound := r.mustDial(t), r.mustDial(t), r.mustDial(t)
	refusals := []*atomic.Int32{bind(open), bind(closed)}
	closed.Close()
	r.listener.Close()
	eventually(t, "the hang-up arrives", unbound.down.Load)
	refusals = append(refusals, bind(unbound))
	for i, c := range []*conn{open, closed, unbound} {
		eventually(t, "the owner is told", func() bool { return refusals[i].Load() == 1 })
		if _, err := c.Peek(); !errors.Is(err, link.ErrNotAccepted) || c.Accepted() {
			t.Errorf("link %d reads %v", i, err)
		}
	}
	if _, err := open.Reserve(1); !errors.Is(err, link.ErrNotAccepted) {
		t.Errorf("a write gives %v", err)
	}
}

func (r *rig) siblings() int {
	s := &r.listener.(*listener).siblings
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.all)
}

func TestSuccessorHasTheNameWithoutAGap(t *testing.T) {
	old := newRig(t)
	for range 20 {
		successor := newRigAt(t, old.address)
		eventually(t, "the successor has joined", func() bool { return old.siblings() == 1 })
		old.pair(t) // a listener that only waits for the name gets no dialer
		old.listener.Close()
		successor.pair(t)
		old = successor
	}
}

func TestWorkersShareDialers(t *testing.T) {
	address := randomAddress()
	shared := address
	shared.ReusePort = true
	var workers []*rig
	for range 4 {
		w := newRigAt(t, shared)
		if w.address = address; w.listener.Live() != nil {
			t.Fatal(w.listener.Live())
		}
		workers = append(workers, w)
	}
	// The holder goes first, and a sibling takes its place.
	for ; len(workers) > 0; workers = workers[1:] {
		eventually(t, "all have joined one holder", func() bool {
			i := slices.IndexFunc(workers, func(w *rig) bool { return w.siblings() == len(workers)-1 })
			workers[0], workers[max(i, 0)] = workers[max(i, 0)], workers[0]
			return i >= 0
		})
		for range 5 * len(workers) {
			workers[0].mustDial(t)
		}
		for _, w := range workers {
			for range 5 {
				link.Discard((<-w.listener.Accepted()).Link)
			}
		}
		workers[0].listener.Close()
	}
}

// bareListener holds a name, and does nothing unless the test does.
func bareListener(t *testing.T, r *rig) (accept func() *os.File) {
	r.listener.Close()
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = errors.Join(unix.Bind(fd, &unix.SockaddrUnix{Name: r.address.name()}), unix.Listen(fd, 16))
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Close(fd) })
	return func() *os.File {
		socket, _, err := unix.Accept4(fd, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		if err != nil {
			t.Error(err)
		}
		return os.NewFile(uintptr(socket), "accepted")
	}
}

func TestStoppedListenerCostsOneWaitAndSeesNoConnection(t *testing.T) {
	r := newRig(t)
	accept := bareListener(t, r)
	if _, _, err := r.dial(t, netip.AddrPort{}, time.Millisecond); !errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, errSilent) {
		t.Fatalf("the first dial gave %v", err)
	}
	for _, expire := range []bool{false, false, true, false} {
		if expire {
			r.silent.probes[r.address].close()
		}
		if _, _, err := r.dial(t, netip.AddrPort{}, time.Hour); !errors.Is(err, errSilent) {
			t.Fatalf("a later dial gave %v", err)
		}
	}
	// The listener runs again. It finds the abandoned dial and two probes, and admits none of them.
	l := &listener{transport: r.Transport, address: r.address, tenant: r.group, ctx: t.Context(), accepted: make(chan link.Accepted)}
	for range 3 {
		l.receive(accept())
	}
	go func() { l.receive(accept()) }()
	if _, _, err := r.dial(t, netip.AddrPort{}, time.Hour); err != nil || len(r.events) > 0 {
		t.Fatalf("a dial after the answer gave %v, with %d events", err, len(r.events))
	}
	link.Discard((<-l.Accepted()).Link)
}

// The listener stops between admitting the link and sending its answer.
func TestDialerKeepsALinkThatWasAdmittedInTime(t *testing.T) {
	r := newRig(t)
	accept := bareListener(t, r)
	d := dial{Transport: r.Transport, to: r.address}
	socket, err := d.reach(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	defer accept().Close()
	c, _ := r.newConn(socket, r.group, true)
	defer link.Discard(c)
	var file *os.File
	if c.segment, file, err = pool.Create("test", headSize, headSize); err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	stateWord(c.segment).Store(stateAdmitted | 1234<<statePortShift)
	d.deadline = time.Now()
	if reply, err := d.awaitAnswer(t.Context(), c); reply.port != 1234 || err != nil {
		t.Errorf("the dialer makes %+v, %v of it", reply, err)
	}
}

func TestRemoteAddressesDifferOverAllListeners(t *testing.T) {
	r := newRig(t)
	other := &rig{Transport: r.Transport, group: r.group, address: randomAddress()}
	other.listener = r.Listen(other.address, r.group)
	defer other.listener.Close()
	_, first, err := r.dial(t, netip.AddrPort{}, 0)
	if err != nil {
		t.Fatal(err)
	}
	accepted := <-r.listener.Accepted()
	if accepted.Addrs.Remote != first.Local {
		t.Errorf("the dialer is %v, and the listener sees %v", first.Local, accepted.Addrs.Remote)
	}
	if _, second, err := other.dial(t, netip.AddrPort{}, 0); err != nil || second.Local == first.Local {
		t.Errorf("a second dialer got %v, %v", second.Local, err)
	}
	if _, _, err := other.dial(t, first.Local, 0); !errors.Is(err, syscall.ECONNREFUSED) || report.ReasonOf(err) != report.Refused {
		t.Errorf("a dial from a port that is in use gave %v", err)
	}
	link.Discard(accepted.Link)
	if _, again, err := other.dial(t, first.Local, 0); err != nil || again.Local != first.Local {
		t.Errorf("a dial from that port, once it is free, got %v, %v", again.Local, err)
	}
}

func TestServiceStopsWithTheLastLinkAndStartsAgain(t *testing.T) {
	r := newRig(t)
	for range 2 {
		a, b := r.pair(t)
		_ = a.Close()
		if _, err := b.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Fatal(err)
		}
		eventually(t, "the hang-up arrives", b.inner.down.Load)
		_ = b.Close()
		eventually(t, "the service stops", func() bool {
			r.mu.Lock()
			defer r.mu.Unlock()
			return r.service == nil
		})
	}
}
