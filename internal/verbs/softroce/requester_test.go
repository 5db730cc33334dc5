package softroce_test

import (
	"bytes"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

// A script plays the peer of one QP, packet by packet. Its QP number is 2,
// and both directions start at PSN 100.
type script struct {
	*host
	qp verbs.QP

	seenMu sync.Mutex
	seen   []wire.Packet
}

const mtu = 256

func scripted(t *testing.T, profile simnet.Profile, attr verbs.QPAttr, body func(t *testing.T, s *script)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		n := simnet.NewNetwork(1)
		defer n.Close()
		s := &script{host: newHost(t, must(n.Attach(addrA, profile)))}
		n.Blackhole(addrB, true)
		n.SetFilter(func(_, _ netip.Addr, p *wire.Packet) bool {
			s.seenMu.Lock()
			defer s.seenMu.Unlock()
			s.seen = append(s.seen, *p)
			s.seen[len(s.seen)-1].Payload = bytes.Clone(p.Payload)
			return false
		})
		s.qp = s.newQP()
		aim(s.qp, addrB, 2, attr)
		body(t, s)
	})
}

func seal(from, to netip.Addr, p wire.Packet) softroce.Datagram {
	g := softroce.Datagram{From: netip.AddrPortFrom(from, 49152), Data: make([]byte, p.Size())}
	p.Put(g.Data)
	new(wire.ICRC).Seal(g.Data, wire.Envelope{From: g.From, To: to})
	return g
}

// hear delivers packets to the QP as one batch.
func (s *script) hear(packets ...wire.Packet) {
	var batch []softroce.Datagram
	for _, p := range packets {
		p.QP = s.qp.Number()
		batch = append(batch, seal(addrB, addrA, p))
	}
	s.Receive(batch)
}

// sent returns what the device has sent since the last call.
func (s *script) sent() []wire.Packet {
	synctest.Wait()
	s.seenMu.Lock()
	defer s.seenMu.Unlock()
	seen := s.seen
	s.seen = nil
	return seen
}

func (s *script) wantPSNs(want ...uint32) []wire.Packet {
	s.t.Helper()
	sent, got := s.sent(), []uint32(nil)
	for _, p := range sent {
		got = append(got, p.PSN)
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("sent PSNs %v, want %v", got, want)
	}
	return sent
}

func (s *script) wantStatuses(want ...verbs.Status) {
	s.t.Helper()
	synctest.Wait()
	var got []verbs.Status
	for _, c := range s.drain() {
		got = append(got, c.Status)
	}
	if !slices.Equal(got, want) {
		s.t.Fatalf("completions %v, want %v", got, want)
	}
}

func (s *script) post(op verbs.Opcode, length int) { post(s.qp, s.request(op, s.host, 0, length)) }

func ack(psn uint32, syndrome uint8) wire.Packet {
	return wire.Packet{Opcode: wire.Ack, PSN: psn, Syndrome: syndrome}
}

func data(op wire.Opcode, psn uint32, length int) wire.Packet {
	return wire.Packet{Opcode: op, PSN: psn, AckRequest: true, Payload: bytes.Repeat([]byte{byte(psn)}, length)}
}

func (s *script) postUnhurried() {
	r := s.request(verbs.Write, s.host, 0, 1)
	r.Unhurried = true
	post(s.qp, r)
}

func TestUnhurriedRequestsLeaveTogether(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(_ *testing.T, s *script) {
		s.postUnhurried()
		time.Sleep(softroce.GatherTime - time.Nanosecond)
		s.postUnhurried()
		s.wantPSNs()
		time.Sleep(time.Nanosecond)
		s.wantPSNs(100, 101)

		s.postUnhurried()
		s.wantPSNs()
		s.post(verbs.Write, 1)
		s.wantPSNs(102, 103)
	})
}

func TestNothingIsHeldUnderAShortAckTimeout(t *testing.T) {
	attr := terms(mtu)
	attr.AckTimeout = 8
	scripted(t, simnet.Profile{}, attr, func(_ *testing.T, s *script) {
		s.postUnhurried()
		s.wantPSNs(100)
	})
}

