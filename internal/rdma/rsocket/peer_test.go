package rsocket

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"io"
	"math"
	"os"
	"slices"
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

// The scripted peer's memory has its table, and then its buffers.
const (
	peerCredits = 384
	firstBuffer = 4096
	bufferSize  = 1000
)

// A peer is a scripted rsocket listener, whose other end is ours.
type peer struct {
	*Scripted
	ours   End
	theirs greeting // as the peer received it
}

// newPeer gives a credit for every receive, as rdma-core does.
func newPeer(change func(*greeting)) *peer {
	return &peer{Scripted: &Scripted{Receives: peerCredits, Private: func(key link.Key) []byte {
		g := greeting{credits: peerCredits, table: key, entries: tableEntries}
		g.buffer = immediate.Buffer{Addr: key.Addr + firstBuffer, Key: key.RKey, Length: bufferSize}
		change(&g)
		return g.encode()
	}}}
}

func connect(t *testing.T, w *World, change func(*greeting)) (p *peer) {
	p = newPeer(change)
	p.ours = w.Client.MustDial(t, p.ListenOn(t, w.AddHost(simnet.Profile{}).Node))
	Pass(0)
	var err error
	p.theirs, err = parseGreeting(p.Greeted)
	Check(t, err)
	return p
}

func usual(*greeting) {}

// send writes any payload to the start of our first buffer.
func (p *peer) send(value uint32, payload string) {
	p.Post(verbs.SendRequest{Opcode: verbs.WriteImmediate, RemoteAddr: p.theirs.buffer.Addr, RKey: p.theirs.buffer.Key, Immediate: value}, []byte(payload))
}

func (p *peer) publish(entry uint64, limit uint16, offset uint64, length uint32) {
	key, table := p.Memory.Key(), p.theirs.table
	descriptor := encodeDescriptor(immediate.Buffer{Addr: key.Addr + offset, Key: key.RKey, Length: length}, p.theirs.bigEndian)
	p.Post(verbs.SendRequest{
		Opcode: verbs.WriteImmediate, RemoteAddr: table.Addr + entry*descriptorSize, RKey: table.RKey, Immediate: typeCredit | uint32(limit),
	}, descriptor[:])
}

// values returns the immediate values that have arrived.
func (p *peer) values() (values []uint32) {
	Pass(0)
	for _, m := range p.Take() {
		values = append(values, m.Immediate)
	}
	return values
}

func TestGreetingOfARealProgram(t *testing.T) {
	seen, _ := hex.DecodeString("0102018000000000" + "000055ae34ff8000" + "000003e200000002" + "000055ae34ffa000" + "000004f700010000")
	want := greeting{
		credits: 384, table: link.Key{Addr: 0x55ae34ff8000, RKey: 0x3e2}, entries: 2,
		buffer: immediate.Buffer{Addr: 0x55ae34ffa000, Key: 0x4f7, Length: 64 << 10},
	}
	if got, err := parseGreeting(seen); got != want || err != nil || !bytes.Equal(want.encode()[2:], seen[2:]) {
		t.Errorf("parsed %+v, %v; encoded %x", got, err, want.encode())
	}
}

func TestDescriptorsFollowThePeersByteOrder(t *testing.T) {
	for _, order := range []binary.ByteOrder{binary.LittleEndian, binary.BigEndian} {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			p := connect(t, w, func(g *greeting) { g.bigEndian = order == binary.BigEndian })
			want := p.theirs.buffer
			want.Addr += uint64(want.Length)
			if values, got := p.values(), parseDescriptor(p.Memory.Bytes[descriptorSize:], order); len(values) != 1 || got != want {
				t.Errorf("%v: entry 1 is %+v after the messages %x, want %+v", order, got, values, want)
			}
		})
	}
}

