// Package simnet runs software devices on a simulated network, and makes them
// fail on demand. It works inside a testing/synctest bubble:
//
//	network := simnet.NewNetwork(seed)
//	defer network.Close() // closes its devices, and so ends their goroutines
//	a, err := network.Attach(netip.MustParseAddr("192.0.2.1"), simnet.Profile{})
//	b, err := network.Attach(netip.MustParseAddr("192.0.2.2"), simnet.Profile{IWARP: true, MaxInline: simnet.None})
//
//	network.SetFaults(simnet.Faults{Loss: 0.02, Delay: time.Millisecond}) // at any time
//	network.Blackhole(b.Addr(), true)
//
// A [Profile] makes a device as limited as some adapter, also on a real socket
// ([OnSocket]). [Adapters] has the profiles of real ones.
// The methods of [Device] make things go wrong while it runs:
//
//	a.Inject(verbs.AsyncEvent{Type: verbs.QPFatal, QP: a.QPs()[0]})
//	a.Inject(verbs.AsyncEvent{Type: verbs.CQError, CQ: a.CQs()[0]})
//	a.SetPort(false)
//	a.Remove()
//	a.Restore()
//	a.WithholdFlushes(true)
//	a.FailAllocation(3, syscall.ENOMEM)              // the third object of any kind
//	a.FailAllocation(1, syscall.EAGAIN, softroce.MR) // the next MR
//	leaked := a.Live() != simnet.Objects{}
package simnet
