package channel

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
	"github.com/verbline/verbline/quota"
)

const peerHello = "564c4348 01 00 0000  0000100000000000 0000000000000000 0807060504030201"

// A script is the far end of a framed channel, played by a test byte for byte.
type script struct {
	t       *testing.T
	conn    net.Conn
	channel *Channel
	region  *region.Region // of 32 bytes; its read-only grant is 1 and the other 2
}

func testConfig() Config {
	return Config{MaxMessageSize: 1 << 30, EagerLimit: 4096, MaxFragSize: 65536, Linger: time.Second, Regions: new(region.Registry)}
}

// play runs body in a bubble, where a wait that cannot end fails the test.
func play(t *testing.T, body func(*script)) {
	synctest.Test(t, func(t *testing.T) {
		ours, theirs := net.Pipe()
		s, cfg, payer := &script{t: t, conn: theirs}, testConfig(), quota.NewRoot()
		s.check(payer.Register("shm", quota.SharedBytes))
		var err error
		s.region, err = cfg.Regions.New(32, region.ReadWrite, payer)
		s.check(err)
		defer s.region.Close()
		go func() {
			s.say(peerHello)
			s.expect("564c4348 01 1c 0000  0000004000000000 0000000000000000")
			_, _ = io.ReadFull(theirs, make([]byte, 8)) // the nonce
		}()
		s.channel, err = New(t.Context(), ours, cfg)
		s.check(err)
		defer s.channel.Close()
		defer theirs.Close()
		body(s)
	})
}

func (s *script) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *script) say(text string, more ...byte) {
	_, _ = s.conn.Write(append(unhex(s.t, text), more...))
}

func (s *script) expect(text string, more ...byte) {
	s.t.Helper()
	want := append(unhex(s.t, text), more...)
	got := make([]byte, len(want))
	if _, err := io.ReadFull(s.conn, got); err != nil || !bytes.Equal(got, want) {
		s.t.Errorf("got  %x, %v\nwant %x", got, err, want)
	}
}

func (s *script) token(rights region.Rights) []byte {
	handle, err := s.region.Handle(rights)
	s.check(err)
	return handle[4:]
}

// attach has the channel attach a region of the script's.
func (s *script) attach(reply string) (remote.Part, error) {
	token := region.Token{15: 9}
	go func() {
		s.expect("04 00 0000 10000000", token[:]...)
		s.say(reply)
	}()
	return s.channel.Attach(s.t.Context(), token.Handle())
}

const (
	zero    = " 0000000000000000 "
	granted = "05 02 0000 20000000  0700000000000000 0001000000000000" + zero + zero
)

func TestGoldenStream(t *testing.T) {
	play(t, func(s *script) {
		ctx := s.t.Context()
		s.check(s.channel.Send(ctx, []byte("hi")))
		s.expect("01 00 0000 0a000000  0102000000000000 6869")
		s.say("02 00 0000 08000000  0a00000000000000")
		for range 4 {
			s.say("01 00 0000 00000100  01f8ff0000000000", make([]byte, 65528)...)
			_, err := s.channel.Recv(ctx, nil)
			s.check(err)
		}
		s.expect("02 00 0000 08000000  0000040000000000")
		go func() {
			s.expect("03 00 0000 00000000")
			_ = s.conn.Close()
		}()
		s.check(s.channel.Close())
	})
}

func TestGoldenOwner(t *testing.T) {
	play(t, func(s *script) {
		const grant2 = " 0200000000000000 "
		s.say("06 01 0100 20000000" + grant2 + zero + "0100000000000000" + zero)
		s.expect("08 01 0100 00000000") // not attached yet
		s.say("04 00 3f00 10000000", s.token(region.ReadWrite)...)
		s.expect("05 02 3f00 20000000" + grant2 + "2000000000000000" + zero + zero)
		s.say("06 02 0100 22000000" + grant2 + "0800000000000000" + zero + zero + "0500")
		s.expect("07 00 0100 00000000")
		s.say("06 03 0200 20000000" + grant2 + "0800000000000000 0200000000000000" + zero)
		s.expect("07 00 0200 08000000  0500000000000000")
		s.say("06 04 0300 20000000" + grant2 + "0800000000000000 0700000000000000 6100000000000000")
		s.expect("07 00 0300 08000000  0700000000000000")
		s.say("06 01 0400 20000000" + grant2 + "0700000000000000 0200000000000000" + zero)
		s.expect("07 00 0400 02000000  0061")

		// The owner checks again what an honest holder has checked.
		s.say("06 01 0500 20000000" + grant2 + "1f00000000000000 0200000000000000" + zero)
		s.expect("08 03 0500 00000000")
		s.say("06 02 0500 21000000" + grant2 + "ffffffffffffffff" + zero + zero + "01")
		s.expect("08 03 0500 00000000")
		s.say("04 00 0000 10000000", s.token(region.ReadOnly)...)
		s.expect("05 01 0000 20000000  0100000000000000 2000000000000000" + zero + zero)
		s.say("06 02 0600 21000000  0100000000000000" + zero + zero + zero + "01")
		s.expect("08 02 0600 00000000")

		s.check(s.region.Revoke())
		notices := make([]byte, 32)
		_, err := io.ReadFull(s.conn, notices)
		if s.check(err); !bytes.Contains(notices, unhex(s.t, "09 00 0000 08000000"+grant2)) {
			s.t.Errorf("the notices are %x", notices)
		}
	})
}

