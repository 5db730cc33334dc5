//go:build kernel

// Package limits holds the resource controller against the kernel's rdma cgroup.
package limits

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
	"github.com/verbline/verbline/quota"
)

const (
	mount  = "/sys/fs/cgroup"
	parent = "/limits"
	leaf   = "/limits/app"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, file, text string) {
	t.Helper()
	must(t, os.WriteFile(mount+file, []byte(text), 0))
}

// confine moves this process to the leaf cgroup until the test ends.
func confine(t *testing.T) {
	guest.Require(t)
	for _, cgroup := range []string{parent, leaf} {
		must(t, os.Mkdir(mount+cgroup, 0o755))
		t.Cleanup(func() {
			// Removing a cgroup that still has limits corrupts the kernel's memory.
			write(t, cgroup+"/rdma.max", guest.Device+" hca_handle=max hca_object=max")
			must(t, os.Remove(mount+cgroup))
		})
	}
	write(t, parent+"/cgroup.subtree_control", "+rdma")
	home, err := os.ReadFile("/proc/self/cgroup")
	must(t, err)
	write(t, leaf+"/cgroup.procs", strconv.Itoa(os.Getpid()))
	t.Cleanup(func() {
		write(t, strings.TrimSpace(strings.TrimPrefix(string(home), "0::"))+"/cgroup.procs", strconv.Itoa(os.Getpid()))
	})
}

func setKernelLimit(t *testing.T, cgroup string, r quota.Resource, limit any) {
	t.Helper()
	write(t, cgroup+"/rdma.max", fmt.Sprintf("%s %v=%v", guest.Device, r, limit))
}

type counts struct{ handles, objects int64 }

// kernelCounts reads rdma.current by itself, and so owes nothing to the code under test.
func kernelCounts(t *testing.T, cgroup string) (c counts) {
	t.Helper()
	text, err := os.ReadFile(mount + cgroup + "/rdma.current")
	must(t, err)
	_, err = fmt.Sscanf(string(text), guest.Device+" hca_handle=%d hca_object=%d", &c.handles, &c.objects)
	must(t, err)
	return c
}

func usage(g *quota.Group, r quota.Resource) quota.Usage {
	for _, u := range g.Usage() {
		if u.Device == guest.Device && u.Resource == r {
			return u
		}
	}
	return quota.Usage{}
}

// agree returns the counts once the Node's equal the kernel's. A charge is made
// just before its object and released just after, so they may differ for a moment.
func agree(t *testing.T, node *verbline.Node, when string) counts {
	t.Helper()
	for deadline := time.Now().Add(guest.Patience / 4); ; time.Sleep(5 * time.Millisecond) {
		ours := counts{usage(node.Quota(), quota.HCAHandle).Use, usage(node.Quota(), quota.HCAObject).Use}
		kernel := kernelCounts(t, leaf)
		if ours == kernel {
			return ours
		}
		if time.Now().After(deadline) {
			t.Fatalf("%s: we count %+v and the kernel %+v", when, ours, kernel)
		}
	}
}

// open returns a Node that has only the RDMA path, unless config says otherwise.
func open(t *testing.T, config verbline.Config) *verbline.Node {
	t.Helper()
	if config.Paths == nil {
		config.Paths = []verbline.Path{verbline.PathRDMA}
	}
	node, err := verbline.Open(config)
	must(t, err)
	t.Cleanup(func() { _ = node.Close() })
	return node
}

// finish closes node, which must leave nothing charged here or in the kernel.
func finish(t *testing.T, node *verbline.Node) {
	t.Helper()
	must(t, node.Close())
	for _, u := range node.Quota().Usage() {
		if u.Use != 0 {
			t.Errorf("after Close: %+v", u)
		}
	}
	if left := kernelCounts(t, leaf); left != (counts{}) {
		t.Fatalf("after Close the kernel counts %+v", left)
	}
}

