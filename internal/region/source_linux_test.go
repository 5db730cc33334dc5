package region

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
)

// A pinningDevice keeps what it saw when it registered, as a device keeps pages.
type pinningDevice struct {
	refuses []byte // a mapping that it cannot pin, as before Linux 6.2
	pinned  map[uint32][]byte
	lastKey uint32
}

type pinnedPages struct {
	device *pinningDevice
	key    uint32
}

func (d *pinningDevice) Atomics() bool { return false }

func (d *pinningDevice) Register(mem []byte, _ link.Rights) (link.Registration, error) {
	if d.refuses != nil && &mem[0] == &d.refuses[0] {
		return nil, syscall.EFAULT
	}
	d.lastKey++
	d.pinned[d.lastKey] = bytes.Clone(mem)
	return pinnedPages{d, d.lastKey}, nil
}

func (p pinnedPages) Key() link.Key { return link.Key{RKey: p.key} }

func (p pinnedPages) Close() error {
	delete(p.device.pinned, p.key)
	return nil
}

type holder struct {
	keys  bool
	ended chan uint64
}

func (h holder) UsesKeys() bool    { return h.keys }
func (h holder) Revoked(id uint64) { h.ended <- id }

// A mappedFile is a region of a file that was opened for reading, on one device.
type mappedFile struct {
	*Region
	name   string
	device *pinningDevice
}

func contents(b byte) []byte { return bytes.Repeat([]byte{b}, 10_000) }

func mapForReading(t *testing.T) mappedFile {
	name := filepath.Join(t.TempDir(), "file")
	check(t, os.WriteFile(name, contents(1), 0o600))
	f, err := os.Open(name)
	check(t, err)
	defer f.Close()
	r, err := new(Registry).Map(f, ReadOnly, payer(t))
	check(t, err)
	t.Cleanup(func() { check(t, r.Close()) })
	return mappedFile{r, name, &pinningDevice{pinned: map[uint32][]byte{}}}
}

// expectKey asks for the key, which must be the only one and give the contents b.
func (m mappedFile) expectKey(t *testing.T, b byte) uint32 {
	t.Helper()
	key, err := m.grants[0].Key(m.device)
	check(t, err)
	if got := m.device.pinned[key.RKey]; !bytes.Equal(got, contents(b)) || len(m.device.pinned) != 1 {
		t.Fatalf("the key gives %v, want %d; %d registrations", got[:1], b, len(m.device.pinned))
	}
	return key.RKey
}

func (m mappedFile) writeInPlace(t *testing.T, b byte) {
	f, err := os.OpenFile(m.name, os.O_WRONLY, 0)
	check(t, err)
	_, err = f.Write(contents(b))
	check(t, errors.Join(err, f.Close()))
}

func TestRewrittenFileIsPinnedAgain(t *testing.T) {
	m := mapForReading(t)
	first := m.expectKey(t, 1)
	if m.writeInPlace(t, 1); m.expectKey(t, 1) != first {
		t.Error("a write in place, which keeps the pages, changed the key")
	}
	check(t, os.WriteFile(m.name, contents(2), 0o600))
	m.expectKey(t, 2)

	check(t, os.Truncate(m.name, 100))
	if _, err := m.grants[0].Key(m.device); !errors.Is(err, errFault) {
		t.Errorf("while the file is short: %v", err)
	}
	check(t, os.WriteFile(m.name, contents(3), 0o600))
	m.expectKey(t, 3)
}

func TestRewriteEndsOnlyTheHoldersOfKeys(t *testing.T) {
	m := mapForReading(t)
	keyed, served := holder{true, make(chan uint64, 1)}, holder{false, make(chan uint64, 1)}
	check(t, errors.Join(m.grants[0].Watch(keyed), m.grants[0].Watch(served)))
	m.expectKey(t, 1)
	check(t, os.WriteFile(m.name, contents(2), 0o600))
	select {
	case <-keyed.ended:
	case <-time.After(time.Minute):
		t.Fatal("the holder of a key was not told")
	}
	if m.expectKey(t, 2); len(served.ended) != 0 {
		t.Error("a holder that sees the new contents was ended")
	}
}

func TestUnpinnableFileIsCopied(t *testing.T) {
	m := mapForReading(t)
	m.device.refuses, m.mem.source.changesShow = m.Bytes(), true // even if the folder is on tmpfs
	first := m.expectKey(t, 1)
	if m.expectKey(t, 1) != first {
		t.Error("the file was copied twice")
	}
	m.writeInPlace(t, 2)
	m.expectKey(t, 2)

	pin := m.registry.Pin(m.Bytes())
	defer pin.Release()
	if _, err := pin.Registration(m.device); !errors.Is(err, ErrNotPinnable) {
		t.Errorf("as a local buffer: %v", err)
	}
	m.writeInPlace(t, 3)
	m.mem.source.changesShow = false
	if _, err := m.grants[0].Key(m.device); !errors.Is(err, ErrNotPinnable) {
		t.Errorf("a file whose changes would not show: %v", err)
	}
}
