package group

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"unicode"
)

func TestGoldenBytes(t *testing.T) {
	dialer, listener := hello{4, 3, [16]byte{0: 0xaa}}.encode(), hello{4, 0, [16]byte{15: 0xbb}}.encode()
	placed, _ := binary.Append(nil, binary.LittleEndian, placement{-1, 4096, 65536})
	for want, got := range map[string][]byte{
		"564c4752 01000000 00000000 04000000 03000000 aa000000000000000000000000000000": dialer,
		"ca67ed38ceb252ed716ce22484f5082709186c7cb27fac3789b66fbfa9f41ddc":              sign([]byte("token"), []byte("dial"), dialer, listener),
		"01000000 00000000 0000000000000000 0c000000 ffffffff 00100000 00000100":        frame{kind: frameShare, body: placed}.encode(),
		"02000000 00000000 0000000000000000 05000000 026869 0100":                       frame{kind: frameTable, body: encodeTable([][]byte{[]byte("hi"), {0}})}.encode(),
		"09000000 03000000 0700000000000000 00000000":                                   frame{kind: frameDied, rank: 3, count: 7}.encode(),
		"01 02 03 04 05 06 07 08 09": {
			byte(frameShare), byte(frameTable), byte(frameGiveUp), byte(frameMissing), byte(frameFailed),
			byte(frameEnter), byte(frameRelease), byte(frameLeft), byte(frameDied),
		},
	} {
		if hex.EncodeToString(got) != strings.ReplaceAll(want, " ", "") {
			t.Errorf("got %x, want %s", got, want)
		}
	}
}

// The dialer here is written from docs/wire/group.md, and claims a later version.
func TestGreetingOfALaterRelease(t *testing.T) {
	near, far := net.Pipe()
	defer near.Close()
	done := make(chan error, 1)
	go func() { done <- credentials{0, 2, []byte("s")}.answer(far, func(rank int) bool { return rank == 1 }) }()
	mine := []byte("VLGR\x02\x00\x00\x00\xff\xff\xff\xff\x02\x00\x00\x00\x01\x00\x00\x000123456789abcdef")
	exchange := func(out []byte, n int) []byte {
		_, err := near.Write(out)
		must(t, err)
		in := make([]byte, n)
		_, err = io.ReadFull(near, in)
		must(t, err)
		return in
	}
	theirs := exchange(mine, 36)
	verdict := exchange(sign([]byte("s"), slices.Concat([]byte("dial"), mine, theirs)), 33)
	if must(t, <-done); !bytes.Equal(verdict, append([]byte{0}, sign([]byte("s"), slices.Concat([]byte("listen"), mine, theirs, []byte{0}))...)) {
		t.Errorf("verdict %x", verdict)
	}
}

type canned struct{ io.Reader }

func (canned) Write(p []byte) (int, error) { return len(p), nil }

// FuzzGreeting shows that no recording, and no invention, gets past either end.
func FuzzGreeting(f *testing.F) {
	f.Add(append(hello{size: 2, rank: 1}.encode(), make([]byte, 33)...))
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, b []byte) {
		own := credentials{0, 2, nil}
		err := own.answer(canned{bytes.NewReader(b)}, func(int) bool { t.Error("admitted"); return true })
		if err == nil || own.greet(canned{bytes.NewReader(b)}, 1) == nil {
			t.Error("greeted")
		}
	})
}

func FuzzFrame(f *testing.F) {
	f.Add(frame{kind: frameTable, body: encodeTable([][]byte{{1}, {}, {2, 3}})}.encode())
	f.Add(frame{kind: frameTable, body: []byte{0, 0, 255}}.encode())
	f.Add(frame{kind: frameFailed, rank: 2, body: []byte("no\x1b[2J")}.encode())
	f.Add(frame{kind: frameDied, rank: 3}.encode())
	f.Add(bytes.Repeat([]byte{0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 255, 255}, 2))
	f.Fuzz(func(t *testing.T, b []byte) {
		const size = 3
		fr, err := readFrame(bytes.NewReader(b), size)
		if err != nil {
			return
		}
		if again := fr.encode(); fr.rank >= size || !bytes.Equal(again[4:], b[4:len(again)]) {
			t.Fatalf("%x reads as %+v", b, fr)
		}
		if text := fr.failure().Error(); strings.ContainsFunc(text, unicode.IsControl) {
			t.Fatalf("%q", text)
		}
		parts, err := decodeTable(fr.body, size)
		if errors.Is(err, errTable) {
			return
		}
		if !bytes.Equal(encodeTable(parts), fr.body) {
			t.Fatalf("%x reads as %x", fr.body, parts)
		}
		if ranks, err := (placement{}).neighbours(1, parts); err == nil && !slices.Contains(ranks, 1) {
			t.Fatalf("rank 1 is not among its own neighbours %v", ranks)
		}
	})
}
