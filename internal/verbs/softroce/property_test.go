package softroce_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// A flow is a random run of requests in one direction. Each has a slot of
// its own at both hosts, except that atomics share one counter, so a request
// that is lost, repeated or moved shows in memory.
type flow struct {
	from, to *host
	out, in  verbs.QP
	base     int
	requests []verbs.SendRequest
	sends    []int    // the requests that are SENDs
	data     [][]byte // what each should move
	counts   []uint64 // the counter before each request, and at the end
}

const (
	flowRequests = 60
	slotSize     = 24 << 10
)

func (f *flow) slot(i int) int { return f.base + (1+i)*slotSize }

func newFlow(r *rand.Rand, from, to *host, out, in verbs.QP, base, mtu int) *flow {
	f := &flow{from: from, to: to, out: out, in: in, base: base, counts: []uint64{0}}
	noise := rand.NewChaCha8([32]byte{byte(r.Uint32())})
	for i := range flowRequests {
		op := []verbs.Opcode{verbs.Send, verbs.Send, verbs.Write, verbs.Read, verbs.FetchAdd, verbs.CompareSwap}[r.IntN(6)]
		size := []int{0, r.IntN(65), mtu, 2 * mtu, mtu + 1, r.IntN(slotSize)}[r.IntN(6)]
		request, count := from.request(op, to, f.slot(i), size), f.counts[i]
		data := make([]byte, size)
		must(noise.Read(data))
		switch op {
		case verbs.FetchAdd, verbs.CompareSwap:
			request.Local.Length, request.RemoteAddr = 8, to.mr.Addr()+uint64(base)
			request.CompareAdd, request.Swap = 1, count+1
			if op == verbs.CompareSwap {
				request.CompareAdd = count
			}
			data = binary.NativeEndian.AppendUint64(nil, count)
			count++
		case verbs.Read:
			copy(to.mem[f.slot(i):], data)
		case verbs.Send:
			f.sends = append(f.sends, i)
			fallthrough
		default:
			copy(from.mem[f.slot(i):], data)
			if size <= 64 && r.IntN(2) == 0 {
				request.Flags |= verbs.Inline
			}
		}
		if r.IntN(8) == 0 {
			request.Flags |= verbs.Fence
		}
		request.ID = uint64(i)
		f.requests, f.data, f.counts = append(f.requests, request), append(f.data, data), append(f.counts, count)
	}
	return f
}

const receiveID = 1 << 32

// step posts the ith request, and a receive for it some steps late.
func (f *flow) step(i, lag int) {
	if i < flowRequests {
		post(f.out, f.requests[i])
	}
	if i -= lag; i >= 0 && i < flowRequests && f.requests[i].Opcode == verbs.Send {
		postRecv(f.in, receiveID|uint64(i), f.to.buffer(f.slot(i), slotSize))
	}
}

// verify returns how many requests succeeded.
func (f *flow) verify(t *testing.T, atSender, atReceiver []verbs.Completion) (succeeded int) {
	holds := func(h *host, i int) bool { return bytes.Equal(h.mem[f.slot(i):][:len(f.data[i])], f.data[i]) }
	received, failed := 0, false
	for _, c := range atReceiver {
		if c.ID < receiveID {
			continue
		}
		if received == len(f.sends) {
			t.Fatalf("%d messages were sent and one more arrived", received)
		}
		if i := f.sends[received]; c.ID != receiveID|uint64(i) || c.Status != verbs.Success && c.Status != verbs.Flushed {
			t.Fatalf("receive %d completed as %+v", i, c)
		} else if c.Status == verbs.Success && (failed || int(c.Length) != len(f.data[i]) || !holds(f.to, i)) {
			t.Fatalf("message %d arrived wrong: %+v", i, c)
		}
		failed = failed || c.Status != verbs.Success
		received++
	}
	completed := 0
	for _, c := range atSender {
		if c.ID >= receiveID {
			continue
		}
		i := completed
		completed++
		switch {
		case c.ID != uint64(i):
			t.Fatalf("request %d completed in place of %d", c.ID, i)
		case succeeded < i && c.Status != verbs.Flushed:
			t.Fatalf("request %d ended with %v after a failure", i, c.Status)
		case c.Status == verbs.Success:
			succeeded++
			shared := f.requests[i].Opcode == verbs.FetchAdd || f.requests[i].Opcode == verbs.CompareSwap
			if !holds(f.from, i) || !shared && !holds(f.to, i) {
				t.Fatalf("request %d (opcode %d) succeeded with wrong data", i, f.requests[i].Opcode)
			}
			if f.requests[i].Opcode == verbs.Send && !succeededIn(atReceiver, receiveID|c.ID) {
				t.Fatalf("message %d succeeded and never arrived", i)
			}
		case succeeded == i && c.Status != verbs.RetryExceeded && c.Status != verbs.RNRRetryExceeded:
			t.Fatalf("request %d failed with %v, which no network can cause", i, c.Status)
		}
	}
	if completed != flowRequests {
		t.Fatalf("%d of %d requests completed", completed, flowRequests)
	}
	if count := binary.NativeEndian.Uint64(f.to.mem[f.base:]); count < f.counts[succeeded] || count > f.counts[flowRequests] {
		t.Fatalf("the counter is %d, want %d to %d", count, f.counts[succeeded], f.counts[flowRequests])
	}
	return succeeded
}

