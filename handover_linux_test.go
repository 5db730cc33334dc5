package verbline_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

// successor adopts a copy of s's socket, as a new process would, with some paths.
func (s *site) successor(t *testing.T, paths ...verbline.Path) *site {
	t.Helper()
	file, err := s.listener.File()
	check(t, err)
	defer file.Close()
	plain, err := net.FileListener(file)
	check(t, err)
	l, err := (&verbline.ListenConfig{Node: s.Node, Paths: paths}).Adopt(plain)
	check(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return &site{s.Node, l.(*verbline.Listener), s.address}
}

// onHandover runs test with a connection that waits at a listener on each fast path.
func onHandover(t *testing.T, test func(t *testing.T, old *site, c net.Conn)) {
	for _, path := range only(shm, rdma) {
		t.Run(path.String(), func(t *testing.T) {
			old := newSite(t, path, tcp)
			c := dial(t, verbline.Dialer{Node: openNode(t, configFor(path, tcp))}, "tcp", old.address, path)
			check(t, c.SetDeadline(time.Now().Add(hang)))
			test(t, old, c)
		})
	}
}

func TestWaitingConnectionMovesToTheSuccessor(t *testing.T) {
	request := conntest.Pattern(1, 3<<20)
	onHandover(t, func(t *testing.T, old *site, c net.Conn) {
		_, err := c.Write(request[:2<<20])
		check(t, err)
		next := old.successor(t, tcp)
		check(t, old.listener.Close())
		accepted := next.accept(t) // although no call is in progress at the dialer
		go func() {
			_, err := c.Write(request[2<<20:])
			if err := errors.Join(err, conntest.CloseWrite(c)); err != nil {
				t.Error(err)
			}
		}()
		wantRest(t, accepted, request)
		exchange(t, accepted, c, request)
		if verbline.PathOf(c) != tcp || c.(*verbline.Conn).Device() != "tcp" || c.LocalAddr().String() != accepted.RemoteAddr().String() {
			t.Errorf("the connection is on %v from %v, and the server sees %v", verbline.PathOf(c), c.LocalAddr(), accepted.RemoteAddr())
		}
		check(t, c.SetReadDeadline(time.Now().Add(time.Millisecond)))
		if _, err := c.Read(make([]byte, 1)); observe(err) != "read: i/o timeout, timeout true" {
			t.Errorf("a deadline gives %v", err)
		}
		check(t, errors.Join(c.SetReadDeadline(time.Time{}), accepted.Close()))
		wantRest(t, c, nil)
	})
}

func TestClosedConnectionMovesToTheSuccessor(t *testing.T) {
	onHandover(t, func(t *testing.T, old *site, c net.Conn) {
		_, err := c.Write([]byte("one log line"))
		check(t, errors.Join(err, c.Close()))
		next := old.successor(t, tcp)
		check(t, errors.Join(old.listener.Close(), next.listener.SetDeadline(time.Now().Add(hang))))
		wantRest(t, next.accept(t), []byte("one log line"))
	})
}

func TestWithoutASuccessorTheConnectionIsReset(t *testing.T) {
	onHandover(t, func(t *testing.T, old *site, c net.Conn) {
		check(t, old.listener.Close())
		if _, err := c.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("Read gives %v", err)
		}
	})
}

func TestAcceptedBytesAreNeverSentAgain(t *testing.T) {
	onHandover(t, func(t *testing.T, old *site, c net.Conn) {
		_, err := c.Write([]byte("pay once"))
		check(t, err)
		accepted, next := old.accept(t).(*verbline.Conn), old.successor(t, tcp)
		check(t, errors.Join(old.listener.Close(), accepted.SetLinger(0), accepted.Close()))
		if _, err := c.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("Read gives %v", err)
		}
		check(t, next.listener.SetDeadline(time.Now().Add(20*time.Millisecond)))
		if _, err := next.listener.Accept(); err == nil {
			t.Error("the successor got the request too")
		}
	})
}

func TestNoRequestIsLostInRestarts(t *testing.T) {
	for _, path := range only(shm, rdma) {
		t.Run(path.String(), func(t *testing.T) {
			s, dialer := newSite(t, path, tcp), verbline.Dialer{Node: openNode(t, configFor(path, tcp))}
			var served, answered atomic.Int64
			var stop atomic.Bool
			var clients sync.WaitGroup
			for id := range byte(4) {
				clients.Go(func() {
					for request := conntest.Pattern(id, 1+int(id)*9000); !stop.Load(); answered.Add(1) {
						c, err := dialer.Dial("tcp", s.address)
						var reply []byte
						if err == nil {
							_ = c.SetDeadline(time.Now().Add(hang))
							_, errWrite := c.Write(request)
							errShut := conntest.CloseWrite(c)
							reply, err = io.ReadAll(c)
							err = errors.Join(errWrite, errShut, err, c.Close())
						}
						if err != nil || !bytes.Equal(reply, request) {
							t.Errorf("%d bytes came back: %v", len(reply), err)
							return
						}
					}
				})
			}
			echo := func(l net.Listener, count int) {
				for ; count != 0; count-- {
					c, err := l.Accept()
					if err != nil {
						return
					}
					served.Add(1)
					go func() {
						defer c.Close()
						_, _ = io.Copy(c, c)
					}()
				}
			}
			current := s
			for range 12 {
				check(t, current.listener.SetDeadline(time.Now().Add(hang)))
				echo(current.listener, 10)
				time.Sleep(2 * time.Millisecond) // lets connections queue
				next := current.successor(t, path, tcp)
				check(t, current.listener.Close())
				current = next
				eventually(t, "the successor has the fast path", func() bool { return current.listener.Paths()[0].Live })
			}
			go echo(current.listener, -1)
			stop.Store(true)
			if clients.Wait(); served.Load() != answered.Load() {
				t.Errorf("%d requests were served for %d answers", served.Load(), answered.Load())
			}
		})
	}
}

// A dialer is still in NewChannel for as long as its connection waits to be accepted.
func TestChannelIsDirectWithTheSuccessor(t *testing.T) {
	for _, path := range only(shm, rdma) {
		t.Run(path.String(), func(t *testing.T) {
			old, node, config := newSite(t, path, tcp), openNode(t, configFor(path)), verbline.ChannelConfig{RequireDirect: true}
			c := dial(t, verbline.Dialer{Node: node}, "tcp", old.address, path)
			dialed := make(chan error, 1)
			go func() {
				_, err := node.NewChannel(t.Context(), c, config)
				dialed <- err
			}()
			time.Sleep(5 * time.Millisecond) // lets the handshake begin
			check(t, old.listener.Close())
			next := listenOn(t, old.Node, "tcp", old.address)
			_, err := next.NewChannel(t.Context(), next.accept(t), config)
			check(t, errors.Join(err, <-dialed))
		})
	}
}
