package softroce_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/testkit/verbstest"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// loopbackAddr is random, since the port is fixed and packages test in parallel.
func loopbackAddr() netip.Addr {
	return netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), byte(1 + rand.N(254))})
}

func socketHost(t testing.TB) *host {
	return newHost(t, must(simnet.OnSocket(loopbackAddr(), simnet.Profile{})))
}

func TestDriverSuiteOnSockets(t *testing.T) {
	verbstest.Run(t, func(t *testing.T) (dialer, listener verbstest.Host) {
		return suiteHost(t, must(simnet.OnSocket(loopbackAddr(), simnet.Profile{}))), suiteHost(t, must(simnet.OnSocket(loopbackAddr(), simnet.Profile{})))
	})
}

func TestRegisteringNeedsTheRights(t *testing.T) {
	h := socketHost(t)
	mem := must(syscall.Mmap(-1, 0, 8192, syscall.PROT_READ, syscall.MAP_PRIVATE|syscall.MAP_ANON))
	defer func() { check(syscall.Munmap(mem)) }()
	check(must(h.pd.RegisterMR(mem[1:], verbs.RemoteRead)).Close())
	if _, err := h.pd.RegisterMR(mem[1:], verbs.LocalWrite); errors.Is(err, syscall.EFAULT) != softroce.CanPopulate() {
		t.Errorf("registering read-only memory for writing: %v", err)
	}
}

// exchange moves a message of many packets with each operation.
func exchange(t *testing.T, a, b *host, qa, qb verbs.QP) {
	t.Helper()
	const size, remote = 1<<20 + 3, 2 << 20
	noise := rand.NewChaCha8([32]byte{1})
	for _, op := range []verbs.Opcode{verbs.Write, verbs.Read, verbs.Send} {
		must(noise.Read(a.mem))
		must(noise.Read(b.mem))
		r := a.request(op, b, 0, size)
		r.RemoteAddr += remote
		if op == verbs.Send {
			postRecv(qb, 0, b.buffer(remote, size))
		}
		post(qa, r)
		a.expect(verbs.Success)
		if op == verbs.Send {
			b.expect(verbs.Success)
		}
		if !bytes.Equal(a.mem[:size], b.mem[remote:][:size]) {
			t.Fatalf("opcode %d moved other bytes", op)
		}
	}
	for _, h := range []*host{a, b} {
		h.wantCount("icrc_err", 0)
		h.wantCount("malformed_pkts", 0)
		h.wantCount("send_err", 0)
	}
}

func TestSocketCarriesEveryOperation(t *testing.T) {
	a, b := socketHost(t), socketHost(t)
	if port := a.dev.Info().Ports[0]; port.MTU != 4096 || port.Interface != "lo" {
		t.Errorf("port %+v, want MTU 4096 on lo", port)
	}
	dialed, accepted := connect(a, b)
	exchange(t, a, b, dialed.qp, accepted.qp)

	marked := terms(1024)
	marked.Path.TrafficClass = 0x68
	qa, qb := join(a, b, marked)
	exchange(t, a, b, qa, qb)
}

// Both the requests and the responses leave in joined runs.
func TestCrowdOfSmallReadsArrives(t *testing.T) {
	a, b := socketHost(t), socketHost(t)
	must(rand.NewChaCha8([32]byte{2}).Read(b.mem))
	qps := make([]verbs.QP, 4*softroce.MaxSegments)
	for i := range qps {
		qps[i], _ = join(a, b, terms(mtu))
	}
	for i, q := range qps {
		r := a.request(verbs.Read, b, i, 1)
		r.Unhurried = true
		post(q, r)
	}
	a.expect(slices.Repeat([]verbs.Status{verbs.Success}, len(qps))...)
	if !bytes.Equal(a.mem[:len(qps)], b.mem[:len(qps)]) {
		t.Error("other bytes came")
	}
	for _, h := range []*host{a, b} {
		h.wantCount("icrc_err", 0)
		h.wantCount("malformed_pkts", 0)
	}
}

