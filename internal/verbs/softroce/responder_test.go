package softroce_test

import (
	"bytes"
	"encoding/binary"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// aimed gives a packet a range of the host's region.
func (s *script) aimed(p wire.Packet, offset, length int) wire.Packet {
	p.Addr, p.RKey, p.Length = s.mr.Addr()+uint64(offset), s.mr.RKey(), uint32(length)
	return p
}

func (s *script) wantAck(psn uint32, syndrome uint8) {
	s.t.Helper()
	if p := s.wantPSNs(psn)[0]; p.Opcode != wire.Ack || p.Syndrome != syndrome {
		s.t.Fatalf("sent %+v, want syndrome %#x", p, syndrome)
	}
}

func TestAcksGapsAndDuplicates(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(_ *testing.T, s *script) {
		for range 4 {
			postRecv(s.qp, 0, s.buffer(0, mtu))
		}
		quiet := data(wire.SendOnly, 100, 1)
		quiet.AckRequest = false
		s.hear(quiet)
		s.wantPSNs()
		s.hear(data(wire.SendOnly, 102, 1), data(wire.SendOnly, 103, 1))
		s.wantAck(101, wire.NakSequence)
		s.hear(data(wire.SendOnly, 101, 1), data(wire.SendOnly, 102, 1))
		s.wantAck(102, wire.SyndromeAck)
		s.hear(data(wire.SendOnly, 100, 1))
		s.wantAck(102, wire.SyndromeAck)
		s.wantStatuses(verbs.Success, verbs.Success, verbs.Success)
	})
}

func TestNoReceiveDrawsOneRNRNak(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(_ *testing.T, s *script) {
		s.hear(data(wire.SendFirst, 100, mtu), data(wire.SendLast, 101, 1))
		s.wantAck(100, wire.SyndromeRNR|14)
		postRecv(s.qp, 0, s.buffer(0, 2*mtu))
		s.hear(data(wire.SendFirst, 100, mtu), data(wire.SendLast, 101, 1))
		s.wantStatuses(verbs.Success)
	})
}

func TestReceiveNeedsItsKey(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(_ *testing.T, s *script) {
		b := s.buffer(0, mtu)
		b.LKey = must(s.pd.RegisterMR(s.mem, 0)).LKey()
		postRecv(s.qp, 0, b)
		s.hear(data(wire.SendOnly, 100, 1))
		s.wantAck(100, wire.NakOperation)
		s.wantStatuses(verbs.LocalProtectionError)
	})
}

func TestRepeatedAtomicIsNotExecuted(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
		add := func(psn uint32) wire.Packet {
			return s.aimed(wire.Packet{Opcode: wire.FetchAdd, PSN: psn, SwapAdd: 5}, 0, 0)
		}
		s.hear(add(100), add(101), add(102), add(103), add(104))
		s.sent()
		s.hear(add(100), add(101)) // only the last four are remembered
		if p := s.wantPSNs(101)[0]; p.Original != 5 || binary.NativeEndian.Uint64(s.mem) != 25 {
			t.Errorf("answered %d, and memory holds %x", p.Original, s.mem[:8])
		}
	})
}

// Soft-RoCE would complete the READ or atomic without its data.
func TestAckNeverNamesAReadOrAnAtomic(t *testing.T) {
	for _, op := range []wire.Opcode{wire.ReadRequest, wire.FetchAdd} {
		scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
			write := data(wire.WriteOnly, 100, 0)
			s.hear(write, s.aimed(wire.Packet{Opcode: op, PSN: 101}, 0, 8))
			if p := s.wantPSNs(101)[0]; p.Opcode == wire.Ack {
				t.Errorf("opcode %#x is answered by a plain ACK", op)
			}
			s.hear(write)
			s.wantAck(100, wire.SyndromeAck)
		})
	}
}

