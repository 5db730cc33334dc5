package verbline_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/http/httptrace"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

// onFastPaths runs test on a new connection of each fast path.
func onFastPaths(t *testing.T, test func(t *testing.T, a, b *verbline.Conn)) {
	for _, path := range only(shm, rdma) {
		t.Run(path.String(), func(t *testing.T) {
			a, b := newSite(t, path).pair(t, path)
			check(t, errors.Join(a.SetDeadline(time.Now().Add(hang)), b.SetDeadline(time.Now().Add(hang))))
			test(t, a.(*verbline.Conn), b.(*verbline.Conn))
		})
	}
}

func rawOf(t *testing.T, c net.Conn) syscall.RawConn {
	t.Helper()
	raw, err := c.(syscall.Conn).SyscallConn()
	check(t, err)
	return raw
}

func wantRest(t *testing.T, c net.Conn, want []byte) {
	t.Helper()
	if got, err := io.ReadAll(struct{ io.Reader }{c}); err != nil || !bytes.Equal(got, want) {
		t.Fatalf("read %d bytes, want %d others; error %v", len(got), len(want), err)
	}
}

func TestMethodsOfPackageNet(t *testing.T) {
	// These return package net's own types, or are for datagrams.
	impossible := []string{"AcceptTCP", "AcceptUnix", "ReadFromUnix", "WriteToUnix"}
	for theirs, ours := range map[reflect.Type]reflect.Type{
		reflect.TypeFor[*net.TCPConn]():      reflect.TypeFor[*verbline.Conn](),
		reflect.TypeFor[*net.UnixConn]():     reflect.TypeFor[*verbline.Conn](),
		reflect.TypeFor[*net.TCPListener]():  reflect.TypeFor[*verbline.Listener](),
		reflect.TypeFor[*net.UnixListener](): reflect.TypeFor[*verbline.Listener](),
	} {
		for method := range theirs.Methods() {
			if _, ok := ours.MethodByName(method.Name); !ok && !slices.Contains(impossible, method.Name) {
				t.Errorf("%v lacks %v's method %s", ours, theirs, method.Name)
			}
		}
	}
	onFastPaths(t, func(t *testing.T, a, _ *verbline.Conn) {
		_, errFile := a.File()
		_, _, errRights := a.WriteMsgUnix([]byte{1}, unix.UnixRights(0), nil)
		if !errors.Is(errFile, errors.ErrUnsupported) || !errors.Is(errRights, errors.ErrUnsupported) {
			t.Errorf("File gives %v, and passing a descriptor %v", errFile, errRights)
		}
		check(t, errors.Join(a.SetNoDelay(false), a.SetKeepAlive(true), a.SetReadBuffer(1<<20), a.Close()))
		for _, err := range []error{a.SetNoDelay(true), a.SetLinger(1), a.SetWriteBuffer(1), a.CloseRead(), rawOf(t, a).Control(func(uintptr) {})} {
			if !errors.Is(err, net.ErrClosed) {
				t.Errorf("after Close, got %v", err)
			}
		}
	})
}

func TestZeroLingerResets(t *testing.T) {
	for name, set := range map[string]func(*testing.T, *verbline.Conn) error{
		"SetLinger": func(_ *testing.T, c *verbline.Conn) error { return c.SetLinger(0) },
		"SO_LINGER": func(t *testing.T, c *verbline.Conn) error {
			return rawOf(t, c).Control(func(fd uintptr) {
				check(t, unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}))
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			onFastPaths(t, func(t *testing.T, a, b *verbline.Conn) {
				check(t, errors.Join(set(t, a), a.Close()))
				if _, err := b.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
					t.Errorf("the peer reads %v", err)
				}
				var probed error
				check(t, rawOf(t, b).Read(func(fd uintptr) bool {
					_, _, probed = unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
					return true
				}))
				if !errors.Is(probed, syscall.ECONNRESET) {
					t.Errorf("the peer's probe gives %v", probed)
				}
			})
		})
	}
}

func TestCallbacksReadAndWriteBesideCalls(t *testing.T) {
	data := conntest.Pattern(1, 3<<20)
	onFastPaths(t, func(t *testing.T, a, b *verbline.Conn) {
		// A small receive buffer makes the stand-in's work hardest.
		for _, c := range []net.Conn{a, b} {
			check(t, rawOf(t, c).Control(func(fd uintptr) {
				check(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, 16<<10))
			}))
		}
		written := make(chan error, 1)
		go func() {
			var err error
			for rest, turn := data, 0; len(rest) > 0 && err == nil; turn++ {
				piece := rest[:min(len(rest), 1+turn*7919%200_000)]
				if rest = rest[len(piece):]; turn%3 == 0 {
					_, err = a.Write(piece)
					continue
				}
				err = rawOf(t, a).Write(func(fd uintptr) bool {
					n, _ := unix.Write(int(fd), piece)
					piece = piece[max(n, 0):]
					return len(piece) == 0
				})
			}
			written <- errors.Join(err, a.Close())
		}()
		var got []byte
		for turn, n := 0, 1; n > 0; turn++ {
			var err error
			buffer := make([]byte, 1+turn*104729%50_000)
			if turn%3 == 0 {
				n, err = b.Read(buffer)
			} else {
				check(t, rawOf(t, b).Read(func(fd uintptr) bool {
					n, err = unix.Read(int(fd), buffer)
					return !errors.Is(err, unix.EAGAIN)
				}))
			}
			if err != nil && !errors.Is(err, io.EOF) {
				t.Fatal(err)
			}
			got = append(got, buffer[:n]...)
		}
		if check(t, <-written); !bytes.Equal(got, data) {
			t.Errorf("%d bytes arrived, which are not the %d written", len(got), len(data))
		}
	})
}

