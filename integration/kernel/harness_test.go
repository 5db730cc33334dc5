//go:build kernel

package kernel

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

var (
	onlyRDMA    = []verbline.Path{verbline.PathRDMA}
	rdmaThenTCP = []verbline.Path{verbline.PathRDMA, verbline.PathTCP}
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// elsewhere is the other guest or, on a real adapter, this host.
func elsewhere(t *testing.T) *guest.Host {
	if guest.Real(t) {
		return guest.Local(t)
	}
	return guest.Peer(t)
}

// open returns a Node that waits out a stalled guest, and logs its warnings.
func open(t *testing.T, paths []verbline.Path) *verbline.Node {
	t.Helper()
	node, err := verbline.Open(verbline.Config{
		Paths: paths, Linger: 30 * time.Second, PeerTimeout: guest.Patience,
		Logger: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
	})
	check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func listen(t *testing.T, node *verbline.Node, address string) net.Listener {
	t.Helper()
	l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), "tcp", address)
	check(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func anyPort(addr netip.Addr) string { return netip.AddrPortFrom(addr, 0).String() }
func portOf(l net.Listener) string   { return fmt.Sprint(l.Addr().(*net.TCPAddr).Port) }

func at(addr netip.Addr, port string) string { return net.JoinHostPort(addr.String(), port) }

func dial(t *testing.T, d verbline.Dialer, address string, want verbline.Path) net.Conn {
	t.Helper()
	conn, err := d.DialContext(t.Context(), "tcp", address)
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	if got := verbline.PathOf(conn); got != want {
		t.Fatalf("dialled %s over %v, want %v", address, got, want)
	}
	return conn
}

func dialRDMA(t *testing.T, node *verbline.Node, address string) net.Conn {
	t.Helper()
	return dial(t, verbline.Dialer{Node: node}, address, verbline.PathRDMA)
}

// serve handles each connection until the test ends, and then closes them all.
func serve(t *testing.T, node *verbline.Node, l net.Listener, handle func(net.Conn)) {
	var handlers sync.WaitGroup
	handlers.Go(func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			if tcp, ok := conn.(*net.TCPConn); ok { // the Node closes the others
				t.Cleanup(func() { _ = tcp.Close() })
			}
			handlers.Go(func() {
				defer conn.Close()
				handle(conn)
			})
		}
	})
	t.Cleanup(func() {
		_ = node.Close()
		handlers.Wait()
	})
}

func echo(conn net.Conn) { _, _ = io.Copy(conn, conn) }

// echoRole is a server for startEcho.
func echoRole(t *testing.T) guest.Command {
	return guest.Role(t, "echo", func() {
		node := open(t, nil)
		l := listen(t, node, guest.Line())
		serve(t, node, l, echo)
		fmt.Println("port", portOf(l))
		guest.Line()
	})
}

func startEcho(t *testing.T, host *guest.Host, role guest.Command, address string) (port string) {
	t.Helper()
	p := host.Start(t, role)
	p.Send(t, address)
	return p.Await(t, "port")
}

// exchange sends size bytes to an echo server and compares what comes back.
func exchange(conn net.Conn, size int) error {
	want, got := conntest.Pattern(byte(size), size), make([]byte, size)
	_ = conn.SetDeadline(time.Now().Add(guest.Patience))
	written := make(chan error)
	go func() {
		_, err := conn.Write(want)
		written <- err
	}()
	_, err := io.ReadFull(conn, got)
	if err = errors.Join(err, <-written); err == nil && !bytes.Equal(got, want) {
		err = fmt.Errorf("%d bytes came back changed", size)
	}
	return err
}

// passedOver returns why a dial that has returned did not use RDMA.
func passedOver(t *testing.T, feed *verbline.Feed) verbline.Event {
	t.Helper()
	for {
		select {
		case event := <-feed.C:
			if event.Kind == verbline.EventFallback && event.Path == verbline.PathRDMA {
				return event
			}
		default:
			t.Fatal("no event says why RDMA was passed over")
		}
	}
}

func expectReason(t *testing.T, err error, want verbline.Reason) {
	t.Helper()
	if failure, ok := errors.AsType[*verbline.PathError](err); !ok || failure.Reason != want {
		t.Fatalf("got %v, want reason %s", err, want)
	}
}