func TestNoMessageSpansTwoBuffers(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		p := connect(t, w, usual)
		p.values()
		written := StartWrite(p.ours, Pattern()[:bufferSize+20])
		p.publish(1, peerCredits, 20_000, 7)
		Pass(0)
		p.publish(0, peerCredits, 10_000, 100)
		Check(t, written())
		values, memory := p.values(), p.Memory.Bytes
		got := slices.Concat(memory[firstBuffer:][:bufferSize], memory[20_000:][:7], memory[10_000:][:13])
		if !slices.Equal(values, []uint32{bufferSize, 7, 13}) || !bytes.Equal(got, Pattern()[:len(got)]) {
			t.Errorf("the messages are %v, or their bytes are wrong", values)
		}
	})
}

// A program posts receives only inside its socket calls.
func TestBusyProgramNeverRunsOutOfReceives(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		p := connect(t, w, usual)
		Check(t, p.ours.SetWriteDeadline(time.Now().Add(3*PeerTimeout)))
		var err error
		for i := 0; i < bufferSize && err == nil; i++ {
			_, err = p.ours.Write([]byte{1})
			Pass(0)
		}
		WantError(t, err, os.ErrDeadlineExceeded)
		Check(t, p.ours.CloseWrite())
		Check(t, p.ours.Close())
		values := p.values()
		if n := w.Client.DeviceStats().Counters["rcvd_rnr_err"]; n > 0 || !slices.Equal(values[len(values)-2:], []uint32{controlShutdown, controlDisconnect}) {
			t.Errorf("the program ran out of receives %d times, and the last messages are %x", n, values[len(values)-2:])
		}
	})
}

func TestNothingFollowsTheEndOfBothStreams(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		p := connect(t, w, usual)
		p.values()
		p.send(controlKeepalive, "")
		p.send(controlShutdown, "")
		WantError(t, ReadError(p.ours), io.EOF)
		Write(t, p.ours, []byte("reply"))
		Check(t, p.ours.CloseWrite())
		Check(t, p.ours.Close())
		if values := p.values(); !slices.Equal(values, []uint32{5, controlShutdown}) {
			t.Errorf("the messages are %x", values)
		}
	})
}

func TestBrokenPeerGetsEPROTO(t *testing.T) {
	for words, breach := range map[string]func(*peer){
		"1 bytes and counted 200000": func(p *peer) { p.send(200_000, "x") },
		"0 bytes and counted 0":      func(p *peer) { p.send(0, "") },
		"made a SEND":                func(p *peer) { p.Post(verbs.SendRequest{Opcode: verbs.Send}, nil) },
		"sent more than":             func(p *peer) { p.Post(verbs.SendRequest{Opcode: verbs.Send}, []byte("x")) },
		"unknown message 0x20000001": func(p *peer) { p.send(1<<29|1, "x") },
		"unknown message 0xe0000003": func(p *peer) { p.send(typeControl|3, "") },
		"from 384 to 383":            func(p *peer) { p.send(typeCredit|383, "") },
		"from 384 to 385":            func(p *peer) { p.send(typeCredit|385, "") },
		"3 bytes with a credit":      func(p *peer) { p.send(typeCredit|384, "abc") },
		"buffer of 0 bytes":          func(p *peer) { p.publish(1, peerCredits, 0, 0) },
		"still had room":             func(p *peer) { p.publish(1, peerCredits, 0, 1); p.publish(0, peerCredits, 0, 1) },
		"key, range or rights": func(p *peer) {
			p.publish(1, peerCredits, ScriptedSize, 1)
			_, _ = p.ours.Write(make([]byte, bufferSize+1))
		},
	} {
		t.Run(words, func(t *testing.T) {
			Simulate(t, Options{}, func(t *testing.T, w *World) {
				a, b := w.Pair()
				p := connect(t, w, usual)
				breach(p)
				WantError(t, ReadError(p.ours), syscall.EPROTO, words)
				Exchange(t, a, b)
			})
		})
	}
}

func TestDataAfterTheEndIsRefused(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		p := connect(t, w, usual)
		p.send(controlShutdown, "")
		p.send(1, "x")
		Pass(0)
		WantError(t, ReadError(p.ours), io.EOF)
		_, err := p.ours.Write([]byte("x"))
		WantError(t, err, syscall.EPROTO, "after the end of its stream")
	})
}