func TestAtomicsAreAtomicAgainstTheCPU(t *testing.T) {
	n := simnet.NewNetwork(1)
	a, b := newHost(t, must(n.Attach(addrA, simnet.Profile{}))), newHost(t, must(n.Attach(addrB, simnet.Profile{})))
	q, _ := join(a, b, terms(mtu))
	const remote = 5000
	var local uint64
	var adder sync.WaitGroup
	done := make(chan struct{})
	adder.Go(func() {
		for ; local < 1<<31; local++ {
			softroce.Word(b.mem).Add(1)
			select {
			case <-done:
				local++
				return
			default:
			}
		}
	})
	add := a.request(verbs.FetchAdd, b, 0, 8)
	add.CompareAdd = 1 << 32
	for range remote / 100 {
		post(q, slices.Repeat([]verbs.SendRequest{add}, 100)...)
		a.expect(slices.Repeat([]verbs.Status{verbs.Success}, 100)...)
	}
	close(done)
	adder.Wait()
	if got, want := softroce.Word(b.mem).Load(), remote<<32+local; got != want {
		t.Errorf("the counter is %#x, want %#x", got, want)
	}
}

func TestLongReadIsPacedAndKeepsOrder(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
		const packets = 2*softroce.ReplyBurst + 10
		read := s.aimed(wire.Packet{Opcode: wire.ReadRequest, PSN: 100}, 0, packets*mtu)
		s.hear(read, s.aimed(data(wire.WriteOnly, 100+packets, 1), 1<<20, 1))
		if n := len(s.sent()); n != softroce.ReplyBurst {
			t.Fatalf("a burst of %d", n)
		}
		s.hear(s.aimed(wire.Packet{Opcode: wire.ReadRequest, PSN: 110}, 10*mtu, (packets-10)*mtu))
		time.Sleep(time.Second)
		sent := s.sent()
		for i, p := range sent {
			if p.PSN != 110+uint32(i) {
				t.Fatalf("packet %d has PSN %d", i, p.PSN)
			}
		}
		if n := len(sent); n != packets-10+1 || sent[0].Opcode != wire.ReadFirst || sent[n-2].Opcode != wire.ReadLast || sent[n-1].Opcode != wire.Ack {
			t.Errorf("%d packets, ending with opcode %#x", n, sent[n-1].Opcode)
		}
	})
}

func TestRevokedKeyStopsTransfersUnderWay(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
		s.hear(s.aimed(data(wire.WriteFirst, 100, mtu), 0, 2*mtu))
		s.sent()
		check(s.mr.Close())
		s.hear(data(wire.WriteLast, 101, mtu))
		if s.wantAck(101, wire.NakAccess); s.mem[mtu] != 0 {
			t.Error("the WRITE went on")
		}
	})
	scripted(t, simnet.Profile{}, terms(mtu), func(_ *testing.T, s *script) {
		s.hear(s.aimed(wire.Packet{Opcode: wire.ReadRequest, PSN: 100}, 0, 1<<20))
		s.sent()
		check(s.mr.Close())
		time.Sleep(time.Second)
		s.wantAck(100+softroce.ReplyBurst, wire.NakAccess)
	})
}

func TestLateCopyOfAReadDoesNotEndTheConnection(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
		read := s.aimed(wire.Packet{Opcode: wire.ReadRequest, PSN: 100}, 0, 8)
		s.hear(read)
		s.sent()
		check(s.mr.Close())
		s.hear(read)
		s.wantAck(100, wire.NakAccess)
		s.hear(data(wire.WriteOnly, 101, 0))
		if s.wantAck(101, wire.SyndromeAck); len(s.asyncEvents()) > 0 {
			t.Error("an event was raised")
		}
	})
}

