package valkey

import (
	"bytes"
	"encoding/hex"
	"math"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/immediate"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
)

func init() { Protocols = []rdma.Protocol{Protocol{}} }

// A peer is a scripted Valkey server or client, whose other end is ours.
type peer struct {
	*Scripted
	ours   End
	target immediate.Buffer // our first announcement
}

// connect gives the peer 1,024 receives and no RNR retries to offer, as Valkey's server has.
func connect(t *testing.T, w *World, asServer bool) *peer {
	p := &peer{Scripted: &Scripted{Receives: 1024}}
	host := w.AddHost(simnet.Profile{}, func(c *rdma.Config) { c.RNRRetryCount = 0 })
	if asServer {
		p.ours = w.Client.MustDial(t, p.ListenOn(t, host.Node))
	} else {
		Check(t, p.DialFrom(t, host.Node, w.Listener.Addr()))
		p.ours = Accept(t, w.Listener)
	}
	p.target = p.takeControl(t)[0].buffer
	return p
}

// takeControl returns the control messages that have arrived, and drops the data.
func (p *peer) takeControl(t *testing.T) (control []message) {
	Pass(0)
	for _, got := range p.Take() {
		if !got.HasImmediate {
			m, err := parseMessage(got.Bytes)
			Check(t, err)
			control = append(control, m)
		}
	}
	return control
}

func (p *peer) send(m message) {
	encoded := m.encode()
	p.Post(verbs.SendRequest{Opcode: verbs.Send}, encoded[:])
}

func (p *peer) announce(length uint32) {
	key := p.Memory.Key()
	p.send(message{opcode: registerXferMemory, buffer: immediate.Buffer{Addr: key.Addr, Key: key.RKey, Length: length}})
}

func (p *peer) write(opcode verbs.Opcode, offset uint64, data string, count uint32) {
	p.Post(verbs.SendRequest{Opcode: opcode, RemoteAddr: p.target.Addr + offset, RKey: p.target.Key, Immediate: count}, []byte(data))
}

func TestAnnouncementOfARealServer(t *testing.T) {
	seen, _ := hex.DecodeString("0003000000000000" + "0000000000000000" + "00007f1e20437000" + "0010000000001ce1")
	want := message{opcode: registerXferMemory, buffer: immediate.Buffer{Addr: 0x7f1e20437000, Length: 1 << 20, Key: 0x1ce1}}
	if got, err := parseMessage(seen); got != want || err != nil || want.encode() != [messageSize]byte(seen) {
		t.Errorf("parsed %+v, %v; encoded %x", got, err, want.encode())
	}
}

// Valkey stops on an assertion if an immediate passes the end of its buffer.
func TestWritesFillEachBufferExactly(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		const length, rounds = 70_001, 5
		p := connect(t, w, true)
		written := StartWrite(p.ours, Pattern()[:rounds*length])
		for round := range rounds {
			p.announce(length)
			Pass(0)
			var counted uint32
			for _, m := range p.Take() {
				counted += m.Immediate
			}
			if counted != length || !bytes.Equal(p.Memory.Bytes[:length], Pattern()[round*length:][:length]) || p.Memory.Bytes[length] != 0 {
				t.Fatalf("round %d counted %d bytes of %d, or wrote others", round, counted, length)
			}
		}
		Check(t, written())
	})
}

// Valkey crashes if a later announcement has another length.
func TestAnnouncementsHaveOneLengthAndNeverComeEarly(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		p := connect(t, w, true)
		p.write(verbs.WriteImmediate, 0, "", p.target.Length-1)
		Check(t, Read(p.ours, make([]byte, p.target.Length-1)))
		if early := p.takeControl(t); len(early) > 0 {
			t.Fatalf("announced %+v before the buffer was full", early)
		}
		p.write(verbs.WriteImmediate, 0, "", 1)
		if next := p.takeControl(t); len(next) != 1 || next[0].buffer.Length != p.target.Length {
			t.Errorf("announced %+v after %+v", next, p.target)
		}
	})
}

