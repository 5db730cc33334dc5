package stream

import (
	"context"
	"errors"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// A waitingLink has not been accepted, and has room for a number of bytes. Like
// shared memory, it has delivered all that it has taken.
type waitingLink struct {
	scriptedLink
	room  int
	owner link.Owner
}

func newWaitingLink(room int) *waitingLink {
	l := &waitingLink{room: room}
	l.woken = [2]wait.Signal{wait.NewSignal(), wait.NewSignal()}
	l.script = func(time.Duration) link.Delivery { return link.Delivery{Done: true} }
	return l
}

func (l *waitingLink) Bind(owner link.Owner)   { l.owner = owner }
func (l *waitingLink) Accepted() bool          { return false }
func (l *waitingLink) Fill(room, p []byte) int { return copy(room, p) }

func (l *waitingLink) Reserve(want int) ([]byte, error) {
	if l.room == 0 {
		return nil, nil
	}
	return make([]byte, min(want, l.room)), nil
}

func (l *waitingLink) Commit(n int, _ bool) error {
	l.room -= n
	return nil
}

func TestUnfinishedRedialIsALoss(t *testing.T) {
	for name, dialFails := range map[string]bool{"the replay is abandoned": false, "the dial fails late": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				background, refused, next := NewBackground(func(*Conn, error) {}), newWaitingLink(10), newWaitingLink(4)
				conn := New(refused, Config{Linger: testLinger, Background: background, Redial: func(context.Context) (link.Link, net.Addr, error) {
					if dialFails {
						time.Sleep(2 * testLinger)
						return nil, nil, syscall.ETIMEDOUT
					}
					return next, nil, nil
				}})
				if _, err := conn.Write(make([]byte, 10)); err != nil {
					t.Fatal(err)
				}
				refused.owner.NotAccepted()
				if err := conn.Close(); !errors.Is(err, syscall.ETIMEDOUT) {
					t.Errorf("Close gives %v", err)
				}
				if dialFails {
					background.Wait()
				}
				if err := background.Close(); err == nil {
					t.Error("the loss is not reported")
				}
				if !next.closed.IsZero() {
					t.Error("the new listener reads a part of the stream, and then a clean end")
				}
			})
		})
	}
}
