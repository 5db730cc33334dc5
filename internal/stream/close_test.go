package stream

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

// A stuckLink never delivers the one byte that is pending.
type stuckLink struct {
	link.Link // the methods that Close must not call
	woken     [2]wait.Signal
}

func (l *stuckLink) Bind(link.Owner)         {}
func (l *stuckLink) Accepted() bool          { return true }
func (l *stuckLink) Wait(d link.Direction)   { <-l.woken[d] }
func (l *stuckLink) Wake(d link.Direction)   { l.woken[d].Notify() }
func (l *stuckLink) Close()                  {}
func (l *stuckLink) Delivery() link.Delivery { return link.Delivery{Pending: 1} }
func (l *stuckLink) Reset()                  {}
func (l *stuckLink) Free()                   {}

func TestCallsDoNotWaitForALingeringClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := New(&stuckLink{woken: [2]wait.Signal{wait.NewSignal(), wait.NewSignal()}}, Config{Linger: time.Minute})
		start, closed := time.Now(), make(chan error)
		go func() { closed <- c.Close() }()
		synctest.Wait()
		_, errRead := c.Read(make([]byte, 1))
		_, errWrite := c.Write(make([]byte, 1))
		if !errors.Is(errRead, net.ErrClosed) || !errors.Is(errWrite, net.ErrClosed) || time.Since(start) != 0 {
			t.Errorf("after %v, Read gives %v and Write %v", time.Since(start), errRead, errWrite)
		}
		if err := <-closed; !errors.Is(err, syscall.ETIMEDOUT) || time.Since(start) != time.Minute {
			t.Errorf("after %v, Close gives %v", time.Since(start), err)
		}
	})
}
