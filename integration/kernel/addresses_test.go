//go:build kernel

package kernel

import (
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/guest"
)

// gidIndex returns where addr is in the device's GID table, or -1.
func gidIndex(addr netip.Addr) int {
	for index := range 32 {
		text, _ := os.ReadFile("/sys/class/infiniband/" + guest.Device + "/ports/1/gids/" + strconv.Itoa(index))
		if gid, err := netip.ParseAddr(strings.TrimSpace(string(text))); err == nil && gid.Unmap() == addr {
			return index
		}
	}
	return -1
}

// awaitGID waits for the kernel, which updates the table in the background.
func awaitGID(t *testing.T, addr netip.Addr, present bool) {
	t.Helper()
	guest.Eventually(t, "the GID table to follow "+addr.String(), func() bool { return gidIndex(addr) >= 0 == present })
}

func from(node *verbline.Node, addr netip.Addr) verbline.Dialer {
	return verbline.Dialer{Node: node, Net: &net.Dialer{LocalAddr: &net.TCPAddr{IP: addr.AsSlice()}}}
}

func TestKernelRouteChoosesTheGID(t *testing.T) {
	guest.RequireRoCE(t, "it has no table of GIDs")
	server := echoRole(t)
	here, peer := guest.Local(t), guest.Peer(t)
	peer.Change(t, "ip addr add 2001:db8::2/64 dev eth0 nodad", "ip addr del 2001:db8::2/64 dev eth0")
	here.Change(t, `printf 'addr add 192.0.2.%d/24 dev eth0\n' {11..20} | ip -batch -; ip addr add 2001:db8::1/64 dev eth0 nodad`,
		"ip -4 addr flush dev eth0 secondary; ip addr del 2001:db8::1/64 dev eth0")
	last := netip.MustParseAddr("192.0.2.20")
	awaitGID(t, netip.MustParseAddr("2001:db8::1"), true)
	here.Shell(t, `printf 'addr del 192.0.2.%d/24 dev eth0\n' {11..19} | ip -batch -`)
	awaitGID(t, netip.MustParseAddr("192.0.2.19"), false)
	if index := gidIndex(last); index < 10 {
		t.Fatalf("%v has index %d, so no holes come before it", last, index)
	}

	port, node := startEcho(t, peer, server, ":0"), open(t, onlyRDMA)
	for _, test := range []struct {
		dialer        verbline.Dialer
		remote, local string
	}{
		{from(node, last), "192.0.2.2", "192.0.2.20"},
		{verbline.Dialer{Node: node}, "192.0.2.2", "192.0.2.1"},
		{verbline.Dialer{Node: node}, "2001:db8::2", "2001:db8::1"},
		{verbline.Dialer{Node: node}, "fe80::5054:ff:fe00:2%eth0", "fe80::5054:ff:fe00:1%eth0"},
	} {
		t.Run(test.local, func(t *testing.T) {
			conn := dial(t, test.dialer, net.JoinHostPort(test.remote, port), verbline.PathRDMA)
			check(t, exchange(conn, 50_000))
			if local, _, _ := net.SplitHostPort(conn.LocalAddr().String()); local != test.local {
				t.Errorf("the local address is %s", local)
			}
		})
	}
}

func TestKernelGIDIndexMoves(t *testing.T) {
	guest.RequireRoCE(t, "it has no table of GIDs")
	server := echoRole(t)
	here, peer := guest.Local(t), guest.Peer(t)
	address := at(peer.Addr, startEcho(t, peer, server, ":0"))
	// A spare address, since the old connection holds its index for as long as it lives.
	mine := netip.MustParseAddr("192.0.2.30")
	here.Change(t, "ip addr add 192.0.2.30/24 dev eth0", "ip -4 addr flush dev eth0 secondary")
	awaitGID(t, mine, true)
	before, node := gidIndex(mine), open(t, onlyRDMA)
	check(t, exchange(dial(t, from(node, mine), address, verbline.PathRDMA), 100))

	here.Shell(t, "ip addr del 192.0.2.30/24 dev eth0")
	awaitGID(t, mine, false)
	here.Shell(t, "ip addr add 192.0.2.30/24 dev eth0")
	awaitGID(t, mine, true)
	if gidIndex(mine) == before {
		t.Fatalf("the index is still %d", before)
	}
	check(t, exchange(dial(t, from(node, mine), address, verbline.PathRDMA), 50_000))
}

// Guest 1 sends packets of 4096 bytes unless told otherwise, and guest 2 takes 1024.
func TestKernelMTUsDiffer(t *testing.T) {
	const size = 300_000
	server := echoRole(t)
	client := guest.Role(t, "client", func() { check(t, exchange(dialRDMA(t, open(t, onlyRDMA), guest.Line()), size)) })
	here, peer := guest.Local(t), guest.Peer(t)
	here.Change(t, "ip link set eth0 mtu 9000", "ip link set eth0 mtu 1500")

	node := open(t, onlyRDMA)
	check(t, exchange(dialRDMA(t, node, at(peer.Addr, startEcho(t, peer, server, ":0"))), size))

	l := listen(t, node, anyPort(here.Addr))
	serve(t, node, l, echo)
	p := peer.Start(t, client)
	p.Send(t, l.Addr().String())
	p.Finish(t)
}