// The kernel sends corked bytes from a timer, so for a moment they are in neither socket's queue.
func TestCorkedBytesOfACallbackArrive(t *testing.T) {
	node := openNode(t, verbline.Config{Paths: only(shm)})
	s := listenOn(t, node, "tcp", "127.0.0.1:0")
	var all sync.WaitGroup
	for range 100 {
		a, b := dial(t, verbline.Dialer{Node: node}, "tcp", s.address, shm), s.accept(t)
		raw := rawOf(t, a)
		all.Go(func() {
			for range 3 {
				err := raw.Control(func(fd uintptr) {
					_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_CORK, 1)
					_, _ = unix.Write(int(fd), []byte("corked"))
				})
				if err == nil {
					_ = b.SetReadDeadline(time.Now().Add(20 * time.Second))
					_, err = io.ReadFull(b, make([]byte, 6))
				}
				if err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	all.Wait()
}

func TestControlIsATCPSocket(t *testing.T) {
	onFastPaths(t, func(t *testing.T, a, b *verbline.Conn) {
		read := make(chan struct{})
		go func() { // Control must not wait for this Read
			defer close(read)
			wantRest(t, a, nil)
		}()
		check(t, rawOf(t, a).Control(func(fd uintptr) {
			check(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 1234))
			check(t, unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_CORK, 1))
			_, err := unix.Write(int(fd), []byte("corked"))
			check(t, err)
		}))
		got := make([]byte, 6)
		check(t, rawOf(t, b).Read(func(fd uintptr) bool {
			n, _, _ := unix.Recvfrom(int(fd), got, unix.MSG_PEEK)
			return n == len(got)
		}))
		check(t, rawOf(t, b).Control(func(fd uintptr) {
			if n, err := unix.IoctlGetInt(int(fd), unix.SIOCINQ); n != len(got) {
				t.Errorf("%d bytes are pending: %v", n, err)
			}
		}))
		check(t, rawOf(t, a).Control(func(fd uintptr) {
			if ms, err := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT); ms != 1234 {
				t.Errorf("the option reads %d, %v", ms, err)
			}
			check(t, unix.Shutdown(int(fd), unix.SHUT_WR))
		}))
		wantRest(t, b, []byte("corked"))
		check(t, b.Close())
		<-read
	})
}

func TestCallbacksObeyDeadlinesAndClose(t *testing.T) {
	onFastPaths(t, func(t *testing.T, a, _ *verbline.Conn) {
		check(t, a.SetDeadline(time.Now().Add(20*time.Millisecond)))
		block := make([]byte, 1<<20)
		errRead := rawOf(t, a).Read(func(uintptr) bool { return false })
		check(t, a.SetDeadline(time.Now().Add(200*time.Millisecond)))
		errWrite := rawOf(t, a).Write(func(fd uintptr) bool {
			_, _ = unix.Write(int(fd), block)
			return false
		})
		if !errors.Is(errRead, os.ErrDeadlineExceeded) || !errors.Is(errWrite, os.ErrDeadlineExceeded) {
			t.Errorf("Read gives %v, and Write %v", errRead, errWrite)
		}
		check(t, errors.Join(a.SetDeadline(time.Time{}), a.SetLinger(0)))
		called, closed := make(chan struct{}, 1), make(chan error)
		go func() {
			<-called
			closed <- a.Close()
		}()
		if err := rawOf(t, a).Read(func(uintptr) bool {
			select {
			case called <- struct{}{}:
			default:
			}
			return false
		}); !errors.Is(err, net.ErrClosed) {
			t.Errorf("Read gives %v", err)
		}
		<-closed
	})
}

// A goroutine sends on what a callback has written, and the end must not overtake it.
func TestEndFollowsWhatACallbackWrote(t *testing.T) {
	s := newSite(t, shm)
	for i := range 300 {
		a, b := s.pair(t, shm)
		check(t, rawOf(t, a).Write(func(fd uintptr) bool {
			_, err := unix.Write(int(fd), []byte("last"))
			return err == nil
		}))
		for start := time.Now(); time.Since(start) < time.Duration(i%100)*time.Microsecond; { //nolint:revive // a sleep is too coarse
		}
		if i%2 == 0 {
			check(t, conntest.CloseWrite(a))
		}
		check(t, a.Close())
		wantRest(t, b, []byte("last"))
		check(t, b.Close())
	}
}

