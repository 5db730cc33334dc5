package native

import (
	"bytes"
	"io"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/remote"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

const notifiedSize = 4096

// notify starts a WriteNotify from the dialer, out of its own region.
func (p *channelPair) notify(t *testing.T) (wait func() error) {
	block := p[0].bytes[:notifiedSize]
	copy(block, Pattern())
	return Start(func() error { return p[0].WriteNotify(t.Context(), p[0].remote, remote.Range{Bytes: block}, nil) })
}

// awaitNotice has the listener take the block as a store would, and reuse its room.
func (p *channelPair) awaitNotice(t *testing.T) {
	t.Helper()
	_, err := p[1].Recv(t.Context(), nil)
	if Check(t, err); !bytes.Equal(p[1].bytes[:notifiedSize], Pattern()[:notifiedSize]) {
		t.Error("the message came before its write")
	}
	clear(p[1].bytes)
}

func TestNotificationTakesOneTrip(t *testing.T) {
	simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
		const delay = 10 * time.Millisecond
		p := w.channels(t, notifiedSize)
		w.Network.SetFaults(simnet.Faults{Delay: delay})
		began, wait := time.Now(), p.notify(t)
		if p.awaitNotice(t); time.Since(began) >= 2*delay {
			t.Errorf("the message took %v", time.Since(began))
		}
		Check(t, wait())
	})
}

// On TCP the write first needs a new key, so the message would overtake it.
func TestNotificationFollowsItsWriteAcrossAMove(t *testing.T) {
	for _, lost := range []string{"both", "both, and the dialer closes", "only the answers"} {
		t.Run(lost, func(t *testing.T) {
			simulateResuming(t, resumeOptions{tcp: true}, func(t *testing.T, w *resuming) {
				p := w.channels(t, notifiedSize)
				w.Network.SetFilter(func(from, _ netip.Addr, _ *wire.Packet) bool {
					return lost == "only the answers" && from != w.Server.Addr
				})
				wait := p.notify(t)
				if Pass(0); lost == "both, and the dialer closes" {
					wait = Start(p[0].Close)
				}
				p.awaitNotice(t)
				Check(t, wait())
				if Pass(time.Second); !bytes.Equal(p[1].bytes, make([]byte, notifiedSize)) {
					t.Error("the write was repeated after its message")
				}
			})
		})
	}
}

// The arrival of the Resume frame says nothing of the bytes that the old link lost.
func TestCloseWaitsForTheReplay(t *testing.T) {
	simulateResuming(t, resumeOptions{tcp: true}, func(t *testing.T, w *resuming) {
		p := w.channels(t, notifiedSize)
		w.Network.Blackhole(w.Server.Addr, true)
		Check(t, p[0].Send(t.Context(), []byte("last")))
		Check(t, p[0].Close())
		if got, err := p[1].Recv(t.Context(), nil); string(got) != "last" {
			t.Errorf("the peer gets %q and %v", got, err)
		}
	})
}

// The peer ends with a disconnection that follows a Close. If that comes before the
// request to resume, nobody is left to confirm the delivery.
func TestCloseWhoseLastAcknowledgementIsLost(t *testing.T) {
	simulateResuming(t, resumeOptions{}, func(t *testing.T, w *resuming) {
		a := w.Client.MustDial(t, w.Listener.Addr())
		taken := <-w.Listener.Accepted()
		b := NewEnd(t, taken.Link, taken.Addrs)
		Pass(time.Millisecond)
		w.Network.SetFilter(func(from, _ netip.Addr, p *wire.Packet) bool {
			return p.Opcode == wire.Datagram || from != w.Server.Addr
		})
		_, err := a.Write([]byte("last"))
		Check(t, err)
		closed := Start(a.Close)
		Pass(time.Millisecond)
		failQueuePairs(w.Client)
		w.Network.SetFilter(nil)
		if err := closed(); err != nil {
			WantError(t, err, syscall.ECONNRESET)
		}
		if got, err := io.ReadAll(b); string(got) != "last" || err != nil || !sawClose(inner(b)) {
			t.Errorf("the peer gets %q and %v", got, err)
		}
	})
}

func TestNotificationNeverComesWithoutItsWrite(t *testing.T) {
	simulateResuming(t, resumeOptions{rails: true}, func(t *testing.T, w *resuming) {
		w.backups[1].Driver.SetMemlock(1 << 20)
		p := w.channels(t, stripedSize)
		w.Network.Blackhole(w.Server.Addr, true)
		WantError(t, p.notify(t)(), syscall.EACCES)
		if _, err := p[1].Recv(t.Context(), nil); err == nil {
			t.Error("the owner is told of a write that failed")
		}
	})
}