func TestSocketDialsItself(t *testing.T) {
	d := must(simnet.OnSocket(loopbackAddr(), simnet.Profile{}))
	a, b := newHost(t, d), newHost(t, d)
	dialed, accepted := connect(a, b)
	exchange(t, a, b, dialed.qp, accepted.qp)
}

func TestBadAddressesAreExplained(t *testing.T) {
	taken := socketHost(t).Addr()
	for addr, want := range map[netip.Addr]struct {
		errno syscall.Errno
		words string
	}{
		taken:                            {syscall.EADDRINUSE, "UDP port 4791 is taken"},
		{}:                               {syscall.EINVAL, "unicast address"},
		netip.IPv4Unspecified():          {syscall.EINVAL, "unicast address"},
		netip.MustParseAddr("224.0.0.1"): {syscall.EINVAL, "unicast address"},
		netip.MustParseAddr("100::1"):    {syscall.EADDRNOTAVAIL, "no interface has that address"},
	} {
		if _, err := softroce.New(addr); !errors.Is(err, want.errno) || !strings.Contains(err.Error(), want.words) {
			t.Errorf("New(%v): %v, want %v and %q", addr, err, want.errno, want.words)
		}
	}
}

func TestCloseFreesThePort(t *testing.T) {
	addr := loopbackAddr()
	if _, err := simnet.OnSocket(addr, simnet.Profile{MTU: 1000}); !errors.Is(err, syscall.EINVAL) {
		t.Fatalf("an MTU of 1000: %v", err)
	}
	for range 3 {
		check(must(simnet.OnSocket(addr, simnet.Profile{})).Close())
	}
}

// Resolving asks the routing table and sends nothing.
func TestLoopbackReachesNoOtherHost(t *testing.T) {
	h := socketHost(t)
	for _, to := range []string{"203.0.113.77:1", "[::1]:1"} {
		err := must(h.cm.CreateID()).ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort(to), time.Second)
		if !errors.Is(err, syscall.ENETUNREACH) {
			t.Errorf("resolve %s: %v", to, err)
		}
	}
	h.wantCount("sent_pkts", 0)
}

func TestAbsentDeviceRefusesAtOnce(t *testing.T) {
	h := socketHost(t)
	h.dial(netip.AddrPortFrom(loopbackAddr(), 1))
	if reason := h.event(verbs.Rejected).Status; reason != verbs.RejectNoListener {
		t.Errorf("rejected for reason %d", reason)
	}
}

func TestDeadPeerDisconnectsAndSparesTheOthers(t *testing.T) {
	a, dead, alive := socketHost(t), socketHost(t), socketHost(t)
	doomed, _ := connect(a, dead)
	dialed, accepted := connect(a, alive)
	dead.Close()
	for range 20 {
		post(doomed.qp, a.request(verbs.Write, dead, 0, 1))
		post(dialed.qp, a.request(verbs.Write, alive, 0, 1))
		a.expect(verbs.Success)
	}
	if a.event(verbs.Disconnected).ID != doomed.id {
		t.Error("another connection has ended")
	}
	check(doomed.qp.Close())
	exchange(t, a, alive, dialed.qp, accepted.qp)
	a.noEvent()
}

// A peer's source port is its own choice, and its IPv4 identification is hidden.
func TestSocketTakesAnySourcePortAndID(t *testing.T) {
	h, from := socketHost(t), loopbackAddr()
	conn := must(net.DialUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(from, 0)), net.UDPAddrFromAddrPort(netip.AddrPortFrom(h.Addr(), wire.UDPPort))))
	defer conn.Close()
	q := h.newQP()
	aim(q, from, 2, terms(1024))
	postRecv(q, 0, h.buffer(0, 16))

	p := wire.Packet{Opcode: wire.SendOnly, QP: q.Number(), PSN: 100, Payload: []byte("hello")}
	good := make([]byte, p.Size())
	p.Put(good)
	new(wire.ICRC).Seal(good, wire.Envelope{From: conn.LocalAddr().(*net.UDPAddr).AddrPort(), To: h.Addr(), ID: 0x1234})
	damaged := bytes.Replace(good, []byte("hello"), []byte("jello"), 1)
	for _, packet := range [][]byte{{}, good[:15], make([]byte, 60000), damaged, good} {
		must(conn.Write(packet))
	}
	if c := h.completion(); c.Status != verbs.Success || string(h.mem[:c.Length]) != "hello" {
		t.Errorf("received %+v, %q", c, h.mem[:c.Length])
	}
	h.wantCount("malformed_pkts", 3)
	h.wantCount("icrc_err", 1)
}