func succeededIn(all []verbs.Completion, id uint64) bool {
	for _, c := range all {
		if c.ID == id {
			return c.Status == verbs.Success
		}
	}
	return false
}

func randomFaults(r *rand.Rand, worst float64) simnet.Faults {
	some := func() float64 { return float64(r.IntN(2)) * r.Float64() * worst }
	return simnet.Faults{
		Loss: some(), Duplicate: 3 * some(), Reorder: some(), Corrupt: some() / 2,
		Delay:  time.Duration(r.IntN(3)) * time.Millisecond,
		Spread: []time.Duration{time.Microsecond, time.Millisecond, 2 * time.Second}[r.IntN(3)],
	}
}

// runFlows runs a flow each way, across the wrap of the PSN, and reports
// whether every request succeeded. A harsh run also has few retries and outages.
func runFlows(t *testing.T, seed uint64, harsh bool) (complete bool) {
	inLab(t, seed, simnet.Profile{}, func(t *testing.T, l *lab) {
		r := rand.New(rand.NewPCG(seed, 0))
		attr, worst := terms(256<<r.IntN(5)), 0.03
		attr.SendPSN = wire.Mask24 - r.Uint32N(100)
		attr.InitiatorDepth = uint8(1 + r.IntN(16))
		attr.RecvPSN, attr.ResponderResources = attr.SendPSN, attr.InitiatorDepth
		if harsh {
			worst, attr.RetryCount, attr.RNRRetryCount, attr.AckTimeout = 0.3, uint8(1+r.IntN(7)), uint8(4+r.IntN(4)), uint8(10+r.IntN(8))
		}
		qa, qb := join(l.a, l.b, attr)
		flows := []*flow{newFlow(r, l.a, l.b, qa, qb, 0, attr.PathMTU), newFlow(r, l.b, l.a, qb, qa, hostMemory/2, attr.PathMTU)}
		lag := r.IntN(4)
		for i := range flowRequests + lag {
			if i%20 == 0 {
				l.SetFaults(randomFaults(r, worst))
			}
			l.Blackhole(addrB, harsh && r.IntN(30) == 0)
			flows[0].step(i, lag)
			flows[1].step(i, lag)
			time.Sleep(time.Duration(r.IntN(3)) * time.Millisecond)
		}
		l.Blackhole(addrB, false)
		time.Sleep(time.Hour)
		atA, atB := l.a.drain(), l.b.drain()
		complete = flows[0].verify(t, atA, atB)+flows[1].verify(t, atB, atA) == 2*flowRequests
	})
	return complete
}

func TestModerateFaultsOnlyDelay(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			if !runFlows(t, seed, false) {
				t.Error("a request failed")
			}
		})
	}
}

func TestExactlyOnceInOrderOrAnError(t *testing.T) {
	outcomes := map[bool]int{}
	for seed := range uint64(120) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { outcomes[runFlows(t, seed, true)]++ })
	}
	if outcomes[true]+outcomes[false] == 120 && min(outcomes[true], outcomes[false]) < 5 {
		t.Errorf("%d runs completed and %d failed, which leaves one outcome untested", outcomes[true], outcomes[false])
	}
}

// FuzzDelivery tries further seeds.
func FuzzDelivery(f *testing.F) {
	f.Add(uint64(1<<40), true)
	f.Fuzz(func(t *testing.T, seed uint64, harsh bool) { runFlows(t, seed, harsh) })
}