func TestRefusedRequests(t *testing.T) {
	type packets = []wire.Packet
	const invalid, access, far = wire.NakInvalidRequest, wire.NakAccess, 1 << 20
	read, add := wire.Packet{Opcode: wire.ReadRequest, PSN: 100}, wire.Packet{Opcode: wire.FetchAdd, PSN: 100, SwapAdd: 1}
	write := data(wire.WriteOnly, 100, 8)
	keyed := func(s *script, p wire.Packet, key uint32) packets {
		p = s.aimed(p, 0, 8)
		p.RKey = key
		return packets{p}
	}
	without := func(right verbs.Access, p wire.Packet) func(*script) packets {
		return func(s *script) packets { return keyed(s, p, must(s.pd.RegisterMR(s.mem, allAccess&^right)).RKey()) }
	}
	for name, c := range map[string]struct {
		syndrome uint8
		packets  func(s *script) packets // the last is refused
	}{
		"middle with no first": {invalid, func(*script) packets { return packets{data(wire.SendMiddle, 100, mtu)} }},
		"short first":          {invalid, func(*script) packets { return packets{data(wire.SendFirst, 100, mtu-4)} }},
		"over the MTU":         {invalid, func(*script) packets { return packets{data(wire.SendOnly, 100, mtu+4)} }},
		"immediate data":       {invalid, func(*script) packets { return packets{data(wire.SendOnlyImmediate, 100, 1)} }},
		"empty last":           {invalid, func(*script) packets { return packets{data(wire.SendFirst, 100, mtu), data(wire.SendLast, 101, 0)} }},
		"first twice":          {invalid, func(*script) packets { return packets{data(wire.SendFirst, 100, mtu), data(wire.SendFirst, 101, mtu)} }},
		"SEND becomes WRITE":   {invalid, func(*script) packets { return packets{data(wire.SendFirst, 100, mtu), data(wire.WriteLast, 101, 1)} }},
		"READ within a SEND":   {invalid, func(*script) packets { return packets{data(wire.SendFirst, 100, mtu), data(wire.ReadRequest, 101, 0)} }},
		"WRITE over its total": {invalid, func(s *script) packets { return packets{s.aimed(write, 0, 7)} }},
		"WRITE under it":       {invalid, func(s *script) packets { return packets{s.aimed(write, 0, 9)} }},
		"misaligned atomic":    {invalid, func(s *script) packets { return packets{s.aimed(add, 4, 0)} }},
		"too many READs": {invalid, func(s *script) (all packets) {
			for i := range uint32(5) {
				all = append(all, s.aimed(wire.Packet{Opcode: wire.ReadRequest, PSN: 100 + i*far/mtu}, 0, far))
			}
			return all
		}},
		"before the start":  {access, func(s *script) packets { return packets{s.aimed(write, -1, 8)} }},
		"past the end":      {access, func(s *script) packets { return packets{s.aimed(write, hostMemory-7, 8)} }},
		"READ past the end": {access, func(s *script) packets { return packets{s.aimed(read, 1, hostMemory)} }},
		"atomic past it":    {access, func(s *script) packets { return packets{s.aimed(add, hostMemory, 0)} }},
		"the local key":     {access, func(s *script) packets { return keyed(s, write, s.mr.LKey()) }},
		"another PD's key": {access, func(s *script) packets {
			return keyed(s, write, must(must(s.dev.AllocPD()).RegisterMR(s.mem, allAccess)).RKey())
		}},
		"no right to write": {access, without(verbs.RemoteWrite, write)},
		"no right to read":  {access, without(verbs.RemoteRead, read)},
		"no right to add":   {access, without(verbs.RemoteAtomic, add)},
		"a closed QP": {access, func(s *script) packets {
			check(s.qp.Modify(&verbs.QPAttr{Mask: verbs.AttrAccess, Access: verbs.RemoteRead}))
			return packets{s.aimed(write, 0, 8)}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
				postRecv(s.qp, 0, s.buffer(far, 4*mtu))
				packets := c.packets(s)
				last := len(packets) - 1
				s.hear(packets[:last]...)
				s.sent()
				s.hear(packets[last])
				s.wantAck(packets[last].PSN, c.syndrome)
				s.wantStatuses(verbs.Flushed)
				event := map[uint8]verbs.AsyncType{invalid: verbs.QPRequestError, access: verbs.QPAccessError}[c.syndrome]
				if got := s.asyncEvents(); !slices.Equal(got, []verbs.AsyncType{event}) {
					t.Errorf("events %v, want %v", got, event)
				}
				if untouched := make([]byte, 16); !bytes.HasPrefix(s.mem, untouched) || !bytes.HasSuffix(s.mem, untouched) {
					t.Error("memory has changed")
				}
			})
		})
	}
}

