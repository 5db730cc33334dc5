package rdmatest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/pool"
)

// Register registers fresh memory until the test ends.
func Register(t testing.TB, e End, size int, rights link.Rights) ([]byte, link.Registration) {
	t.Helper()
	segment, err := pool.Private(size)
	Check(t, err)
	r, err := e.Fabric().Domain().Register(segment.Bytes(), rights)
	Check(t, err)
	t.Cleanup(func() { Check(t, errors.Join(r.Close(), segment.Close())) })
	return segment.Bytes(), r
}

// Operate starts op, and returns a function that waits for its outcome.
func Operate(e End, op link.Operation) (wait func() error) {
	done := make(chan error, 1)
	op.Done = func(err error) { done <- err }
	if err := e.Fabric().Start(&op); err != nil {
		done <- err
	}
	return func() error { return <-done }
}

// RemoteAccess checks 64 READs at once, a WRITE of many pieces, and atomics.
func RemoteAccess(t *testing.T, a, b End, size int) {
	theirs, remote := Register(t, b, size, link.PeerRead|link.PeerWrite)
	ours, local := Register(t, a, size, link.Sink)
	copy(theirs, Pattern())
	var waits []func() error
	for at := uint64(0); at < uint64(size); at += uint64(size / 64) {
		waits = append(waits, Operate(a, link.Operation{
			Verb: link.Read, Local: local, LocalOffset: at, Remote: remote.Key(), RemoteOffset: at, Length: uint32(size / 64),
		}))
	}
	Exchange(t, a, b)
	for _, wait := range waits {
		Check(t, wait())
	}
	if !bytes.Equal(ours, theirs) {
		t.Error("the READs brought other bytes")
	}

	Check(t, Operate(a, link.Operation{Verb: link.Write, Local: local, LocalOffset: 1, Remote: remote.Key(), Length: uint32(size - 1)})())
	Transfer(t, a, b, 1)
	if !bytes.Equal(theirs[:size-1], Pattern()[1:size]) {
		t.Error("a later byte of the stream overtook the WRITE")
	}
	Check(t, Operate(a, link.Operation{Verb: link.Write, Local: local, Remote: remote.Key()})())

	clear(theirs[:8])
	err := Operate(a, link.Operation{Verb: link.FetchAdd, Local: local, Remote: remote.Key(), Operand: 5})()
	if !a.Fabric().Domain().Atomics() {
		WantError(t, err, errors.ErrUnsupported)
		return
	}
	Check(t, err)
	Check(t, Operate(a, link.Operation{Verb: link.CompareSwap, Local: local, Remote: remote.Key(), Operand: 5, Swap: 9})())
	if old, now := binary.NativeEndian.Uint64(ours), binary.NativeEndian.Uint64(theirs); old != 5 || now != 9 {
		t.Errorf("the word was %d and is %d, want 5 and 9", old, now)
	}
}