func listen(t *testing.T, config verbline.ListenConfig) net.Listener {
	t.Helper()
	l, err := config.Listen(t.Context(), "tcp", netip.AddrPortFrom(guest.Local(t).Addr, 0).String())
	must(t, err)
	return l
}

func serveEcho(conn net.Conn) {
	defer conn.Close()
	_, _ = io.Copy(conn, conn)
}

// echo checks that size bytes come back unchanged.
func echo(t *testing.T, conn net.Conn, size int) {
	t.Helper()
	sent, got := make([]byte, size), make([]byte, size)
	period := make([]byte, 4093)
	_, _ = rand.NewChaCha8([32]byte{}).Read(period)
	for at := 0; at < size; at += len(period) {
		copy(sent[at:], period)
	}
	must(t, conn.SetDeadline(time.Now().Add(guest.Patience)))
	wrote := make(chan error, 1)
	go func() {
		_, err := conn.Write(sent)
		wrote <- err
	}()
	_, err := io.ReadFull(conn, got)
	must(t, errors.Join(err, <-wrote))
	if !bytes.Equal(sent, got) {
		t.Fatal("the echo differs")
	}
}

// A peer is a process without limits in the other guest. It echoes on the
// connections that it accepts, and on those that it is told to dial.
type peer struct {
	*guest.Process
	addr string
}

// startPeer declares a role, and so comes first in a test.
func startPeer(t *testing.T) peer {
	role := guest.Role(t, "peer", func() {
		node := open(t, verbline.Config{Paths: []verbline.Path{verbline.PathRDMA, verbline.PathTCP}})
		l := listen(t, verbline.ListenConfig{Node: node})
		go func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				go serveEcho(conn)
			}
		}()
		fmt.Println("listening", l.Addr())
		dialer := verbline.Dialer{Node: node, Paths: []verbline.Path{verbline.PathRDMA}}
		for addr := guest.Line(); addr != ""; addr = guest.Line() {
			conn, err := dialer.Dial("tcp", addr)
			if err == nil {
				go serveEcho(conn)
			}
			fmt.Println("dialled", err)
		}
	})
	p := guest.Peer(t).Start(t, role)
	return peer{p, p.Await(t, "listening")}
}

// A connector makes one more connection with the peer, or says why it cannot.
type connector func() (net.Conn, error)

func (p peer) dialling(_ *testing.T, node *verbline.Node, tenant *quota.Group) connector {
	dialer := verbline.Dialer{Node: node, Quota: tenant}
	return func() (net.Conn, error) { return dialer.Dial("tcp", p.addr) }
}

// accepting has the peer dial. A refusal is then the listener's event.
func (p peer) accepting(t *testing.T, node *verbline.Node, tenant *quota.Group) connector {
	events := node.Events()
	var l net.Listener
	return func() (net.Conn, error) {
		if l == nil {
			var err error
			config := verbline.ListenConfig{Node: node, Quota: tenant}
			if l, err = config.Listen(t.Context(), "tcp", netip.AddrPortFrom(guest.Local(t).Addr, 0).String()); err != nil {
				return nil, err
			}
		}
		p.Send(t, l.Addr().String())
		told := p.Await(t, "dialled")
		if told == "<nil>" {
			return l.Accept()
		}
		if !strings.Contains(told, "the listener refused") {
			t.Errorf("the dialer is told: %s", told)
		}
		return nil, await(t, events, verbline.EventRefused).Err
	}
}

func await(t *testing.T, events *verbline.Feed, kind verbline.EventKind) verbline.Event {
	t.Helper()
	for timeout := time.After(guest.Patience); ; {
		select {
		case event := <-events.C:
			if event.Kind == kind {
				return event
			}
		case <-timeout:
			t.Fatalf("no %s event", kind)
		}
	}
}

func wantRefusal(t *testing.T, err error, want quota.LimitError) {
	t.Helper()
	if got, ok := errors.AsType[*quota.LimitError](err); !ok || *got != want {
		t.Fatalf("got %v\nwant %v", err, &want)
	}
}
