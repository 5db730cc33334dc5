//go:build linux

package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

// The payload of one lap is made of the very headers that the reader will
// expect in those places on the next.
func TestOldPayloadNeverPassesForAHeader(t *testing.T) {
	a, b := newRig(t).pair(t)
	size := smallRing
	const record = 1024
	for position := 0; position < size; position += record {
		payload := make([]byte, record-headerSize)
		for at := recordAlign; at < record; at += recordAlign {
			binary.NativeEndian.PutUint64(payload[at-headerSize:], header(uint64(size+position+at), kindData, 5))
		}
		mustWrite(t, a, payload)
		mustRead(t, b, payload)
	}
	for range size / recordAlign {
		mustWrite(t, a, []byte("x"))
		mustRead(t, b, []byte("x"))
		if data, err := b.inner.Peek(); data != nil || err != nil {
			t.Fatalf("the reader found %q, %v where nothing was written", data, err)
		}
	}
}

func endsACommit(commits []int, position int) bool {
	_, found := slices.BinarySearch(commits, position)
	return found
}

// One goroutine plays both ends in a random order, across wraps, growth and shrinking.
func TestRandomSteps(t *testing.T) {
	for seed := range uint64(8) {
		random := rand.New(rand.NewPCG(seed, 0))
		a, b := newRig(t).pair(t)
		data := conntest.Pattern(byte(seed), 8<<20)
		var commits []int // where each unread commit ends
		for sent, read, steps := 0, 0, 0; read < len(data); steps++ {
			if steps > 5e6 {
				t.Fatalf("seed %d: stuck at %d sent and %d read", seed, sent, read)
			}
			writing := 30 + 40*(steps/500%2)
			switch step := random.IntN(101); {
			case step == 100:
				if a.inner.send.growth.shrinker != nil {
					a.inner.shrink()
					a.inner.shrink()
				}
			case step < writing && sent < len(data):
				a.inner.send.lock.Lock()
				room, err := a.inner.Reserve(min(1+random.IntN(1<<random.IntN(8+int(seed)+2)), len(data)-sent))
				if err != nil || room == nil && sent == read {
					t.Fatalf("seed %d: no room in an empty ring: %v", seed, err)
				}
				if room != nil {
					n := copy(room, data[sent:]) - random.IntN(2)
					_ = a.inner.Commit(n, false)
					if sent += n; n > 0 {
						commits = append(commits, sent)
					}
				}
				a.inner.send.lock.Unlock()
			default:
				b.inner.recv.lock.Lock()
				got, err := b.inner.Peek()
				if err != nil || (got == nil) != (read == sent) || got != nil && (!bytes.HasPrefix(data[read:], got) || !endsACommit(commits, read+len(got))) {
					t.Fatalf("seed %d: Peek at %d of %d gave %d bytes, %v", seed, read, sent, len(got), err)
				}
				if got != nil {
					n := min(len(got), random.IntN(3*len(got)))
					b.inner.Release(n)
					for read += n; len(commits) > 0 && read >= commits[0]; {
						commits = commits[1:]
					}
				}
				b.inner.recv.lock.Unlock()
			}
		}
	}
}

func TestRingsGrowAndShrink(t *testing.T) {
	const initial = headSize
	for _, reading := range []bool{true, false} {
		t.Run(map[bool]string{true: "ReaderWaits", false: "ReaderAway"}[reading], func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			a, b := r.pair(t)
			if got := backed(t, a); got > 64<<10 || r.SharedBytes() != int64(2*initial) {
				t.Fatalf("a new link has %d bytes and is charged %d", got, r.SharedBytes())
			}
			data := conntest.Pattern(1, 900<<10)
			mustWrite(t, a, data)
			if got := backed(t, a); got < len(data) || r.SharedBytes() < int64(len(data)) {
				t.Fatalf("a busy link has %d bytes and is charged %d", got, r.SharedBytes())
			}
			mustRead(t, b, data)
			var reader sync.WaitGroup
			read := func() {
				if _, err := io.ReadFull(b, make([]byte, 5)); err != nil {
					t.Error(err)
				}
			}
			if reading {
				reader.Go(read)
			}
			eventually(t, "the pages, the charge and both ends' mappings are given back", func() bool {
				return backed(t, a) <= 64<<10 && r.SharedBytes() == int64(2*initial) && mappedBytes(t, a) <= 2*64<<10
			})
			mustWrite(t, a, []byte("again"))
			if !reading {
				reader.Go(read)
			}
			reader.Wait()
			mustWrite(t, a, data)
			mustRead(t, b, data)
		})
	}
}