func TestGoldenHolder(t *testing.T) {
	play(t, func(s *script) {
		ctx := s.t.Context()
		if _, err := s.attach("08 00 0000 04000000  6e6f1b0a"); err == nil || !strings.HasSuffix(err.Error(), "says: no??") {
			s.t.Errorf("a refusal reads %q", err)
		}
		held, err := s.attach(granted)
		s.check(err)
		go func() {
			s.expect("06 02 0000 22000000  0700000000000000 0300000000000000" + zero + zero + "6162")
			s.say("07 00 0000 00000000")
			s.expect("06 01 0000 20000000  0700000000000000 0400000000000000 0200000000000000" + zero)
			s.say("07 00 0000 02000000  7879")
			s.expect("06 04 0000 20000000  0700000000000000 0800000000000000 0100000000000000 0200000000000000")
			s.say("07 00 0000 08000000  2a00000000000000")
		}()
		p := []byte("ab")
		s.check(remote.Transfer(ctx, held, link.Write, []remote.Range{{Offset: 3, Bytes: p}}))
		s.check(remote.Transfer(ctx, held, link.Read, []remote.Range{{Offset: 4, Bytes: p}}))
		old, err := held.Atomic(ctx, region.Access{Verb: link.CompareSwap, Offset: 8, Operand: 1, Swap: 2})
		if string(p) != "xy" || old != 42 || err != nil {
			s.t.Errorf("got %q, %d, %v", p, old, err)
		}
	})
}

func TestBadFrames(t *testing.T) {
	data := "01 00 0000 00000100" + strings.Repeat("00", 1<<16)
	for name, frames := range map[string]string{
		"unknown kind":       "0a 00 0000 00000000",
		"huge frame":         "01 00 0000 ffffffff",
		"beyond its credit":  strings.Repeat(data, streamWindow>>16+1),
		"credit for nothing": "02 00 0000 08000000  0100000000000000",
		"unasked reply":      "07 00 0000 00000000",
		"tag out of range":   "08 00 ffff 00000000",
		"unknown verb":       "06 05 0000 20000000" + zero + zero + zero + zero,
		"huge read":          "06 01 0000 20000000" + zero + zero + "0100010000000000" + zero,
		"read with bytes":    "06 01 0000 21000000" + zero + zero + zero + zero + "00",
		"too many requests":  strings.Repeat("04 00 0000 10000000"+zero+zero, 2*remote.Depth+1),
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				s.say(frames)
				synctest.Wait()
				if _, err := s.channel.Recv(s.t.Context(), nil); !errors.Is(err, syscall.EPROTO) {
					s.t.Errorf("Recv gives %v", err)
				}
			})
		})
	}
	for name, reply := range map[string]string{
		"no rights":         strings.Replace(granted, "05 02", "05 00", 1),
		"a key for no one":  strings.Replace(granted, "05 02", "05 0a", 1),
		"files on no files": strings.Replace(granted, "05 02", "05 06", 1),
		"negative size":     strings.Replace(granted, "0001000000000000", "00000000000000ff", 1),
		"the wrong reply":   "07 00 0000 00000000",
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s *script) {
				if _, err := s.attach(reply); !errors.Is(err, syscall.EPROTO) {
					s.t.Errorf("Attach gives %v", err)
				}
			})
		})
	}
}

func TestPeerEndsInsideAMessage(t *testing.T) {
	play(t, func(s *script) {
		s.say("01 00 0000 11000000  0202000000000000 0301000000000000 61")
		_ = s.conn.Close()
		if got, err := s.channel.Recv(s.t.Context(), nil); got != nil || !errors.Is(err, syscall.ECONNRESET) {
			s.t.Errorf("got %q, %v", got, err)
		}
	})
}

