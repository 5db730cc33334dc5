//go:build linux

// Package guest lets a test under scripts/test-kernel work both guests: run
// commands and parts of itself in either, pull the cable and drop packets.
//
//	func TestKernelEcho(t *testing.T) {
//		server := guest.Role(t, "server", func() {
//			l := listen(t, guest.Local(t).Addr)
//			fmt.Println("listening", l.Addr())
//			echo(t, l)
//		})
//		p := guest.Peer(t).Start(t, server)
//		talk(t, p.Await(t, "listening"))
//		p.Finish(t)
//	}
//
// What these functions start or change is undone when the test ends. On a real
// adapter, those that need a second host or would change this one skip the test.
package guest

import (
	"cmp"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"
)

// Interface is the network interface under each guest's RDMA device.
const Interface = "eth0"

// Driver is the kernel driver of that device: rxe, or siw under GUEST_DRIVER=siw.
var Driver = cmp.Or(os.Getenv("VERBLINE_TEST_DRIVER"), "rxe")

// Device is the name of that device.
var Device = Driver + "0"

// Patience bounds every wait. It is long because an emulated guest on a busy
// machine is very slow.
const Patience = 2 * time.Minute

// A Host is one of the guests, or the machine that has a real adapter.
type Host struct {
	Addr      netip.Addr // of the RDMA device
	PlainAddr netip.Addr // of eth1, which has no RDMA device and no cable to pull
	number    byte       // 0 outside a guest
	far       bool
}

func numbered(number byte, far bool) *Host {
	return &Host{
		Addr:      netip.AddrFrom4([4]byte{192, 0, 2, number}),
		PlainAddr: netip.AddrFrom4([4]byte{198, 51, 100, number}),
		number:    number,
		far:       far,
	}
}

// Local returns the host of the calling process: guest 1, or guest 2 in a role
// started there.
func Local(t testing.TB) *Host {
	t.Helper()
	switch os.Getenv("VERBLINE_TEST_GUEST") {
	case "1":
		return numbered(1, false)
	case "2":
		return numbered(2, false)
	}
	addr, err := netip.ParseAddr(os.Getenv("VERBLINE_TEST_ADDR"))
	if err != nil {
		t.Fatalf("run this test with scripts/test-kernel, or set VERBLINE_TEST_ADDR to an adapter's IP address: %v", err)
	}
	return &Host{Addr: addr}
}

// Peer returns the other guest.
func Peer(t testing.TB) *Host {
	t.Helper()
	Require(t)
	return numbered(3-Local(t).number, true)
}

// Real reports whether the test runs on a real adapter and not in a guest.
func Real(t testing.TB) bool {
	t.Helper()
	return Local(t).number == 0
}

// Require skips the test on a real adapter. A test calls it before it changes
// the host by its own means.
func Require(t testing.TB) {
	t.Helper()
	if Real(t) {
		t.Skip("changes the host or needs a second one, so runs only in the guest")
	}
}

// RequireRoCE skips a test of something that iWARP does not have, when the guests
// run Soft-iWARP. The test still runs in the guests that have Soft-RoCE.
func RequireRoCE(t testing.TB, because string) {
	t.Helper()
	if Driver == "siw" {
		t.Skip("not for iWARP: " + because)
	}
}

// Long reports whether the long cases are wanted.
func Long() bool { return os.Getenv("VERBLINE_TEST_LONG") != "" }

// Binary returns the path of the verbline command, which is the same in both guests.
func Binary(t testing.TB) string {
	t.Helper()
	path := os.Getenv("VERBLINE_TEST_COMMAND")
	if path == "" {
		t.Fatal("VERBLINE_TEST_COMMAND is not set: run this test with scripts/test-kernel")
	}
	return path
}

// Shell runs a bash script as root and returns its trimmed output. The test
// fails if any command in it does.
func (h *Host) Shell(t testing.TB, script string) string {
	t.Helper()
	Require(t)
	return strings.TrimSpace(h.Start(t, Script(script)).Finish(t))
}

// Change runs the script do now, and the script undo when the test ends.
func (h *Host) Change(t testing.TB, do, undo string) {
	t.Helper()
	Require(t)
	t.Cleanup(func() { h.Shell(t, undo) })
	h.Shell(t, do)
}

// Eventually waits until done reports true, for a state that no event announces.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for end := time.Now().Add(Patience); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(end) {
			t.Fatalf("waited %v for %s", Patience, what)
		}
	}
}
