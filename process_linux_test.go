package verbline_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

func TestMain(m *testing.M) { child.Main(m, bePeer) }

// startPeer runs bePeer in a second process that allows one path.
func startPeer(t *testing.T, path verbline.Path, args ...string) *child.Process {
	t.Helper()
	cmd := child.Self(t, args...)
	cmd.Env = append(cmd.Env, "VERBLINE_PATHS="+path.String())
	if path == rdma {
		cmd.Env = append(cmd.Env, "VERBLINE_SOFT_ROCE="+loopback().String())
	}
	return child.Start(t, cmd)
}

// bePeer is the second process of the tests below. Its first argument is its
// role, and its second the address that it dials.
func bePeer() {
	role, address := os.Args[1], os.Args[2]
	if role == "relay" {
		relay(address)
	}
	c, err := verbline.Dial("tcp", address)
	if err == nil {
		_, err = c.Write(conntest.Pattern(7, 3<<20))
	}
	if err != nil {
		log.Fatal(err)
	}
	if role == "close" {
		if err := c.Close(); err != nil {
			log.Fatal(err)
		}
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}
	_, _ = io.Copy(c, c)
}

func relay(onward string) {
	host := os.Getenv("VERBLINE_SOFT_ROCE")
	if host == "" {
		host = loopback().String()
	}
	l, err := verbline.Listen("tcp", host+":0")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("listening on", l.Addr())
	for range 1000 {
		in, err := l.Accept()
		if err != nil {
			log.Fatal(err)
		}
		out, err := verbline.Dial("tcp", onward)
		if err != nil {
			log.Fatal(err)
		}
		failed := make(chan error, 2)
		for _, way := range [][2]net.Conn{{in, out}, {out, in}} {
			go func() {
				_, err := io.Copy(way[0], way[1])
				failed <- errors.Join(err, conntest.CloseWrite(way[0]))
			}()
		}
		go func() {
			if <-failed == nil {
				<-failed
			}
			_, _ = in.Close(), out.Close()
		}()
	}
}

// Each byte crosses to a second process and back.
func TestConformanceAcrossProcesses(t *testing.T) {
	for _, path := range only(shm, rdma, tcp) {
		t.Run(path.String(), func(t *testing.T) {
			s := newSite(t, path)
			address := startPeer(t, path, "relay", s.address).Stdout.Await(t, "listening on")
			conntest.Run(t, func(t *testing.T) (net.Conn, net.Conn) {
				return dial(t, verbline.Dialer{Node: s.Node}, "tcp", address, path), s.accept(t)
			})
		})
	}
}

func TestWritesOutliveTheWriter(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		s := newSite(t, path)
		startPeer(t, path, "close", s.address)
		if got, err := io.ReadAll(s.accept(t)); err != nil || !bytes.Equal(got, conntest.Pattern(7, 3<<20)) {
			t.Errorf("read %d bytes, %v", len(got), err)
		}
	})
}

func TestKilledPeerResets(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		config := configFor(path)
		config.PeerTimeout = 4 * time.Second
		host := loopback()
		if path == rdma {
			host = config.SoftRoCE
		}
		s := listenOn(t, openNode(t, config), "tcp", host.String()+":0")
		peer := startPeer(t, path, "stay", s.address)
		c, want := s.accept(t), conntest.Pattern(7, 3<<20)
		start := make([]byte, 1<<20)
		if _, err := io.ReadFull(c, start); err != nil {
			t.Fatal(err)
		}
		_ = peer.Kill()
		rest, err := io.ReadAll(c)
		if !errors.Is(err, syscall.ECONNRESET) || !bytes.HasPrefix(want, append(start, rest...)) {
			t.Errorf("%d more bytes, then %v", len(rest), err)
		}
	})
}

func TestStoppedPeerDelaysOnly(t *testing.T) {
	eachFastPath(t, func(t *testing.T, path verbline.Path) {
		s := newSite(t, path)
		peer := startPeer(t, path, "stay", s.address)
		c := s.accept(t)
		if _, err := io.ReadFull(c, make([]byte, 3<<20)); err != nil {
			t.Fatal(err)
		}
		_ = peer.Signal(syscall.SIGSTOP)
		data := conntest.Pattern(8, 32<<20)
		_ = c.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
		n, err := c.Write(data)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("Write to a stopped peer: %d, %v", n, err)
		}
		_ = peer.Signal(syscall.SIGCONT)
		got := make([]byte, n)
		if _, err := io.ReadFull(c, got); err != nil || !bytes.Equal(got, data[:n]) {
			t.Errorf("the echo of %d bytes: %v", n, err)
		}
	})
}
