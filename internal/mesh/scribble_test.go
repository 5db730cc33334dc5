//go:build linux

package mesh

import (
	"context"
	"encoding/hex"
	"errors"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/verbline/verbline/internal/pool"
)

func TestGoldenSegment(t *testing.T) {
	m := usual(t, 2)
	must(t, m[1].Send(t.Context(), 0, []byte("hi")))
	must(t, m[1].Send(t.Context(), 0, []byte(strings.Repeat("x", 80<<10))))
	expect(t, m[0], nil, 1, []byte("hi"))
	each(t, 2, func(i int) error { return m[i].Barrier(t.Context()) })
	m[1].Close()
	const second = 128 + 2*(128+32768) + 6*65536
	for offset, want := range map[int]string{
		second + 8:       "0100000000000000", // left
		second + 64:      "0100000000000000", // barriers
		second + 128:     "4000000000000000", // tail
		second + 192:     "2000000000000000", // head
		second + 256:     "02000000" + "00000000" + "02000000" + "00000000" + "6869",
		second + 288:     "00400100" + "00000000" + "00000100" + "01000000",
		second + 304:     "00400100" + "00000100" + "00400000" + "02000000",
		2*second - 5<<16: "7878",
	} {
		if got := hex.EncodeToString(m[0].segment.Bytes()[offset:][:len(want)/2]); got != want {
			t.Errorf("at %d: %s, want %s", offset, got, want)
		}
	}
}

func TestEachCheckOnARecord(t *testing.T) {
	for _, c := range []struct {
		flaw    string
		tail    uint64
		headers []header
	}{
		{"tail is out of range", maxRing + 16, nil},
		{"tail is out of range", 8, nil},
		{"outside its message", 16, []header{{total: MaxMessage + 1, length: 1, buffer: 1}}},
		{"outside its message", 16, []header{{total: 1, length: 2, buffer: 1}}},
		{"outside its message", 16, []header{{total: 1, offset: 2, length: 1, buffer: 1}}},
		{"outside its message", 16, []header{{total: 1}}},
		{"out of order", 16, []header{{total: 2, offset: 1, length: 1, buffer: 1}}},
		{"out of order", 32, []header{{9, 0, 1, 1}, {9, 2, 1, 1}}},
		{"out of order", 32, []header{{9, 0, 1, 1}, {8, 1, 1, 1}}},
		{"outside its buffer", 16, []header{{total: 1, length: 1, buffer: fragmentBuffers + 1}}},
		{"outside its buffer", 16, []header{{total: 1 << 20, length: 64<<10 + 1, buffer: 1}}},
		{"past the tail", 32, []header{{total: 17, length: 17}}},
	} {
		m := usual(t, 3)
		out := &m[1].peers[0].out
		for i, h := range c.headers {
			h.put(out.ring[i*headerBytes:])
		}
		out.tail.Store(c.tail)
		_, _, err := m[0].Recv(t.Context(), nil)
		if expectEnd(t, err, 1, syscall.EPROTO); !strings.Contains(err.Error(), c.flaw) {
			t.Errorf("%+v: %v", c, err)
		}
		// The sender is not left waiting, and other queues go on.
		expectEnd(t, m[1].Send(t.Context(), 0, message(0, 1<<20)), 0, syscall.EPROTO)
		must(t, m[2].Send(t.Context(), 0, nil))
		expect(t, m[0], nil, 2, nil)
	}
}

func TestBadHeadAndBarrierCount(t *testing.T) {
	m := usual(t, 2)
	m[1].peers[0].in.head.Store(1 << 40)
	var err error
	for i := 0; err == nil && i < 100; i++ {
		err = m[0].Send(t.Context(), 1, message(0, 1<<10))
	}
	expectEnd(t, err, 1, syscall.EPROTO)
	_, _, err = m[1].Recv(t.Context(), nil)
	expectEnd(t, err, 0, syscall.EPROTO)

	m[1].self.barriers.Store(7)
	expectEnd(t, m[0].Barrier(t.Context()), 1, syscall.EPROTO)
}

// A peer writes at random all over what it may write, while it is being read.
// Two other peers' messages must stay intact.
func TestScribblingPeer(t *testing.T) {
	for range 20 {
		m := usual(t, 3)
		ctx, cancel := context.WithCancel(t.Context())
		bad := m[2]
		words := []*atomic.Uint64{bad.self.recvArm, bad.self.barriers, bad.self.barrierArm}
		for i := range 2 {
			p := &bad.peers[i]
			words = append(words, p.out.sendArm, p.in.head)
			for at := 0; at < 256; at += 8 {
				words = append(words, pool.Word64(p.out.ring, at))
			}
		}
		const count = 20
		each(t, 4, func(job int) (err error) {
			switch job {
			case 0:
				for i := uint64(0); ctx.Err() == nil; i++ {
					words[rand.N(len(words))].Store(rand.Uint64() >> rand.N(65))
					bad.peers[0].out.tail.Store(i / 8 * headerBytes)
					bad.doorbells.notify(int(i % 2))
				}
			case 1:
				for err == nil {
					err = m[1].Send(ctx, 2, message(0, 100<<10))
				}
				return nil
			case 2:
				for i := 0; i < count && err == nil; i++ {
					err = m[1].Send(t.Context(), 0, message(i, 100<<10))
				}
			case 3:
				defer cancel()
				for i := 0; i < count; {
					switch msg, from, err := m[0].Recv(ctx, nil); {
					case from == 2:
					case err != nil || string(msg) != string(message(i, 100<<10)):
						return errors.Join(errors.New("an honest message is damaged"), err)
					default:
						i++
					}
				}
			}
			return err
		})
	}
}

// FuzzQueue reads arbitrary records.
func FuzzQueue(f *testing.F) {
	seed := make([]byte, 64)
	header{20, 0, 4, 0}.put(seed)
	header{20, 4, 16, 2}.put(seed[32:])
	f.Add(seed, uint64(48), uint16(0))
	f.Add(seed, uint64(48), uint16(2047))
	m := usual(f, 1)[0]
	f.Fuzz(func(t *testing.T, records []byte, tail uint64, start uint16) {
		in := &m.self.in
		offset := int(start) * headerBytes % len(in.ring)
		*in = inbound{queue: in.queue, offset: offset}
		clear(in.ring)
		copy(in.ring, records[copy(in.ring[offset:], records):])
		in.tail.Store(tail)
		for calls := 0; ; calls++ {
			m.Interrupt()
			msg, _, err := m.Recv(t.Context(), nil)
			if errors.Is(err, ErrInterrupted) {
				return
			}
			if (err != nil && !errors.Is(err, syscall.EPROTO)) || in.taken > tail || calls > len(in.ring)/headerBytes {
				t.Fatalf("call %d took %d of %d bytes, and gave %d: %v", calls, in.taken, tail, len(msg), err)
			}
		}
	})
}
