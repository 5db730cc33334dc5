package verbline_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log/slog"
	"net"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

func TestListenerRefusalStaysOutOfAccept(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		s, d := newSite(t, path), verbline.Dialer{Node: openNode(t, configFor(path))}
		feed := s.Events()
		if err := s.Quota().SetLimits("shm conn=0; soft0 conn=0"); err != nil {
			t.Fatal(err)
		}
		if _, err := d.Dial("tcp", s.address); !errors.Is(err, syscall.ECONNREFUSED) {
			t.Errorf("Dial: %v", err)
		}
		if e := nextEvent(t, feed, verbline.EventRefused); e.Reason != verbline.ReasonQuota {
			t.Errorf("event %v", e)
		}
		if err := s.Quota().SetLimits("shm conn=max; soft0 conn=max"); err != nil {
			t.Fatal(err)
		}
		exchange(t, dial(t, d, "tcp", s.address, path), s.accept(t), []byte("next"))
	})
}

func TestAddressInUse(t *testing.T) {
	for _, path := range only(shm, rdma, tcp) {
		s := newSite(t, path)
		config := verbline.ListenConfig{Node: s.Node}
		if _, err := config.Listen(t.Context(), "tcp", s.address); !errors.Is(err, syscall.EADDRINUSE) {
			t.Errorf("%v: %v", path, err)
		}
		_ = s.listener.Close()
		if _, err := s.listener.Accept(); !errors.Is(err, net.ErrClosed) || s.listener.Paths()[0].Live {
			t.Errorf("%v: Accept after Close: %v", path, err)
		}
		listenOn(t, s.Node, "tcp", s.address).pair(t, path)
	}
}

func TestListenOnAnotherHostsAddress(t *testing.T) {
	config := verbline.ListenConfig{Paths: only(shm)}
	if _, err := config.Listen(t.Context(), "tcp", "203.0.113.9:80"); !errors.Is(err, syscall.EADDRNOTAVAIL) {
		t.Errorf("got %v", err)
	}
}

func TestAdopt(t *testing.T) {
	node := openNode(t, verbline.Config{})
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	l, err := (&verbline.ListenConfig{Node: node}).Adopt(plain)
	if err != nil {
		t.Fatal(err)
	}
	s := &site{node, l.(*verbline.Listener), plain.Addr().String()}
	s.pair(t, shm)
	if got := s.listener.Paths(); len(got) != 3 || !got[0].Live || got[1].Live || got[1].Err == nil || !got[2].Live {
		t.Errorf("paths %+v", got)
	}
	_ = l.Close()
	if _, err := plain.Accept(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("the adopted listener: %v", err)
	}
}

func TestShutdownWaitsForConnections(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		s := newSite(t, path)
		a, b := s.pair(t, path)
		done := make(chan error, 1)
		go func() { done <- s.Shutdown(t.Context()) }()
		if _, err := s.listener.Accept(); !errors.Is(err, net.ErrClosed) {
			t.Errorf("Accept: %v", err)
		}
		if _, err := (&verbline.Dialer{Node: s.Node}).Dial("tcp", s.address); !errors.Is(err, net.ErrClosed) {
			t.Errorf("Dial: %v", err)
		}
		exchange(t, a, b, []byte("still open"))
		if len(done) > 0 {
			t.Error("Shutdown did not wait")
		}
		if err := errors.Join(a.Close(), b.Close(), <-done); err != nil {
			t.Error(err)
		}

		s = newSite(t, path)
		a, _ = s.pair(t, path)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if err := s.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Shutdown: %v", err)
		}
		if _, err := a.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
			t.Errorf("Read: %v", err)
		}
	})
}

// openNode checks that nothing stays charged.
func TestNodeCloseRacesWithEverything(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		block := conntest.Pattern(1, 100<<10)
		for round := range 30 {
			s := newSite(t, path)
			var all sync.WaitGroup
			use := func(c net.Conn) {
				all.Go(func() { _, _ = io.Copy(io.Discard, c) })
				all.Go(func() { _, _ = c.Write(block) })
				all.Go(func() { _ = c.SetDeadline(time.Now().Add(time.Duration(round) * 100 * time.Microsecond)) })
				all.Go(func() { _ = conntest.CloseWrite(c) })
				all.Go(func() { s.Stats() })
				if round%2 == 0 {
					all.Go(func() { _ = c.Close() })
				}
			}
			for _, connect := range []func() (net.Conn, error){
				s.listener.Accept, s.listener.Accept,
				func() (net.Conn, error) { return (&verbline.Dialer{Node: s.Node}).Dial("tcp", s.address) },
			} {
				all.Go(func() {
					for range 20 {
						if c, err := connect(); err == nil {
							use(c)
						}
					}
				})
			}
			time.Sleep(time.Duration(round) * 200 * time.Microsecond)
			_ = s.Close()
			all.Wait()
			if got := s.Stats(); got.Paths[path-1].Open != 0 || got.SharedBytes != 0 {
				t.Fatalf("after Close: %+v", got)
			}
		}
	})
}

func TestForgottenThingsAreReclaimed(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		s := newSite(t, path)
		d := verbline.Dialer{Node: s.Node}
		if _, err := d.Dial("tcp", s.address); err != nil {
			t.Fatal(err)
		}
		b := s.accept(t)
		eventually(t, "the forgotten end is closed", func() bool {
			runtime.GC()
			return s.Stats().Paths[path-1].Open == 1
		})
		if _, err := b.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("its peer reads %v", err)
		}

		_ = s.listener.Close()
		listened := 0
		eventually(t, "a forgotten listener frees its address", func() bool {
			if _, err := (&verbline.ListenConfig{Node: s.Node}).Listen(t.Context(), "tcp", s.address); err == nil {
				listened++
			}
			runtime.GC()
			return listened == 2
		})
	})
}