func TestSegmentsAcrossTheWrap(t *testing.T) {
	attr := terms(mtu)
	attr.SendPSN = wire.Mask24 - 1
	scripted(t, simnet.Profile{}, attr, func(t *testing.T, s *script) {
		s.post(verbs.Write, 2*mtu+1)
		p := s.wantPSNs(wire.Mask24-1, wire.Mask24, 0)
		if p[0].Opcode != wire.WriteFirst || p[0].Length != 2*mtu+1 || p[1].Opcode != wire.WriteMiddle ||
			p[2].Opcode != wire.WriteLast || len(p[2].Payload) != 1 || p[1].AckRequest || !p[2].AckRequest {
			t.Errorf("sent %+v", p)
		}
		s.hear(ack(wire.Mask24, wire.SyndromeAck), ack(1, wire.SyndromeAck)) // too little, and more than was sent
		s.wantStatuses()
		s.hear(ack(0, 0)) // a credit count is an ACK too
		s.wantStatuses(verbs.Success)
	})
}

func TestRetryCountIsExact(t *testing.T) {
	for _, count := range []uint8{0, 1, 7} {
		attr := terms(mtu)
		attr.RetryCount = count
		scripted(t, simnet.Profile{}, attr, func(t *testing.T, s *script) {
			start := time.Now()
			s.post(verbs.Send, 1)
			s.post(verbs.Send, 1)
			s.expect(verbs.RetryExceeded, verbs.Flushed)
			tries := int(count) + 1
			if took, sent := time.Since(start), len(s.sent()); took != time.Duration(tries)*536870912 || sent != 2*tries {
				t.Errorf("retry count %d: %d packets in %v", count, sent, took)
			}
		})
	}
}

func TestProgressRestoresRetries(t *testing.T) {
	attr := terms(mtu)
	attr.RetryCount = 1
	scripted(t, simnet.Profile{}, attr, func(_ *testing.T, s *script) {
		s.post(verbs.Send, 5*mtu)
		for psn := range uint32(5) {
			time.Sleep(softroce.Timeout(17) + time.Millisecond)
			s.hear(ack(100+psn, wire.SyndromeAck))
		}
		s.wantStatuses(verbs.Success)
		time.Sleep(time.Minute)
		s.wantCount("local_ack_timeout_err", 5)
	})
}

func TestAckTimeoutZeroIsNoTimer(t *testing.T) {
	attr := terms(mtu)
	attr.AckTimeout = 0
	scripted(t, simnet.Profile{}, attr, func(_ *testing.T, s *script) {
		s.post(verbs.Send, 1)
		time.Sleep(24 * time.Hour)
		s.wantPSNs(100)
		s.wantStatuses()
	})
}

func TestSequenceNakGoesBackOnce(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(_ *testing.T, s *script) {
		s.post(verbs.Send, mtu)
		s.post(verbs.Send, 3*mtu)
		s.wantPSNs(100, 101, 102, 103)
		s.hear(ack(102, wire.NakSequence))
		s.wantPSNs(102, 103)
		s.wantStatuses(verbs.Success)
		s.hear(ack(102, wire.NakSequence), ack(101, wire.NakSequence))
		s.wantPSNs()
	})
	attr := terms(mtu)
	attr.RetryCount = 0
	scripted(t, simnet.Profile{}, attr, func(_ *testing.T, s *script) {
		s.post(verbs.Send, 2*mtu)
		s.hear(ack(100, wire.NakSequence))
		s.wantStatuses(verbs.RetryExceeded)
	})
}

func TestRNRRetriesAndTimer(t *testing.T) {
	for count, want := range map[uint8]int{0: 0, 3: 3, 6: 6, softroce.UnlimitedRNR: 50} {
		attr := terms(mtu)
		attr.RNRRetryCount = count
		scripted(t, simnet.Profile{}, attr, func(_ *testing.T, s *script) {
			s.post(verbs.Send, 2*mtu)
			s.wantPSNs(100, 101)
			for range want {
				s.hear(ack(100, wire.SyndromeRNR|20), ack(100, wire.SyndromeRNR|20))
				time.Sleep(10240*time.Microsecond - 1)
				s.wantPSNs()
				time.Sleep(time.Nanosecond)
				s.wantPSNs(100)
			}
			s.wantStatuses()
			if s.hear(ack(100, wire.SyndromeRNR)); count != softroce.UnlimitedRNR {
				s.wantStatuses(verbs.RNRRetryExceeded)
			}
		})
	}
}