func TestStrangersAndDamageAreCounted(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(_ *testing.T, s *script) {
		postRecv(s.qp, 0, s.buffer(0, mtu))
		p := data(wire.SendOnly, 100, 4)
		unknown := seal(addrB, addrA, p)
		p.QP = s.qp.Number()
		damaged := seal(addrB, addrA, p)
		damaged.Data[12]++
		notCM := seal(addrB, addrA, wire.Packet{Opcode: wire.Datagram, QP: 1, QKey: wire.ManagementQKey})
		s.Receive([]softroce.Datagram{seal(addrC, addrA, p), unknown, damaged, {}, notCM})
		s.wantPSNs(1) // only the notice of an unknown QP
		s.wantStatuses()
		s.wantCount("stray_pkts", 2)
		s.wantCount("icrc_err", 1)
		s.wantCount("malformed_pkts", 2)
		s.hear(p)
		s.wantStatuses(verbs.Success)
	})
}

// FuzzPeer gives a busy QP well-formed packets that mean anything. Whatever
// they do to the connection, each request completes once, and memory outside
// the ranges that were offered stays as it was.
func FuzzPeer(f *testing.F) {
	f.Add([]byte{byte(wire.Ack), 0, 0x1f, 0, byte(wire.ReadFirst), 1, 0, 64, byte(wire.Ack), 4, 0x60, 0})
	f.Add([]byte{byte(wire.WriteFirst), 0, 128, 64, byte(wire.WriteLast), 1, 0, 64, byte(wire.ReadRequest), 2, 200, 0, byte(wire.FetchAdd), 6, 8, 0})
	f.Add([]byte{byte(wire.SendFirst), 0, 0, 64, byte(wire.SendLast), 1, 0, 9, byte(wire.Ack), 0, 0x25, 0, 0xff, 0, 0, 0})
	f.Fuzz(func(t *testing.T, input []byte) {
		scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
			const base, open = 4096, 1024
			window := must(s.pd.RegisterMR(s.mem[base:][:open], allAccess))
			for _, r := range []struct {
				op   verbs.Opcode
				size int
			}{{verbs.Send, 1}, {verbs.Read, 2 * mtu}, {verbs.FetchAdd, 8}, {verbs.Write, 3 * mtu}, {verbs.Read, open}} {
				post(s.qp, s.request(r.op, s.host, base, r.size))
				postRecv(s.qp, 0, s.buffer(base, open))
			}
			for b := range slices.Chunk(input[:min(len(input), 400)&^3], 4) {
				p := data(wire.Opcode(b[0]), 100+uint32(int8(b[1])), 4*int(b[3]))
				p.Syndrome, p.SwapAdd = b[2], 1
				p.RKey, p.Addr, p.Length = window.RKey(), window.Addr()+uint64(8*int(int8(b[2]))), 4*uint32(b[2])
				if s.hear(p); b[0] == 0xff {
					time.Sleep(time.Second)
				}
			}
			check(s.qp.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateError}))
			if n := len(s.drain()); n != 10 {
				t.Errorf("%d completions for 10 requests", n)
			}
			if clear(s.mem[base:][:open]); !bytes.Equal(s.mem[:4*base], make([]byte, 4*base)) {
				t.Error("memory outside the ranges has changed")
			}
		})
	})
}
