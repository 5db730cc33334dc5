package interop

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"

	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/ibverbs"
)

const (
	operationsPort        = 7200
	blockSize             = 300<<10 + 1 // several windows, and a padded tail
	counterAt             = dataAt
	sourceAt              = dataAt + 8
	sinkAt                = 1 << 20
	copyAt                = 2 << 20
	foundAt               = 3 << 20
	additions             = 50
	swapped        uint64 = 0x0102030405060708
)

// operate does what rping leaves out, on the other end's memory while that
// does the same here: atomics, and READs and WRITEs longer than a window.
func operate(p *peer, dialed bool) {
	block := p.mem[sourceAt:][:blockSize]
	get(rand.NewChaCha8([32]byte{}).Read(block))
	p.offer(0, 0)
	theirs := p.receive()
	at := func(offset uint64) offer { return offer{theirs.Addr + offset, theirs.RKey, blockSize} }
	atomic := func(op verbs.Opcode, compareAdd, swap, want uint64) {
		p.do(verbs.SendRequest{Opcode: op, Local: p.buffer(foundAt, 8), RemoteAddr: at(counterAt).Addr, RKey: theirs.RKey, CompareAdd: compareAdd, Swap: swap})
		if found := binary.NativeEndian.Uint64(p.mem[foundAt:]); found != want {
			need(fmt.Errorf("atomic %d found %#x, want %#x", op, found, want))
		}
	}
	for i := range uint64(additions) {
		atomic(verbs.FetchAdd, 3, 0, 3*i)
	}
	atomic(verbs.CompareSwap, 1, 2, 3*additions)
	atomic(verbs.CompareSwap, 3*additions, swapped, 3*additions)
	p.transfer(verbs.Read, copyAt, at(sourceAt))
	p.transfer(verbs.Write, sourceAt, at(sinkAt))

	// The dialer speaks last, so that nothing is unacknowledged when it hangs up.
	if dialed {
		p.receive()
	}
	p.offer(0, 0)
	if !dialed {
		p.receive()
	}
	if binary.NativeEndian.Uint64(p.mem[counterAt:]) != swapped || !bytes.HasPrefix(p.mem[copyAt:], block) || !bytes.HasPrefix(p.mem[sinkAt:], block) {
		need(errors.New("memory is not what the operations should have left"))
	}
	p.hangUp(dialed)
}

func operateInGuest() error {
	return attempt(ibverbs.New(), func(p *peer) {
		p.accept(netip.AddrPortFrom(guestAddr, operationsPort), func() { fmt.Println("listening") })
		operate(p, false)
	})
}

func testOperations(t *testing.T, g *guest) {
	body := func(t *testing.T) {
		other := g.start(t, "%s %s", child.AsProgram, child.Executable(t))
		other.await("listening")
		check(t, attempt(startDevice(t, hostAddr), func(p *peer) {
			p.dependOn(other)
			p.dial(netip.AddrPortFrom(guestAddr, operationsPort))
			operate(p, true)
		}))
		other.wait()
	}
	t.Run("clean", body)
	t.Run("2% loss", func(t *testing.T) {
		g.lose(t, 0.02)
		body(t)
	})
}