func TestRNRDelays(t *testing.T) {
	for code, µs := range []time.Duration{
		655360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920,
		2560, 3840, 5120, 7680, 10240, 15360, 20480, 30720, 40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520,
	} {
		if got := softroce.RNRDelay(uint8(code)); got != µs*time.Microsecond {
			t.Errorf("code %d is %v, want %d µs", code, got, µs)
		}
	}
}

func TestLostReadResponseIsAskedForAgain(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
		s.post(verbs.Read, 2*mtu+5)
		s.post(verbs.Send, 1)
		s.wantPSNs(100, 103)
		s.hear(data(wire.ReadFirst, 100, mtu), data(wire.ReadLast, 102, 5), ack(103, wire.SyndromeAck))
		if tail := s.wantPSNs(101, 103)[0]; tail.Addr != s.mr.Addr()+mtu || tail.Length != mtu+5 {
			t.Errorf("asked again for %+v", tail)
		}
		s.wantStatuses()
		s.hear(data(wire.ReadFirst, 101, mtu), data(wire.ReadLast, 102, 5), ack(103, wire.SyndromeAck))
		s.wantStatuses(verbs.Success, verbs.Success)
		if got := []byte{s.mem[0], s.mem[mtu], s.mem[2*mtu+4], s.mem[2*mtu+5]}; !bytes.Equal(got, []byte{100, 101, 102, 0}) {
			t.Errorf("read %v", got)
		}
	})
}

func TestLongReadGoesInFixedPieces(t *testing.T) {
	const piece = softroce.MaxWindow / 2
	scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
		s.post(verbs.Read, 1<<20)
		s.wantPSNs(100, 100+piece)
		s.hear(data(wire.ReadFirst, 100, mtu))
		s.wantPSNs(100 + 2*piece)
		time.Sleep(softroce.Timeout(17))
		if tail := s.sent()[0]; tail.PSN != 101 || tail.Length != (piece-1)*mtu {
			t.Errorf("asked again for %+v", tail)
		}
	})
}

func TestDepthAndFence(t *testing.T) {
	attr := terms(mtu)
	attr.InitiatorDepth = 2
	scripted(t, simnet.Profile{}, attr, func(_ *testing.T, s *script) {
		for range 3 {
			s.post(verbs.Read, 1)
		}
		fenced := s.request(verbs.Send, s.host, 0, 1)
		fenced.Flags |= verbs.Fence
		post(s.qp, fenced)
		s.wantPSNs(100, 101)
		s.hear(data(wire.ReadOnly, 100, 1), data(wire.ReadOnly, 101, 1))
		s.wantPSNs(102)
		s.hear(data(wire.ReadOnly, 102, 1))
		s.wantPSNs(103)
	})
	attr.InitiatorDepth = 0
	scripted(t, simnet.Profile{}, attr, func(_ *testing.T, s *script) {
		s.post(verbs.Read, 1)
		s.wantStatuses(verbs.LocalQPError)
	})
}

func TestBadResponses(t *testing.T) {
	for name, c := range map[string]struct {
		op       verbs.Opcode
		response wire.Packet
		want     verbs.Status
	}{
		"too long":         {verbs.Read, data(wire.ReadOnly, 100, 9), verbs.BadResponse},
		"too short":        {verbs.Read, data(wire.ReadOnly, 100, 7), verbs.BadResponse},
		"data for a SEND":  {verbs.Send, data(wire.ReadOnly, 100, 8), verbs.BadResponse},
		"data for atomic":  {verbs.FetchAdd, data(wire.ReadOnly, 100, 8), verbs.BadResponse},
		"value for a READ": {verbs.Read, data(wire.AtomicAck, 100, 0), verbs.BadResponse},
		"invalid":          {verbs.Send, ack(100, wire.NakInvalidRequest), verbs.RemoteInvalidRequest},
		"access":           {verbs.Read, ack(100, wire.NakAccess), verbs.RemoteAccessError},
		"operation":        {verbs.Write, ack(100, wire.NakOperation), verbs.RemoteOperationError},
	} {
		t.Run(name, func(t *testing.T) {
			scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
				s.post(c.op, 8)
				s.post(verbs.Send, 1)
				s.hear(c.response)
				s.wantStatuses(c.want, verbs.Flushed)
				if !bytes.Equal(s.mem[:16], make([]byte, 16)) {
					t.Errorf("memory holds %x", s.mem[:16])
				}
			})
		})
	}
}

