//go:build linux

package shm

import (
	"bytes"
	"runtime"
	"testing"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/litmus"
)

func TestCopyPastCacheAtEveryAlignment(t *testing.T) {
	from := conntest.Pattern(1, 5*cacheLine)
	for start := range cacheLine {
		for n := 2 * cacheLine; n <= 4*cacheLine; n++ {
			got, want := make([]byte, 6*cacheLine), make([]byte, 6*cacheLine)
			copyPastCache(got[start:], from[3:3+n])
			if copy(want[start:], from[3:3+n]); !bytes.Equal(got, want) {
				t.Fatalf("%d bytes at offset %d came out wrong", n, start)
			}
		}
	}
}

// share returns how much of 1 GiB bypasses the cache, at given costs.
func share(b *bulkCopier, plain, bypass func() float64) float64 {
	const piece, pieces = 64 << 10, 16 << 10
	bypassed := 0
	for range pieces {
		cost := plain
		if b.bypassing {
			cost = bypass
			bypassed++
		}
		if b.left > 0 {
			b.left -= piece
		} else {
			b.step(cost())
		}
	}
	return float64(bypassed) / pieces
}

func TestBulkCopierFollowsTheCosts(t *testing.T) {
	constant := func(cost float64) func() float64 { return func() float64 { return cost } }
	calls := 0
	oftenInterrupted := func() float64 {
		calls++
		return []float64{1, 50, 50}[calls%3]
	}
	var b bulkCopier
	for _, phase := range []struct {
		name        string
		plain       func() float64
		least, most float64
	}{
		{"near", constant(0.8), 0, 0.01},
		{"near, with accidents", oftenInterrupted, 0, 0.02},
		{"far", constant(3), 0.95, 0.995},
		{"near again", constant(0.8), 0, 0.13}, // bypassBytes run out
	} {
		if got := share(&b, phase.plain, constant(1)); got < phase.least || got > phase.most {
			t.Errorf("%s: %.3f of the bytes bypassed the cache", phase.name, got)
		}
	}
}

func TestBypassedBytesArrive(t *testing.T) {
	a, b := newRig(t).pair(t)
	a.inner.send.bulk = bulkCopier{left: bypassBytes, bypassing: true}
	data := conntest.Pattern(2, 16<<20)
	done := make(chan error)
	go func() {
		var err error
		for rest, n := data, bulkPiece; len(rest) > 0 && err == nil; n += 4099 {
			_, err = a.Write(rest[:min(n, len(rest))])
			rest = rest[min(n, len(rest)):]
		}
		done <- err
	}()
	mustRead(t, b, data)
	if err := <-done; err != nil || canBypassCache && a.inner.send.bulk.left == bypassBytes {
		t.Errorf("error %v, or nothing bypassed the cache", err)
	}
}

func TestWarmUpTouchesOnlyFreeRoom(t *testing.T) {
	a, b := newRig(t).pair(t)
	s := &a.inner.send
	record := bytes.Repeat([]byte{0xff}, 3000)
	// The last of these wraps, and ends less than its own size before unread bytes.
	unread := bytes.Repeat([]byte{0xff}, 14_000)
	mustWrite(t, a, unread[:5000])
	mustRead(t, b, unread[:5000])
	for _, n := range []int{5000, 5000, 4000} {
		mustWrite(t, a, unread[:n])
	}
	a.inner.warmUp()
	mustRead(t, b, unread)

	mustWrite(t, a, record)
	room, _ := a.inner.Reserve(len(record))
	copy(room, record)
	a.inner.warmUp()
	if _ = a.inner.Commit(len(room), false); s.tier != 0 {
		t.Fatal("the ring grew, so the test had room to spare")
	}
	mustRead(t, b, bytes.Repeat(record, 2))

	for range 10 {
		mustWrite(t, a, record)
		mustRead(t, b, record)
		if next := s.ring[s.offset:][:min(s.room, len(record))]; len(next) == len(record) {
			copy(next[headerSize:], record)
			if a.inner.warmUp(); bytes.Count(next[headerSize:], []byte{0}) < len(record)/cacheLine-2 {
				t.Error("the next record's lines were not claimed")
			}
			return
		}
	}
	t.Error("there never was room for a second record")
}