func TestActiveEndsNeitherAllocateNorNotify(t *testing.T) {
	a, b := newRig(t).pair(t)
	message := make([]byte, 64)
	if n := testing.AllocsPerRun(2000, func() {
		_, _ = a.Write(message)
		_, _ = b.Read(message)
	}); n != 0 {
		t.Errorf("%v allocations for each message", n)
	}
	for _, e := range []end{a, b} {
		if n, err := unix.IoctlGetInt(int(e.inner.doorbell.fd), unix.SIOCINQ); n != 0 || err != nil {
			t.Errorf("%d wake-ups were sent to an end that never parked (%v)", n, err)
		}
	}
}

// Far more wake-ups than a socket's buffer holds, so the drain must work.
func TestParkingNeitherAllocatesNorLosesWakeUps(t *testing.T) {
	a, b := newRig(t).pair(t)
	var echo sync.WaitGroup
	echo.Go(func() { _, _ = io.Copy(b, b) })
	_ = a.SetDeadline(time.Now().Add(time.Minute))
	message := make([]byte, 64)
	if n := testing.AllocsPerRun(2000, func() {
		for i := 0; b.inner.recv.reader.Load()&flagParked == 0 && i < 1e6; i++ {
			time.Sleep(time.Microsecond)
		}
		_, _ = a.Write(message)
		if _, err := io.ReadFull(a.Conn, message); err != nil {
			t.Fatal(err)
		}
	}); n != 0 {
		t.Errorf("%v allocations for each round trip", n)
	}
	_ = a.Close()
	echo.Wait()
}

func TestImpossibleWordsFailTheLink(t *testing.T) {
	for name, word := range map[string]uint64{
		"empty record":   header(0, kindData, 0),
		"past the ring":  header(0, kindData, smallRing-headerSize+1),
		"unknown kind":   header(0, 9, 1),
		"unknown ring":   header(0, kindSwitch, extendedTiers),
		"wrap to itself": header(0, kindWrap, 0),
	} {
		r := newRig(t)
		a, b := r.pair(t)
		a.inner.send.headerWord().Store(word)
		if _, err := b.Read(make([]byte, 1)); !errors.Is(err, syscall.EPROTO) {
			t.Errorf("%s: Read gave %v", name, err)
		}
		if _, err := b.Write([]byte{1}); !errors.Is(err, syscall.EPROTO) {
			t.Errorf("%s: Write gave %v", name, err)
		}
		if _, err := a.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("%s: the culprit's Read gave %v", name, err)
		}
		if e := <-r.events; e.Kind != report.EventConnFailed {
			t.Errorf("%s: event %v", name, e)
		}
	}
	for _, consumed := range []uint64{1 << 40, 3} {
		a, b := newRig(t).pair(t)
		b.inner.recv.consumed.Store(consumed)
		if _, err := a.Write(make([]byte, 2<<20)); !errors.Is(err, syscall.EPROTO) {
			t.Errorf("read position %d: Write gave %v", consumed, err)
		}
	}
}

