// Package verbstest holds every driver to the contract of package verbs.
package verbstest

import (
	"net/netip"
	"testing"

	"github.com/verbline/verbline/internal/verbs"
)

// A Host is a driver, and an address of one of its devices.
type Host struct {
	Driver verbs.Driver
	Addr   netip.Addr
}

// Run runs the suite. Each test calls hosts for two that can reach each other,
// which may be the same one.
func Run(t *testing.T, hosts func(t *testing.T) (dialer, listener Host)) {
	for _, test := range []struct {
		name string
		run  func(t *testing.T, dialer, listener *end)
	}{
		{"Devices", testDevices},
		{"Connect", testConnect},
		{"Reject", testReject},
		{"NoListener", testNoListener},
		{"Bind", testBind},
		{"Disconnect", testDisconnect},
		{"AbandonedDial", testAbandonedDial},
		{"ClosedID", testClosedID},
		{"Send", testSend},
		{"WriteAndRead", testWriteAndRead},
		{"WriteImmediate", testWriteImmediate},
		{"Atomics", testAtomics},
		{"Inline", testInline},
		{"Signalling", testSignalling},
		{"Allocations", testAllocations},
		{"FullQueues", testFullQueues},
		{"ReceiverNotReady", testReceiverNotReady},
		{"Flush", testFlush},
		{"Arm", testArm},
		{"Watch", testWatch},
		{"Resize", testResize},
	} {
		t.Run(test.name, func(t *testing.T) {
			dialer, listener := hosts(t)
			test.run(t, newEnd(t, dialer), newEnd(t, listener))
		})
	}
	for _, fault := range faults {
		t.Run("Fault/"+fault.name, func(t *testing.T) {
			dialer, listener := hosts(t)
			fault.run(t, newEnd(t, dialer), newEnd(t, listener))
		})
	}
}