func TestClientWaitsForAServerThatIsBehind(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		p := connect(t, w, true)
		p.announce(ScriptedSize)
		written := Start(func() (err error) {
			for i := 0; i < 1500 && err == nil; i++ {
				_, err = p.ours.Write(Pattern()[i:][:1])
				time.Sleep(time.Millisecond)
			}
			return err
		})
		for range 15 {
			Pass(3 * PeerTimeout) // as in a slow command
			queries := p.takeControl(t)
			p.Repost()
			for _, query := range queries {
				p.send(query)
			}
		}
		Check(t, written())
		if n := w.Client.DeviceStats().Counters["rcvd_rnr_err"]; n > 0 || !bytes.Equal(p.Memory.Bytes[:1500], Pattern()[:1500]) {
			t.Errorf("the server ran out of receives %d times, or lacks bytes", n)
		}
	})
}

func TestClientRetriesEvenIfTheServerAllowsNoRetry(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		p := &peer{Scripted: &Scripted{Receives: 1}} // which our announcement takes
		ours := w.Client.MustDial(t, p.ListenOn(t, w.AddHost(simnet.Profile{}, func(c *rdma.Config) { c.RNRRetryCount = 0 }).Node))
		Pass(0)
		p.announce(100)
		Write(t, ours, []byte("late"))
		Pass(0)
		p.Repost()
		Check(t, ours.Close())
		if got := string(p.Memory.Bytes[:4]); got != "late" || w.Client.DeviceStats().Counters["rcvd_rnr_err"] == 0 {
			t.Errorf("the server has %q, or had a receive all along", got)
		}
	})
}

func TestServerTakesWhatAClientMaySend(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		p := connect(t, w, false)
		p.send(message{opcode: getServerFeature, selector: 7})
		p.send(message{opcode: setClientFeature})
		p.send(message{opcode: keepalive})
		if got := p.takeControl(t); len(got) != 1 || got[0] != (message{opcode: getServerFeature, selector: 7}) {
			t.Errorf("the answers are %+v", got)
		}
		p.write(verbs.Write, 0, "counted ", 0)
		p.write(verbs.WriteImmediate, 8, "later", 13)
		Check(t, Read(p.ours, []byte("counted later")))

		pinned := w.Server.DeviceStats().PinnedBytes
		p.announce(math.MaxUint32)
		Write(t, p.ours, []byte("reply"))
		if Pass(0); w.Server.DeviceStats().PinnedBytes != pinned || string(p.Memory.Bytes[:5]) != "reply" {
			t.Error("a huge announcement changed what is pinned, or stopped the reply")
		}
	})
}

func TestBrokenPeerGetsEPROTO(t *testing.T) {
	for words, breach := range map[string]func(*peer){
		"room for 131072":     func(p *peer) { p.write(verbs.WriteImmediate, 0, "x", p.target.Length+1) },
		"4294967295 bytes":    func(p *peer) { p.write(verbs.WriteImmediate, 0, "x", math.MaxUint32) },
		"2 bytes and counted": func(p *peer) { p.write(verbs.WriteImmediate, 0, "xx", 1) },
		"of 31 bytes":         func(p *peer) { p.Post(verbs.SendRequest{Opcode: verbs.Send}, make([]byte, 31)) },
		"sent more than":      func(p *peer) { p.Post(verbs.SendRequest{Opcode: verbs.Send}, make([]byte, 33)) },
		"unknown opcode 4":    func(p *peer) { p.send(message{opcode: 4}) },
		"buffer of 0 bytes":   func(p *peer) { p.announce(0) },
		"still had room":      func(p *peer) { p.announce(10); p.announce(10) },
		"was not asked":       func(p *peer) { p.send(message{opcode: getServerFeature}) },
		"only a client":       func(p *peer) { p.send(message{opcode: setClientFeature}) },
		"0xffffffffffffffff": func(p *peer) {
			p.send(message{opcode: registerXferMemory, buffer: immediate.Buffer{Addr: math.MaxUint64, Length: 2}})
		},
		"key, range or rights": func(p *peer) {
			p.send(message{opcode: registerXferMemory, buffer: immediate.Buffer{Addr: 4096, Key: 1, Length: 2}})
			_, _ = p.ours.Write([]byte("x"))
		},
	} {
		t.Run(words, func(t *testing.T) {
			Simulate(t, Options{}, func(t *testing.T, w *World) {
				a, b := w.Pair()
				p := connect(t, w, true)
				breach(p)
				WantError(t, ReadError(p.ours), syscall.EPROTO, words)
				Exchange(t, a, b)
			})
		})
	}
}