func TestScribblerCostsOnlyItsOwnLink(t *testing.T) {
	r := newRig(t)
	bystander, other := r.pair(t)
	for seed := range uint64(60) {
		random := rand.New(rand.NewPCG(seed, 1))
		a, b := r.pair(t)
		var calls sync.WaitGroup
		for _, e := range []end{a, b} {
			_ = e.SetDeadline(time.Now().Add(10 * time.Millisecond))
			block := make([]byte, 1<<(seed%18))
			calls.Go(func() {
				for err := error(nil); err == nil; {
					_, err = e.Write(block)
				}
			})
			calls.Go(func() { _, _ = io.Copy(io.Discard, e) })
		}
		mem, err := a.inner.segment.View(0, segmentSize(basicTiers+1))
		if err != nil {
			t.Fatal(err)
		}
		for range 3000 {
			at := random.IntN(min(len(mem), 1<<(10+random.IntN(13))) - 8)
			if random.IntN(2) == 0 {
				mem[at] = byte(random.Uint32())
			} else {
				binary.NativeEndian.PutUint32(mem[at&^15:], random.Uint32()>>random.IntN(32)) // keeps a header's tag
			}
		}
		calls.Wait()
		pool.Unmap(mem)
		_, _ = a.Close(), b.Close()
		mustWrite(t, bystander, []byte("unharmed"))
		mustRead(t, other, []byte("unharmed"))
	}
}

// FuzzRecords gives the reader headers whose tags are right and whose rest is the input's.
func FuzzRecords(f *testing.F) {
	f.Add([]byte{5, 0, 0, 0, 0, 0, 0, 0x10, 1, 0, 0, 0x20, 0xf8, 0xff, 1, 0, 0, 0, 0, 0x30})
	f.Add(bytes.Repeat([]byte{0, 0, 0, 0x20}, 40))
	f.Add([]byte{0xff, 0xff, 0xff, 0x0f})
	f.Add([]byte{0, 0x90, 0, 0, 5, 0, 0, 0, 5, 0, 0, 0})
	r, buffer := newRig(f), make([]byte, 1<<20)
	f.Fuzz(func(t *testing.T, words []byte) {
		_, b := r.pair(t)
		reader := &b.inner.recv
		reader.lock.Lock()
		defer reader.lock.Unlock()
		for ; len(words) >= 4; words = words[4:] {
			reader.headerWord().Store(tag(reader.position)<<32 | uint64(binary.LittleEndian.Uint32(words)))
			room := len(reader.ring) - reader.offset - headerSize
			if n, taken := b.inner.Get(link.Framing(len(words)/4%3), buffer); taken {
				if n > room {
					t.Fatalf("Get took %d bytes where the ring had %d", n, room)
				}
				continue
			}
			data, err := b.inner.Peek()
			if err != nil {
				if !errors.Is(err, io.EOF) && !errors.Is(err, syscall.EPROTO) {
					t.Fatal(err)
				}
				return
			}
			if reader.offset+headerSize+len(data) > len(reader.ring) {
				t.Fatalf("%d bytes at %d leave the ring", len(data), reader.offset)
			}
			b.inner.Release(len(data))
		}
	})
}

func TestPeerThatVanishes(t *testing.T) {
	a, b := newRig(t).pair(t)
	data := conntest.Pattern(2, 300<<10)
	mustWrite(t, a, data)
	_ = unix.Shutdown(int(a.inner.doorbell.fd), unix.SHUT_RDWR)
	eventually(t, "a writer that never waits learns of it", func() bool {
		_, err := b.Write([]byte{1})
		return errors.Is(err, syscall.ECONNRESET)
	})
	mustRead(t, b, data)
	if _, err := b.Read(data); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("after the data: %v", err)
	}
}

func TestFilePassesBesideParkedReader(t *testing.T) {
	a, b := newRig(t).pair(t)
	if _, err := b.inner.ReceiveFile(); err == nil {
		t.Error("received a file that was never sent")
	}
	from, to, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer from.Close()
	var reader sync.WaitGroup
	reader.Go(func() { _, _ = b.Read(make([]byte, 1)) })
	if err := errors.Join(a.inner.SendFile(to), to.Close()); err != nil {
		t.Fatal(err)
	}
	passed, err := b.inner.ReceiveFile()
	if err != nil {
		t.Fatal(err)
	}
	defer passed.Close()
	mustWrite(t, passed, []byte("through"))
	mustRead(t, from, []byte("through"))
	mustWrite(t, a, []byte{1})
	reader.Wait()
}
