package sys

import (
	"errors"
	"io"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

func socketPair(t *testing.T) (a, b *os.File) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	a, b = os.NewFile(uintptr(fds[0]), "a"), os.NewFile(uintptr(fds[1]), "b")
	t.Cleanup(func() { a.Close(); b.Close() })
	return a, b
}

func TestPassedMemfdKeepsItsSize(t *testing.T) {
	a, b := socketPair(t)
	file, err := NewMemfd("test", 8192)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	long := make([]byte, 1<<20) // more than the socket holds
	fd := int(file.Fd())
	go func() { _ = Send(a, long, fd); a.Close() }()
	n, fds, err := Receive(b, make([]byte, 4), 1)
	if n != 4 || len(fds) != 1 || err != nil {
		t.Fatalf("received %d bytes, %v, %v", n, fds, err)
	}
	defer CloseFDs(fds)
	if size, err := SealedSize(fds[0]); size != 8192 || err != nil || unix.Ftruncate(fds[0], 0) == nil {
		t.Errorf("the size is %d (%v), or it could be changed", size, err)
	}
	for err == nil {
		var more int
		if more, fds, err = Receive(b, make([]byte, 1<<16), 1); len(fds) > 0 {
			t.Fatal("the descriptor came twice")
		}
		n += more
	}
	if n != len(long) || !errors.Is(err, io.EOF) {
		t.Errorf("the stream ended after %d bytes with %v", n, err)
	}
	if WithFD(b, func(fd int) error { _, err := SealedSize(fd); return err }) == nil {
		t.Error("a socket passed for sealed memory")
	}
}

func TestSurplusDescriptorsAreDropped(t *testing.T) {
	a, b := socketPair(t)
	if err := Send(a, []byte("x"), 0, 1, 2); err != nil {
		t.Fatal(err)
	}
	if n, fds, err := Receive(b, make([]byte, 1), 2); n != 1 || fds != nil || !errors.Is(err, ErrFDsDropped) {
		t.Errorf("received %d bytes, %v, %v", n, fds, err)
	}
	_ = WithFD(b, func(fd int) error {
		var p [1]byte
		if n := testing.AllocsPerRun(10, func() { _, _, _ = TryReceive(fd, p[:], 1) }); n != 0 {
			t.Errorf("TryReceive allocates %v times", n)
		}
		if peer, err := Peer(fd); int(peer.PID) != os.Getpid() || int(peer.UID) != os.Geteuid() {
			t.Errorf("the peer is %+v, %v", peer, err)
		}
		return nil
	})
}

func TestEpollReportsEachInterestOnce(t *testing.T) {
	e, err := NewEpoll()
	if err != nil {
		t.Fatal(err)
	}
	defer e.Close()
	a, b := socketPair(t)
	c, d := socketPair(t)
	if err := errors.Join(WithFD(b, func(fd int) error { return e.Add(fd, 1, Input) }), WithFD(d, func(fd int) error { return e.Add(fd, 2, HangUp) })); err != nil {
		t.Fatal(err)
	}
	expect := func(wait bool, want ...int32) {
		t.Helper()
		if got := e.Collect(wait); !slices.Equal(got, want) {
			t.Fatalf("collected %v, want %v", got, want)
		}
	}
	_, _ = a.WriteString("x")
	_, _ = c.WriteString("x")
	expect(true, 1)
	expect(false)
	e.Interrupt()
	expect(true)
	e.Resume()
	go c.Close()
	expect(true, 2)
	expect(false)
	go e.Close()
	e.Serve(func(token int32) { t.Errorf("token %d came again", token) })
}
