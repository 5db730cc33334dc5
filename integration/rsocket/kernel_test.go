//go:build kernel

package rsocket

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

const (
	preload = "LD_PRELOAD=/usr/lib/x86_64-linux-gnu/rsocket/librspreload.so"
	size    = 1<<20 + 1
	// In rdma-core 44, the preload library's select reports the wrong descriptor
	// for an accepted socket, so a listening socat hangs with any peer. This
	// leaves room for the listening socket, and moves the accepted one so high
	// that socat uses poll.
	usePoll = `for ((fd = 8; fd < 1024; fd++)); do eval "exec $fd</dev/null"; done`
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// open returns a Node without TCP, so that whatever works has used RDMA.
func open(t *testing.T) *verbline.Node {
	guest.Require(t)
	guest.RequireRoCE(t, "the rsocket protocol needs WRITE WITH IMMEDIATE")
	node, err := verbline.Open(verbline.Config{Paths: []verbline.Path{verbline.PathRDMA}, PeerTimeout: guest.Patience})
	check(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

func listen(t *testing.T) net.Listener {
	config := verbline.ListenConfig{Node: open(t), Protocols: []verbline.Protocol{verbline.ProtocolVerbline, verbline.ProtocolRsocket}}
	ln, err := config.Listen(t.Context(), "tcp", netip.AddrPortFrom(guest.Local(t).Addr, 0).String())
	check(t, err)
	return ln
}

// sharedFolder returns a new folder that both guests see.
func sharedFolder(t *testing.T) string {
	folder, err := os.MkdirTemp(os.Getenv("XCHG"), "rsocket") //nolint:usetesting // t.TempDir is private to one guest
	check(t, err)
	return folder
}

func expectFile(t *testing.T, name string, want []byte) {
	t.Helper()
	if got, err := os.ReadFile(name); !bytes.Equal(got, want) {
		t.Errorf("%s has %d bytes, which are not the %d that were sent: %v", name, len(got), len(want), err)
	}
}

func TestKernelCurlFetchesAFile(t *testing.T) {
	ln, folder, want := listen(t), sharedFolder(t), conntest.Pattern(1, size)
	check(t, os.WriteFile(filepath.Join(folder, "file"), want, 0o644))
	server := &http.Server{Handler: http.FileServer(http.Dir(folder))}
	var serving sync.WaitGroup
	defer serving.Wait()
	defer server.Close()
	serving.Go(func() { _ = server.Serve(ln) })

	// The second request reuses the connection.
	url, first, second := fmt.Sprintf("http://%v/file", ln.Addr()), filepath.Join(folder, "1"), filepath.Join(folder, "2")
	guest.Peer(t).Start(t, guest.Exec("curl", "-fsS", "--noproxy", "*", url, "-o", first, url, "-o", second).Env(preload)).Finish(t)
	expectFile(t, first, want)
	expectFile(t, second, want)
}

// startSocat runs a socat in the other guest that sends one file and receives
// another. It returns the function that is the Go end of that exchange.
func startSocat(t *testing.T, address string, blocks, block int) (socat *guest.Process, exchange func(net.Conn)) {
	ours, theirs := conntest.Pattern(2, blocks*block), conntest.Pattern(3, blocks*block)
	in, out := filepath.Join(sharedFolder(t), "in"), filepath.Join(sharedFolder(t), "out")
	check(t, os.WriteFile(in, theirs, 0o644))
	socat = guest.Peer(t).Start(t, guest.Exec("socat", "-d", "-d", "-t", "100", "-b", fmt.Sprint(block), address, "OPEN:"+in+"!!CREATE:"+out).
		Under("env", preload).After(usePoll))
	return socat, func(conn net.Conn) {
		check(t, conn.SetDeadline(time.Now().Add(guest.Patience/2)))
		written := make(chan error, 1)
		go func() {
			var err error
			for rest := ours; len(rest) > 0 && err == nil; rest = rest[block:] {
				_, err = conn.Write(rest[:block])
			}
			if err == nil {
				err = conntest.CloseWrite(conn)
			}
			written <- err
		}()
		got, err := io.ReadAll(conn)
		if !bytes.Equal(got, theirs) || err != nil {
			t.Errorf("received %d bytes, which are not the %d that were sent: %v", len(got), len(theirs), err)
		}
		check(t, <-written)
		check(t, conn.Close())
		socat.Finish(t)
		expectFile(t, out, ours)
	}
}

func dialSocat(t *testing.T, socat *guest.Process, port uint16) net.Conn {
	socat.Await(t, "listening on")
	dialer := verbline.Dialer{Node: open(t), Protocol: verbline.ProtocolRsocket}
	conn, err := dialer.DialContext(t.Context(), "tcp", netip.AddrPortFrom(guest.Peer(t).Addr, port).String())
	check(t, err)
	return conn
}

func listenAddress(t *testing.T, port uint16) string {
	guest.RequireRoCE(t, "the rsocket protocol needs WRITE WITH IMMEDIATE")
	return fmt.Sprintf("TCP4-LISTEN:%d,bind=%v", port, guest.Peer(t).Addr)
}

func TestKernelDialSocat(t *testing.T) {
	socat, exchange := startSocat(t, listenAddress(t, 7100), 128, 8191)
	exchange(dialSocat(t, socat, 7100))
}

// Blocks this small use up credits long before they fill a buffer.
func TestKernelAcceptSocat(t *testing.T) {
	ln := listen(t)
	_, exchange := startSocat(t, "TCP4:"+ln.Addr().String(), 800, 10)
	conn, err := ln.Accept()
	check(t, err)
	exchange(conn)
}

func TestKernelKilledSocatIsNoCleanEnd(t *testing.T) {
	socat := guest.Peer(t).Start(t, guest.Exec("socat", "-d", "-d", listenAddress(t, 7101), "PIPE").Env(preload))
	conn := dialSocat(t, socat, 7101)
	socat.Await(t, "starting data transfer loop")
	socat.Signal(t, syscall.SIGKILL)
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("Read returned %v", err)
	}
}
