package native

import (
	"bytes"
	"encoding/hex"
	"math/rand/v2"
	"strings"
	"testing"

	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/verbs"
)

func unhex(text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

// These bytes are wire version 1. They never change.
var (
	goldenGreeting = unhex("56424c52 01 20 10 0a 00000000 44332211 0807060504030201 1817161514131211")
	goldenRefusal  = unhex("56424c52 01 07 02")
	goldenFrames   = []struct {
		header
		bytes string
	}{
		{header{kind: frameAck, credits: 8, taken: 4, consumed: 0x0102030405}, "01 00 08 04 00000000 0504030201000000"},
		{header{kind: frameData, partial: true, length: 2}, "02 01 00 00 02000000 0000000000000000 6869"},
		{header{kind: frameWritten, length: 65536}, "03 00 00 00 00000100 0000000000000000"},
		{header{kind: frameControl, length: 1}, "04 00 00 00 01000000 0000000000000000 21"},
		{header{kind: frameAsk, length: 256 << 10}, "05 00 00 00 00000400 0000000000000000"},
		{header{kind: frameOffer, length: 256 << 10}, "06 00 00 00 00000400 0000000000000000 0807060504030201 44332211"},
		{header{kind: frameSwitch}, "07 00 00 00 00000000 0000000000000000"},
		{header{kind: frameEnd}, "08 00 00 00 00000000 0000000000000000"},
		{header{kind: frameClose}, "09 00 00 00 00000000 0000000000000000"},
	}
)

func TestGoldenBytes(t *testing.T) {
	want := greeting{version: 1, receives: 16, mtu: 1024, beaconKey: 0x11223344, beacon: 0x0102030405060708, identity: 0x1112131415161718}
	padded := append(bytes.Clone(goldenGreeting), make([]byte, verbs.MaxConnectData-len(goldenGreeting))...)
	if got, err := parseGreeting(padded); got != want || err != nil || !bytes.Equal(want.encode(), goldenGreeting) {
		t.Errorf("the greeting reads as %+v, %v, and is written as %x", got, err, want.encode())
	}
	if got, err := parseRefusal(goldenRefusal); got != refusedBacklog || err != nil || !bytes.Equal(got.encode(), goldenRefusal) {
		t.Errorf("the refusal reads as %d, %v", got, err)
	}
	for _, golden := range goldenFrames {
		b := unhex(golden.bytes)
		if got, payload, err := parseFrame(b); got != golden.header || err != nil || !bytes.Equal(frame(got, payload...), b) {
			t.Errorf("%s reads as %+v, %v", golden.bytes, got, err)
		}
	}
	if frameSize != 1024 || baseWindow != 32768 || controlDepth != 8 || minDepth != 4 {
		t.Error("a size that both ends assume has changed")
	}
}

func TestBadGreetings(t *testing.T) {
	for n := range greetingSize {
		if _, err := parseGreeting(goldenGreeting[:n]); err == nil {
			t.Errorf("%d bytes pass for a greeting", n)
		}
	}
	for _, change := range [][2]byte{{0, 'X'}, {4, 0}, {5, 31}, {5, 33}, {6, 3}, {7, 7}, {7, 13}, {7, 63}, {7, 255}} {
		b := bytes.Clone(goldenGreeting)
		b[change[0]] = change[1]
		if _, err := parseGreeting(b); err == nil {
			t.Errorf("%x passes for a greeting", b)
		}
	}
}

func FuzzGreeting(f *testing.F) {
	f.Add(goldenGreeting)
	f.Add(goldenRefusal)
	f.Add(greeting{version: 1, receives: 16, mtu: 1024, features: featureSocket, port: 80, ticket: "ticket"}.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		if g, err := parseGreeting(b); err == nil {
			// The parser ignores padding and fields that it does not know, so b may be longer.
			encoded := g.encode()
			again, err := parseGreeting(encoded)
			if again != g || err != nil || !bytes.HasPrefix(b[preambleSize:], encoded[preambleSize:]) {
				t.Errorf("%x reads as %+v, which is written as %x", b, g, encoded)
			}
		}
		if r, err := parseRefusal(b); err == nil && r.String() == "" {
			t.Errorf("refusal %d has no words", r)
		}
	})
}

func FuzzFrame(f *testing.F) {
	for _, golden := range goldenFrames {
		f.Add(unhex(golden.bytes))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if h, payload, err := parseFrame(b); err == nil && !bytes.Equal(frame(h, payload...), b) {
			t.Errorf("%x reads as %+v", b, h)
		}
	})
}

// Two ends with any depths send and receive in random order. No frame may lack a
// buffer, all must get through, and the exchange of credits must die down.
func TestCreditsNeitherDeadlockNorChatter(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		var ends [2]struct {
			credits
			data, control int
			arriving      []uint8
		}
		for i := range ends {
			ends[i].depth = minDepth + random.IntN(receiveDepth)
			ends[1-i].have, ends[1-i].most = ends[i].depth, ends[i].depth
			ends[i].data, ends[i].control = random.IntN(60), random.IntN(60)
		}
		for idle, steps := 0, 0; idle < 100; steps++ {
			i := random.IntN(2)
			e, peer := &ends[i], &ends[1-i]
			idle++
			switch {
			case steps > 100000:
				t.Fatalf("seed %d: the frames never end", seed)
			case random.IntN(2) == 0:
				if len(e.arriving) > 0 {
					Check(t, e.receive(e.arriving[0]))
					e.repost()
					e.arriving, idle = e.arriving[1:], 0
				}
				continue
			case e.control > 0 && e.allowOther():
				e.control--
			case e.data > 0 && e.allowData():
				e.data--
			case !e.due() || !e.allowOther():
				continue
			}
			peer.arriving, idle = append(peer.arriving, e.spend()), 0
		}
		if ends[0].data+ends[0].control+ends[1].data+ends[1].control > 0 {
			t.Fatalf("seed %d: stuck at %+v", seed, ends)
		}
	}
}

func TestFrameWithoutCredit(t *testing.T) {
	c := credits{depth: minDepth}
	for range minDepth {
		Check(t, c.receive(0))
		c.repost()
	}
	WantError(t, c.receive(0), nil, "none of its 4 credits")
}

func TestStagingWaitsForItsCompletion(t *testing.T) {
	o := outflow{window: window{size: firstWindow}}
	for range firstWindow / o.piece() {
		o.commit(o.piece(), false)
		_, n := o.next(o.window, o.piece())
		o.post(n, true)
	}
	Check(t, o.acknowledge(firstWindow))
	if _, n := o.room(); n != 0 {
		t.Errorf("%d bytes are lent that the device may still read", n)
	}
	o.wrote(uint64(o.piece()))
	if offset, n := o.room(); offset != 0 || n != o.piece() {
		t.Errorf("room for %d bytes at %d", n, offset)
	}
	WantError(t, o.acknowledge(firstWindow-1), nil, "claims")
}