func TestBytesAreCounted(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		s := newSite(t, path)
		a, b := s.pair(t, path)
		exchange(t, a, b, make([]byte, 1000))
		want := verbline.PathStats{Path: path, Dials: 1, Accepts: 1, Open: 2, BytesRead: 1000, BytesWritten: 1000}
		for _, c := range []net.Conn{a, b, nil} {
			got := s.Stats().Paths[path-1]
			if got.SendQueue = 0; got != want { // an RDMA reader reports its progress later
				t.Errorf("got %+v, want %+v", got, want)
			}
			if want.Open--; c != nil {
				_ = c.Close()
			}
		}
	})
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		a, b := newSite(t, path).pair(t, path)
		message := make([]byte, 64)
		if n := testing.AllocsPerRun(500, func() {
			_ = b.SetDeadline(time.Now().Add(time.Minute))
			_, _ = a.Write(message)
			if _, err := io.ReadFull(b, message); err != nil {
				t.Fatal(err)
			}
		}); n != 0 {
			t.Errorf("%v allocations for each message", n)
		}
	})
}

func TestSlowFeedDropsAndCounts(t *testing.T) {
	var log bytes.Buffer
	node := openNode(t, verbline.Config{Paths: only(shm), Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	feed := node.Events()
	address := loopback().String() + ":9"
	for range 300 {
		if _, err := (&verbline.Dialer{Node: node}).Dial("tcp", address); err == nil {
			t.Fatal("connected to nothing")
		}
	}
	_ = node.Close()
	received := 0
	for range feed.C {
		received++
	}
	stats := node.Stats()
	if received != 256 || feed.Dropped() != 44 || stats.DroppedEvents < 44 || stats.Events[verbline.EventFallback] != 300 || stats.FailedDials != 300 {
		t.Errorf("received %d, dropped %d, stats %+v", received, feed.Dropped(), stats)
	}
	if want := `msg="verbline: fallback" path=shm addr=` + address + " reason=no_listener"; !strings.Contains(log.String(), want) {
		t.Errorf("the log lacks %q", want)
	}
}

func TestEventTextHasNoControlCharacters(t *testing.T) {
	e := verbline.Event{Kind: verbline.EventPortDown, Path: rdma, Device: "x\x1b[2J", Port: 1, Err: errors.New("a\nb")}
	if got := e.String(); got != "port_down rdma x\ufffd[2J port 1: a\ufffdb" {
		t.Errorf("got %q", got)
	}
}

func TestAdoptRefusesAWrapper(t *testing.T) {
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer plain.Close()
	if _, err := new(verbline.ListenConfig).Adopt(tls.NewListener(plain, &tls.Config{})); err == nil || !strings.Contains(err.Error(), "bypass") {
		t.Errorf("got %v", err)
	}
}

func TestBacklogIsLeftForASuccessor(t *testing.T) {
	node := openNode(t, verbline.Config{})
	plain, err := net.ListenTCP("tcp", &net.TCPAddr{IP: loopback().AsSlice()})
	if err != nil {
		t.Fatal(err)
	}
	file, err := plain.File()
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	l, err := (&verbline.ListenConfig{Node: node}).Adopt(plain)
	if err != nil {
		t.Fatal(err)
	}
	s := &site{node, l.(*verbline.Listener), l.Addr().String()}
	s.pair(t, shm)
	waiting := dial(t, verbline.Dialer{Paths: only(tcp)}, "tcp", s.address, tcp)
	_ = l.Close()
	successor, err := net.FileListener(file)
	if err != nil {
		t.Fatal(err)
	}
	defer successor.Close()
	c, err := successor.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	exchange(t, waiting, c, []byte("kept"))
}

func TestFastDialsDoNotStarveTCP(t *testing.T) {
	s := newSite(t, shm, tcp)
	for range 8 {
		dial(t, verbline.Dialer{Node: s.Node}, "tcp", s.address, shm)
	}
	dial(t, verbline.Dialer{Paths: only(tcp)}, "tcp", s.address, tcp)
	for range 8 {
		if verbline.PathOf(s.accept(t)) == tcp {
			return
		}
	}
	t.Error("the TCP connection came last")
}

func TestPortIsHeldWithoutTCP(t *testing.T) {
	for _, order := range [][2]verbline.Path{{shm, tcp}, {tcp, shm}} {
		config := verbline.ListenConfig{Paths: only(order[1])}
		if _, err := config.Listen(t.Context(), "tcp", newSite(t, order[0]).address); !errors.Is(err, syscall.EADDRINUSE) {
			t.Errorf("%v: %v", order, err)
		}
	}
}

func TestShutdownWaitsForFramedChannels(t *testing.T) {
	s := newSite(t, tcp)
	a, b := s.pair(t, tcp)
	var ends sync.WaitGroup
	var channels [2]*verbline.Channel
	for i, c := range []net.Conn{a, b} {
		ends.Go(func() { channels[i], _ = s.NewChannel(t.Context(), c, verbline.ChannelConfig{}) })
	}
	ends.Wait()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if err := s.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Shutdown: %v", err)
	}
	for _, ch := range channels {
		if err := ch.Send(t.Context(), nil); !errors.Is(err, net.ErrClosed) {
			t.Errorf("Send: %v", err)
		}
	}
}

func TestUnacceptedConnectionsAreReset(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		s := newSite(t, path, tcp)
		var waiting []net.Conn
		for range 4 {
			waiting = append(waiting, dial(t, verbline.Dialer{Node: s.Node, Paths: only(path)}, "tcp", s.address, path))
		}
		_ = s.listener.Close()
		for _, c := range waiting {
			if _, err := c.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
				t.Errorf("Read: %v", err)
			}
		}
	})
}