func TestPeerGivesCreditAndDoesNotRead(t *testing.T) {
	play(t, func(s *script) {
		ctx, cancel := context.WithTimeout(s.t.Context(), time.Second)
		defer cancel()
		for sent := 0; s.channel.Send(ctx, make([]byte, 65528)) == nil; sent += 65536 {
			if sent > 2*streamWindow {
				s.t.Fatalf("%d bytes are queued", sent)
			}
			s.say("02 00 0000 08000000  0000010000000000")
		}
		start := time.Now()
		if err := s.channel.Close(); !errors.Is(err, syscall.ETIMEDOUT) || time.Since(start) != time.Second {
			s.t.Errorf("Close gives %v after %v", err, time.Since(start))
		}
	})
}

func TestLateReplyLeavesTheBufferAlone(t *testing.T) {
	play(t, func(s *script) {
		held, err := s.attach(granted)
		s.check(err)
		go func() { _, _ = io.Copy(io.Discard, s.conn) }()
		ctx, cancel := context.WithTimeout(s.t.Context(), 50*time.Millisecond)
		defer cancel()
		p := []byte("mine")
		err = remote.Transfer(ctx, held, link.Read, []remote.Range{{Offset: 0, Bytes: p}})
		s.say("07 00 0000 04000000  6c617465")
		synctest.Wait()
		if !errors.Is(err, context.DeadlineExceeded) || string(p) != "mine" {
			s.t.Errorf("got %q, %v", p, err)
		}
		s.channel.mux.pipeline.Close() // blocks, which fails the test, if the operation is still in flight
	})
}

func TestHello(t *testing.T) {
	// A later release's: a higher version, unknown flags, and three more bytes.
	r := bytes.NewReader(unhex(t, "564c4348 02 f1 0300  0500000000000000 0600000000000000 0700000000000000 aabbcc  99"))
	if h, err := readHello(r); err != nil || h != (hello{0xf1, 5, 6, 7}) || r.Len() != 1 {
		t.Errorf("got %+v, %v, and left %d bytes", h, err, r.Len())
	}
	for name, c := range map[string]struct {
		peer func(net.Conn)
		want error
	}{
		"stranger":   {func(c net.Conn) { _, _ = c.Write([]byte("SSH-")) }, syscall.EPROTO},
		"echo":       {func(c net.Conn) { _, _ = io.Copy(c, c) }, syscall.EPROTO},
		"version 0":  {func(c net.Conn) { _, _ = c.Write(unhex(t, strings.Replace(peerHello, " 01 ", " 00 ", 1))) }, syscall.EPROTO},
		"hangs up":   {func(c net.Conn) { _ = c.Close() }, io.ErrUnexpectedEOF},
		"is silent":  {func(net.Conn) {}, context.DeadlineExceeded},
		"never read": {func(c net.Conn) { _, _ = c.Write(unhex(t, peerHello)) }, context.DeadlineExceeded},
	} {
		synctest.Test(t, func(t *testing.T) {
			ours, theirs := net.Pipe()
			go c.peer(theirs)
			ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
			defer cancel()
			if _, err := New(ctx, ours, testConfig()); !errors.Is(err, c.want) {
				t.Errorf("%s: got %v, want %v", name, err, c.want)
			}
			if _, err := ours.Write([]byte{0}); !errors.Is(err, io.ErrClosedPipe) {
				t.Errorf("%s: the connection is left open", name)
			}
		})
	}
}

func FuzzHello(f *testing.F) {
	f.Add(unhex(f, peerHello))
	f.Fuzz(func(t *testing.T, input []byte) {
		h, err := readHello(bytes.NewReader(input))
		if err != nil {
			return
		}
		if again, err := readHello(bytes.NewReader(h.encode())); again != h || err != nil {
			t.Errorf("%+v comes back as %+v, %v", h, again, err)
		}
	})
}

// FuzzFrames plays a peer that holds a read-only grant and owes a reply.
func FuzzFrames(f *testing.F) {
	f.Add(unhex(f, granted+"09 00 0000 08000000 0700000000000000"))
	f.Add(unhex(f, "06 02 0600 21000000 0100000000000000"+zero+zero+zero+"01  01 00 0000 08000000 0100000000000000"))
	f.Add(unhex(f, "06 01 0600 20000000 0100000000000000"+zero+"0800000000000000"+zero+"08 00 0000 01000000 41  03 00 0000 00000000"))
	f.Fuzz(func(t *testing.T, input []byte) {
		play(t, func(s *script) {
			go func() { _, _ = io.Copy(io.Discard, s.conn) }()
			s.say("04 00 0000 10000000", s.token(region.ReadOnly)...)
			go func() { _, _ = s.channel.Attach(s.t.Context(), region.Token{}.Handle()) }()
			synctest.Wait()
			s.say("", input...)
			_ = s.conn.Close()
			for err := error(nil); err == nil; {
				_, err = s.channel.Recv(s.t.Context(), nil)
			}
			if !bytes.Equal(s.region.Bytes(), make([]byte, 32)) {
				s.t.Errorf("the region holds %x", s.region.Bytes())
			}
		})
	})
}