func TestManyQPsDoNotOverrunTheReceiver(t *testing.T) {
	a, b := newHost(t, must(simnet.OnSocket(loopbackAddr(), simnet.Profile{FixedTimer: true}))), socketHost(t)
	const qps = 64
	attr := terms(4096)
	attr.AckTimeout = 22
	var all []verbs.QP
	for range qps {
		q, _ := join(a, b, attr)
		all = append(all, q)
	}
	softroce.WithState(a.Driver, func(s softroce.State) { s.NeverWriteOff(b.Addr()) })
	softroce.WithState(b.Driver, func(softroce.State) { // the receiver reads nothing meanwhile
		for _, q := range all {
			post(q, a.request(verbs.Write, b, 0, 512<<10))
		}
	})
	for range qps {
		a.expect(verbs.Success)
	}
	a.wantCount("resent_pkts", 0)
}

func TestNoAllocationPerPacket(t *testing.T) {
	a, b := socketHost(t), socketHost(t)
	qa, qb := join(a, b, terms(4096))
	send, atomic := a.request(verbs.Send, b, 0, 64), a.request(verbs.FetchAdd, b, 0, 8)
	send.Flags |= verbs.Inline
	requests := []verbs.SendRequest{a.request(verbs.Write, b, 0, 256<<10), a.request(verbs.Read, b, 0, 256<<10), atomic, send}
	receive, done := []verbs.RecvRequest{{Local: b.buffer(0, 64)}}, make([]verbs.Completion, 4)
	round := func() {
		must(qb.PostRecv(receive))
		must(qa.PostSend(requests))
		for left := len(requests); left > 0; {
			check(a.cq.Arm())
			n := must(a.cq.Poll(done))
			if left -= n; n == 0 {
				check(a.channel.Watch(func(verbs.CQ) bool { return false }))
			}
		}
		must(b.cq.Poll(done))
	}
	for range 10 {
		round()
	}
	if n := testing.AllocsPerRun(50, round); n != 0 {
		t.Errorf("%v allocations for 130 packets and their acknowledgements", n)
	}
}

func benchmark(b *testing.B, op verbs.Opcode, size, depth int) {
	from, to := socketHost(b), socketHost(b)
	q, _ := join(from, to, terms(4096))
	request := []verbs.SendRequest{from.request(op, to, 0, size)}
	for range depth - 1 {
		post(q, request...)
	}
	b.SetBytes(int64(size))
	for b.Loop() {
		post(q, request...)
		from.expect(verbs.Success)
	}
}

func BenchmarkWriteBandwidth(b *testing.B) { benchmark(b, verbs.Write, 64<<10, 16) }
func BenchmarkReadBandwidth(b *testing.B)  { benchmark(b, verbs.Read, 256<<10, 4) }
func BenchmarkRoundTrip(b *testing.B)      { benchmark(b, verbs.Write, 64, 1) }

// Under -race this fails unless the device tells the detector that a message
// is received after it was sent, as package syscall does for sockets.
func TestMessagesOrderGoroutines(t *testing.T) {
	a, b := socketHost(t), socketHost(t)
	qa, qb := join(a, b, terms(mtu))
	const rounds = 100
	shared := 0
	play := func(h *host, q verbs.QP, parity int) {
		for round := range rounds {
			if round%2 == parity {
				shared++
				post(q, verbs.SendRequest{Opcode: verbs.Send, Local: h.buffer(0, 1)})
			} else {
				postRecv(q, 0, h.buffer(0, 1))
				h.expect(verbs.Success)
			}
		}
	}
	var wg sync.WaitGroup
	wg.Go(func() { play(a, qa, 0) })
	wg.Go(func() { play(b, qb, 1) })
	if wg.Wait(); shared != rounds {
		t.Errorf("counted %d of %d rounds", shared, rounds)
	}
}