func TestLocalErrorWaitsItsTurn(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(_ *testing.T, s *script) {
		bad := s.request(verbs.Send, s.host, 0, 1)
		bad.Local.LKey = s.mr.RKey()
		s.post(verbs.Send, 1)
		post(s.qp, bad)
		s.post(verbs.Send, 1)
		s.wantPSNs(100)
		s.wantStatuses()
		s.hear(ack(100, wire.SyndromeAck))
		s.wantStatuses(verbs.Success, verbs.LocalProtectionError, verbs.Flushed)
	})
}

func TestRevokedSinkIsNotWritten(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
		s.post(verbs.Read, 8)
		check(s.mr.Close())
		s.hear(data(wire.ReadOnly, 100, 8))
		if s.wantStatuses(verbs.LocalProtectionError); s.mem[0] != 0 {
			t.Error("the response reached memory")
		}
	})
}

func TestWindowsAreSharedByPeer(t *testing.T) {
	inLab(t, 1, simnet.Profile{}, func(t *testing.T, l *lab) {
		c := newHost(t, must(l.Attach(addrC, simnet.Profile{})))
		healthy, _ := join(l.a, l.b, terms(mtu))
		elsewhere, _ := join(l.a, c, terms(mtu))
		for range 8 {
			orphan, gone := join(l.a, l.b, terms(mtu))
			check(gone.Close())
			post(orphan, l.a.request(verbs.Write, l.b, 0, 1<<20))
		}
		quitter, _ := join(l.a, l.b, terms(mtu))
		post(quitter, l.a.request(verbs.Write, l.b, 0, 1))
		check(quitter.Close()) // while it waits for its turn
		l.a.wantCount("sent_pkts", softroce.MaxPeerWindow)

		start := time.Now()
		post(elsewhere, l.a.request(verbs.Write, c, 0, 1<<20))
		if l.a.expect(verbs.Success); time.Since(start) != 0 {
			t.Errorf("another peer waited %v", time.Since(start))
		}
		post(healthy, l.a.request(verbs.Write, l.b, 0, 1<<20))
		if l.a.expect(verbs.Success); time.Since(start) > 2*softroce.StallLimit {
			t.Errorf("a healthy QP waited %v for dead ones", time.Since(start))
		}
	})
}

// measured gives the QP one round trip of 1 ms, so that it resends after 4 ms.
func (s *script) measured() {
	s.post(verbs.Send, 1)
	time.Sleep(time.Millisecond)
	s.hear(ack(100, wire.SyndromeAck))
	s.wantPSNs(100)
	s.wantStatuses(verbs.Success)
}

func TestLateAcknowledgementDrawsOnePacket(t *testing.T) {
	scripted(t, simnet.Profile{}, terms(mtu), func(t *testing.T, s *script) {
		s.measured()
		s.post(verbs.Send, 3*mtu)
		s.wantPSNs(101, 102, 103)
		for _, wait := range []time.Duration{4, 8, 16} {
			time.Sleep(wait*time.Millisecond - 1)
			s.wantPSNs()
			time.Sleep(time.Nanosecond)
			if p := s.wantPSNs(101)[0]; !p.AckRequest {
				t.Error("the packet asks for no acknowledgement")
			}
		}
		s.hear(ack(101, wire.SyndromeAck))
		s.wantPSNs(102, 103)
		s.hear(ack(103, wire.SyndromeAck))
		s.wantStatuses(verbs.Success)

		// Those packets were repeated, so they gave no sample, and the wait stays long.
		s.post(verbs.Send, 1)
		time.Sleep(31 * time.Millisecond)
		s.wantPSNs(104)
	})
}

func TestEarlyResendsSpendNoRetry(t *testing.T) {
	for _, c := range []struct {
		profile simnet.Profile
		retries uint8
		early   uint64
	}{{simnet.Profile{}, 7, 8}, {simnet.Profile{}, 0, 0}, {simnet.Profile{FixedTimer: true}, 7, 0}} {
		attr := terms(mtu)
		attr.RetryCount = c.retries
		scripted(t, c.profile, attr, func(t *testing.T, s *script) {
			s.measured()
			start := time.Now()
			s.post(verbs.Send, 1)
			if s.expect(verbs.RetryExceeded); time.Since(start) != time.Duration(c.retries+1)*softroce.Timeout(17) {
				t.Errorf("%+v: failed after %v", c, time.Since(start))
			}
			s.wantCount("early_resends", c.early)
		})
	}
}