func TestCloseEndsNestedCallbacks(t *testing.T) {
	a, _ := newSite(t, shm).pair(t, shm)
	raw, closed := rawOf(t, a), make(chan error, 1)
	check(t, raw.Write(func(uintptr) bool {
		go func() { closed <- a.Close() }()
		eventually(t, "Close has begun", func() bool { return a.SetDeadline(time.Time{}) != nil })
		time.Sleep(5 * time.Millisecond) // lets Close wait for this callback
		if err := raw.Control(func(uintptr) {}); !errors.Is(err, net.ErrClosed) {
			t.Errorf("Control gives %v", err)
		}
		return true
	}))
	check(t, <-closed)
}

func openDescriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	return len(entries)
}

// Packages os and net try sendfile and splice on whatever has SyscallConn.
func TestCopiesWithFilesAndSockets(t *testing.T) {
	data := conntest.Pattern(2, 1<<20+1)
	onFastPaths(t, func(t *testing.T, a, b *verbline.Conn) {
		name := filepath.Join(t.TempDir(), "file")
		check(t, os.WriteFile(name, data, 0o600))
		file, err := os.OpenFile(name, os.O_RDWR, 0)
		check(t, err)
		defer file.Close()
		before := openDescriptors(t)
		n, err := io.CopyN(a, file, 1000)
		rest, errRest := io.Copy(a, file)
		if check(t, errors.Join(err, errRest, a.CloseWrite())); n != 1000 || int(n+rest) != len(data) {
			t.Fatalf("copied %d and %d bytes", n, rest)
		}
		_, err = io.CopyN(file, b, 500) // appends
		if check(t, err); openDescriptors(t) > before {
			t.Error("a program that never asked for a descriptor got one")
		}

		near, far := newSite(t, tcp).pair(t, tcp)
		go func() {
			_, err := io.CopyN(near, b, 100_000)
			if _, errRest := io.Copy(near, b); errors.Join(err, errRest, near.Close()) != nil {
				t.Error(err, errRest)
			}
		}()
		wantRest(t, far, data[500:])
		if whole, err := os.ReadFile(name); err != nil || !bytes.Equal(whole[len(data):], data[:500]) {
			t.Errorf("the file did not get the first bytes: %v", err)
		}
	})
}

func TestUnixServerLearnsItsCaller(t *testing.T) {
	caller := child.NewRole(t, "caller", func(args []string) {
		c := dial(t, verbline.Dialer{Paths: only(shm)}, "unix", args[0], shm)
		_, err := c.Write([]byte("request"))
		check(t, err)
		wantRest(t, c, nil)
	})
	s := listenOn(t, openNode(t, configFor(shm, tcp)), "unix", filepath.Join(t.TempDir(), "s"))
	process := child.Start(t, caller.Command(t, s.address))
	c := s.accept(t)
	check(t, rawOf(t, c).Control(func(fd uintptr) {
		if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err != nil || int(peer.Pid) != process.Pid {
			t.Errorf("the peer is %+v, %v; want process %d", peer, err, process.Pid)
		}
	}))
	check(t, conntest.CloseWrite(c))
	wantRest(t, c, []byte("request"))
	process.Wait().Expect(t, 0)
}

func TestTraceOfAFastDial(t *testing.T) {
	for _, path := range only(shm, rdma, tcp) {
		s := newSite(t, path)
		var calls []string
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			ConnectStart: func(_, address string) { calls = append(calls, address) },
			ConnectDone:  func(_, address string, err error) { calls = append(calls, address, observe(err)) },
		})
		c, err := (&verbline.Dialer{Node: s.Node}).DialContext(ctx, "tcp", s.address)
		check(t, err)
		if _ = c.Close(); !slices.Equal(calls, []string{s.address, s.address, "<nil>"}) {
			t.Errorf("%v: traced as %q", path, calls)
		}
	}
}

func TestAcceptDeadline(t *testing.T) {
	for _, paths := range [][]verbline.Path{{shm}, {shm, tcp}} {
		s := newSite(t, paths...)
		wantTimeout := func() {
			t.Helper()
			if _, err := s.listener.Accept(); observe(err) != "accept: i/o timeout, timeout true" {
				t.Fatalf("%v: Accept gives %v", paths, err)
			}
		}
		check(t, s.listener.SetDeadline(time.Now().Add(5*time.Millisecond)))
		wantTimeout()
		dial(t, verbline.Dialer{Node: s.Node}, "tcp", s.address, shm)
		wantTimeout() // although a connection waits
		check(t, s.listener.SetDeadline(time.Time{}))
		s.accept(t)
		time.AfterFunc(5*time.Millisecond, func() { _ = s.listener.SetDeadline(time.Now()) })
		wantTimeout()
	}
}