func TestPutIsOneRecord(t *testing.T) {
	a, b := newRig(t).pair(t)
	mustWrite(t, a, []byte("room")) // the shortcut uses only room that a Reserve has found
	mustRead(t, b, []byte("room"))
	for _, c := range []struct {
		framing    link.Framing
		text, want string
	}{{7, "", "\x07\x00\x00\x00\x00\x00\x00\x00"}, {7, "hello", "\x07\x05\x00\x00\x00\x00\x00\x00hello"}, {link.Unframed, "hello", "hello"}} {
		if !a.inner.Put(c.framing, []byte(c.text)) {
			t.Fatal("no room in an empty ring")
		}
		if got, err := b.inner.Peek(); string(got) != c.want {
			t.Errorf("got %q, %v for %q", got, err, c.want)
		}
		mustRead(t, b, []byte(c.want))
	}
	if a.inner.Put(link.Unframed, nil) {
		t.Error("an empty record was sent")
	}
}

func TestGetTakesAWholeRecordOrNothing(t *testing.T) {
	const empty, hello = "\x07\x00\x00\x00\x00\x00\x00\x00", "\x07\x05\x00\x00\x00\x00\x00\x00hello"
	a, b := newRig(t).pair(t)
	for name, c := range map[string]struct {
		record  string
		framing link.Framing
		room    int
		taken   bool
	}{
		"bytes":                       {"hello", link.Unframed, 5, true},
		"bytes, with room to spare":   {"hello", link.Unframed, 50, true},
		"bytes that do not fit":       {"hello", link.Unframed, 4, false},
		"a message":                   {hello, 7, 5, true},
		"an empty message":            {empty, 7, 0, true},
		"a message that does not fit": {hello, 7, 4, false},
		"another framing":             {hello, 6, 50, false},
		"two messages":                {hello + hello, 7, 50, false},
		"a cut message":               {hello[:12], 7, 50, false},
		"a cut prefix":                {empty[:7], 7, 50, false},
	} {
		mustWrite(t, a, []byte(c.record))
		p := make([]byte, c.room)
		n, taken := b.inner.Get(c.framing, p)
		if taken != c.taken || taken && string(p[:n]) != c.record[c.framing.Size():] {
			t.Errorf("%s: got %q, %v", name, p[:n], taken)
		}
		if !taken {
			mustRead(t, b, []byte(c.record))
		}
		if _, again := b.inner.Get(link.Unframed, make([]byte, 50)); again || b.inner.stats().RecvQueue != 0 {
			t.Fatalf("%s: bytes are left", name)
		}
	}
}

func TestReadTakesAllThatHasArrived(t *testing.T) {
	a, b := newRig(t).pair(t)
	for _, text := range []string{"one ", "two ", "three"} {
		mustWrite(t, a, []byte(text))
	}
	p := make([]byte, 10)
	if n, err := b.Read(p); string(p[:n]) != "one two th" {
		t.Errorf("got %q, %v", p[:n], err)
	}
}

func TestBypassedBytesPrecedeTheirHeader(t *testing.T) {
	a, _ := newRig(t).pair(t)
	s := &a.inner.send
	place, room, payload := s.headerWord(), s.ring[4*cacheLine:6*cacheLine], make([]byte, 2*cacheLine)
	var round uint64
	var stale bool
	write := func() {
		copyPastCache(room, payload)
		s.publish(place, round)
	}
	read := func() {
		for polls := 1; place.Load() != round; polls++ {
			if polls%4096 == 0 {
				runtime.Gosched()
			}
		}
		stale = room[len(room)-1] != byte(round)
	}
	if n := litmus.Run(write, read, func() bool {
		round++
		payload[len(payload)-1] = byte(round)
		return stale
	}); n > 0 {
		t.Errorf("%d headers arrived before their payload", n)
	}
}