// The peer takes no messages, so our send queue fills up, and no more credit is given.
func TestDataWithoutCreditIsRefused(t *testing.T) {
	Simulate(t, Options{Client: simnet.Profile{MaxQPRequests: 16}}, func(t *testing.T, w *World) {
		p := connect(t, w, usual)
		for range 2 * peerCredits * int(p.theirs.credits) {
			p.send(1, "x")
			Pass(time.Microsecond)
		}
		_, err := io.Copy(io.Discard, p.ours)
		WantError(t, err, syscall.EPROTO, "beyond its credit limit")
	})
}

func TestWrongGreetingIsRefusedByBothSides(t *testing.T) {
	for words, change := range map[string]func(*greeting){
		"no credits":         func(g *greeting) { g.credits = 0 },
		"table of 1 entries": func(g *greeting) { g.entries = 1 },
		"0xffffffffffffffff": func(g *greeting) { g.table.Addr = math.MaxUint64 },
		"buffer of 0 bytes":  func(g *greeting) { g.buffer.Length = 0 },
	} {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			_, err := w.Client.TryDial(t, newPeer(change).ListenOn(t, w.AddHost(simnet.Profile{}).Node), nil, 0)
			WantReason(t, err, report.Incompatible, words)
			WantError(t, newPeer(change).DialFrom(t, w.Client.Node, w.Listener.Addr()), syscall.ECONNREFUSED)
			WantError(t, w.Server.Events(report.EventRefused)[0].Err, nil, words)
		})
	}
}

func FuzzParseGreeting(f *testing.F) {
	f.Add(greeting{credits: 1, entries: 2, bigEndian: true, buffer: immediate.Buffer{Length: 1}}.encode())
	f.Add(make([]byte, 56))
	f.Fuzz(func(t *testing.T, b []byte) {
		if g, err := parseGreeting(b); err == nil {
			if again, err := parseGreeting(g.encode()); again != g || err != nil || g.credits == 0 || g.entries < 2 || g.buffer.Length == 0 {
				t.Errorf("%+v was accepted, and became %+v, %v", g, again, err)
			}
		}
	})
}

// FuzzPeer reads its input as steps of five bytes: what to do, and a number.
func FuzzPeer(f *testing.F) {
	f.Add([]byte("\x01\x00\x00\x00\x05" + "\x04\x00\x00\x01\x00" + "\x03\x00\x00\x10\x00" + "\x02\x01\x81\x10\x00" + "\x03\x00\x00\x10\x00"))
	f.Add([]byte("\x00\x80\x00\x01\x80" + "\x00\xe0\x00\x00\x02" + "\x04\x00\x00\x00\x01" + "\x00\xe0\x00\x00\x00" + "\x03\x00\x00\x00\x01"))
	f.Fuzz(func(t *testing.T, steps []byte) {
		Simulate(t, Options{}, func(t *testing.T, w *World) {
			p := connect(t, w, usual)
			sent, read, published, written, entry := 0, 0, bufferSize, 0, uint64(0)
			for steps = steps[:min(len(steps), 200)]; len(steps) >= 5; steps = steps[5:] {
				_ = p.ours.SetDeadline(time.Now().Add(time.Millisecond))
				switch n := binary.BigEndian.Uint32(steps[1:]); steps[0] % 5 {
				case 0:
					p.send(n, "")
				case 1:
					p.send(n, string(Pattern()[:n%64]))
					sent += int(n % 64)
				case 2:
					entry ^= 1
					p.publish(entry, uint16(n>>16), firstBuffer, n&0xffff)
					published += int(n & 0xffff)
				case 3:
					_, _ = p.ours.Write(Pattern()[:n%(1<<18)])
				case 4:
					got, err := p.ours.Read(make([]byte, n%(1<<18)))
					if read += got; err != nil && err != io.EOF && !os.IsTimeout(err) { //nolint:errorlint // it is bare
						WantError(t, err, syscall.EPROTO)
					}
				}
				for _, value := range p.values() {
					if value&typeMask == typeData {
						written += int(value)
					}
				}
				if read > sent || written > published {
					t.Fatalf("read %d of %d bytes, and wrote %d into room for %d", read, sent, written, published)
				}
			}
		})
	})
}