func TestQueriesThatAreNeverTakenAreBounded(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		p := connect(t, w, false)
		for range 3 * maxQueries / 32 {
			for range 32 {
				p.send(message{opcode: getServerFeature})
			}
			Pass(time.Millisecond)
		}
		WantError(t, ReadError(p.ours), syscall.EPROTO, "1024 queries")
	})
}

func TestListenerOfAnotherProtocolIsRefused(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		other := &Scripted{Receives: 1, Private: func(link.Key) []byte { return []byte{0, 1} }}
		_, err := w.Client.TryDial(t, other.ListenOn(t, w.Server.Node), nil, 0)
		WantReason(t, err, report.Incompatible, "not a Valkey server")
	})
}

func FuzzParseMessage(f *testing.F) {
	for op := range registerXferMemory + 2 {
		seed := message{opcode: op, selector: 1, buffer: immediate.Buffer{Addr: 2, Key: 3, Length: 4}}.encode()
		f.Add(seed[:])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if m, err := parseMessage(b); err == nil {
			encoded := m.encode()
			if again, err := parseMessage(encoded[:]); again != m || err != nil {
				t.Errorf("%+v became %+v, %v", m, again, err)
			}
		}
	})
}

// FuzzPeer reads its input as steps of five bytes: what to do, and a number.
func FuzzPeer(f *testing.F) {
	f.Add(true, []byte("\x00\x00\x00\x10\x00"+"\x01\x00\x02\x00\x00"+"\x03\x00\x01\x00\x00"+"\x04\x00\x03\x00\x00"+"\x01\x00\x00\x00\x09"))
	f.Add(false, []byte("\x02\x00\x00\x00\x07"+"\x00\xff\xff\xff\xff"+"\x03\x00\x02\x00\x01"+"\x02\x00\x09\x00\x00"))
	f.Fuzz(func(t *testing.T, asServer bool, steps []byte) {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			p := connect(t, w, asServer)
			var claimed, read, announced, written uint64
			for steps = steps[:min(len(steps), 200)]; len(steps) >= 5; steps = steps[5:] {
				_ = p.ours.SetDeadline(time.Now().Add(time.Millisecond))
				switch n := order.Uint32(steps[1:]); steps[0] % 5 {
				case 0:
					p.announce(n)
					announced += uint64(n)
				case 1:
					p.write(verbs.WriteImmediate, 0, "", n)
					claimed += uint64(n)
				case 2:
					p.send(message{opcode: opcode(n >> 16), selector: uint16(n)})
				case 3:
					took, _ := p.ours.Write(Pattern()[:n%(1<<18)])
					written += uint64(took)
				case 4:
					got, err := p.ours.Read(make([]byte, n%(1<<18)))
					if read += uint64(got); err != nil && !os.IsTimeout(err) {
						WantError(t, err, syscall.EPROTO)
					}
				}
				if Pass(0); read > claimed || written > announced {
					t.Fatalf("read %d of %d bytes, and wrote %d into room for %d", read, claimed, written, announced)
				}
			}
		})
	})
}
