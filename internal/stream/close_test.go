package stream

import (
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/wait"
)

const testLinger = 5 * time.Second

// A scriptedLink has no room and no data, and delivers as its script says.
type scriptedLink struct {
	link.Link // the methods that these tests do not reach
	script    func(sinceClose time.Duration) link.Delivery
	woken     [2]wait.Signal
	closed    time.Time
	reset     atomic.Bool
}

func (l *scriptedLink) Bind(link.Owner)                      {}
func (l *scriptedLink) Info() link.Info                      { return link.Info{} }
func (l *scriptedLink) Wait(d link.Direction)                { <-l.woken[d] }
func (l *scriptedLink) Wake(d link.Direction)                { l.woken[d].Notify() }
func (l *scriptedLink) Get(link.Framing, []byte) (int, bool) { return 0, false }
func (l *scriptedLink) Put(link.Framing, []byte) bool        { return false }
func (l *scriptedLink) Peek() ([]byte, error)                { return nil, nil }
func (l *scriptedLink) Reserve(int) ([]byte, error)          { return nil, nil }
func (l *scriptedLink) Close()                               { l.closed = time.Now() }
func (l *scriptedLink) Delivery() link.Delivery              { return l.script(time.Since(l.closed)) }
func (l *scriptedLink) Reset()                               { l.reset.Store(true) }
func (l *scriptedLink) Free()                                {}

func scripted(config Config, script func(time.Duration) link.Delivery) (*Conn, *scriptedLink) {
	l := &scriptedLink{script: script, woken: [2]wait.Signal{wait.NewSignal(), wait.NewSignal()}}
	config.Linger = testLinger
	return New(l, config), l
}

func silent(pending int, before time.Duration) func(time.Duration) link.Delivery {
	return func(since time.Duration) link.Delivery {
		return link.Delivery{Pending: pending, Silence: before + since}
	}
}

// slow delivers one byte a second.
func slow(bytes int) func(time.Duration) link.Delivery {
	return func(since time.Duration) link.Delivery {
		left := max(0, bytes-int(since/time.Second))
		return link.Delivery{Pending: left, Done: left == 0}
	}
}

func TestCloseRule(t *testing.T) {
	blockedRead := func(c *Conn) {
		go func() { _, _ = c.Read(make([]byte, 1)) }()
		synctest.Wait()
	}
	timedOutWrite := func(c *Conn) {
		_ = c.SetWriteDeadline(time.Now().Add(time.Second))
		_, _ = c.Write([]byte{1})
	}
	pastDeadline := func(c *Conn) { _ = c.SetDeadline(time.Now()) }
	ownLinger := func(c *Conn) {
		blockedRead(c)
		_ = c.SetLinger(time.Second)
	}
	for name, c := range map[string]struct {
		script      func(time.Duration) link.Delivery
		before      func(*Conn)
		lingerIsSet bool
		takes       time.Duration
		fails       bool
	}{
		"all delivered to a silent peer":     {script: silent(0, 0), takes: link.SilentAfter},
		"the same, with the user's linger":   {script: silent(0, 0), lingerIsSet: true, takes: link.SilentAfter},
		"a peer known to be silent":          {script: silent(0, time.Second)},
		"undelivered bytes":                  {script: silent(9, 0), takes: testLinger, fails: true},
		"a deadline that merely has passed":  {script: silent(9, 0), before: pastDeadline, takes: testLinger, fails: true},
		"a blocked Read":                     {script: silent(9, 0), before: blockedRead, takes: link.SilentAfter, fails: true},
		"a Write that timed out":             {script: silent(9, 0), before: timedOutWrite, takes: link.SilentAfter, fails: true},
		"cancelled, known to be silent":      {script: silent(9, time.Second), before: blockedRead, fails: true},
		"cancelled, with the user's linger":  {script: silent(9, 0), before: blockedRead, lingerIsSet: true, takes: testLinger, fails: true},
		"cancelled, after SetLinger":         {script: silent(9, 0), before: ownLinger, takes: time.Second, fails: true},
		"a linger of decades":                {script: slow(20), before: func(c *Conn) { _ = c.SetLinger(1e9 * time.Second) }, takes: 20 * time.Second},
		"a slow link":                        {script: slow(20), takes: 20 * time.Second},
		"cancelled on a slow link":           {script: slow(20), before: blockedRead, takes: 20 * time.Second},
		"a link too slow for twelve lingers": {script: slow(100), takes: 12 * testLinger, fails: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				background := NewBackground(func(*Conn, error) {})
				defer background.Close()
				conn, _ := scripted(Config{LingerIsSet: c.lingerIsSet, Background: background}, c.script)
				if c.before != nil {
					c.before(conn)
				}
				start := time.Now()
				err := conn.Close()
				if took := time.Since(start); took != c.takes || (err != nil) != c.fails || c.fails && !errors.Is(err, syscall.ETIMEDOUT) {
					t.Errorf("Close took %v and gave %v; want %v, and failure %v", took, err, c.takes, c.fails)
				}
			})
		})
	}
}

func TestDeliveryGoesOnInTheBackground(t *testing.T) {
	for name, c := range map[string]struct {
		script func(time.Duration) link.Delivery
		wait   bool
		takes  time.Duration
		lost   bool
	}{
		"and ends":           {script: slow(100), wait: true, takes: 40 * time.Second},
		"for a bounded time": {script: silent(9, 0), wait: true, takes: backgroundTime, lost: true},
		"until abandoned":    {script: slow(100), lost: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var heard error
				background := NewBackground(func(_ *Conn, err error) { heard = err })
				conn, l := scripted(Config{Background: background}, c.script)
				if err := conn.Close(); err == nil || !strings.Contains(err.Error(), "background") || l.reset.Load() {
					t.Errorf("Close gives %v, or has reset the link", err)
				}
				start := time.Now()
				if c.wait {
					background.Wait()
				}
				err := background.Close()
				if took := time.Since(start); took != c.takes || (err != nil) != c.lost || !errors.Is(heard, err) || !l.reset.Load() {
					t.Errorf("after %v, the loss is %v, the event %v, and reset is %v", took, err, heard, l.reset.Load())
				}
			})
		})
	}
}

func TestBackgroundWaitsBrieflyForTheEndOfTheStream(t *testing.T) {
	for arrives, takes := range map[time.Duration]time.Duration{500 * time.Millisecond: 500 * time.Millisecond, time.Hour: endOfStreamTime} {
		synctest.Test(t, func(t *testing.T) {
			background := NewBackground(func(_ *Conn, err error) { t.Error(err) })
			conn, _ := scripted(Config{Background: background}, func(since time.Duration) link.Delivery {
				return link.Delivery{Silence: time.Second + since, Done: since >= arrives}
			})
			start := time.Now()
			if err := conn.Close(); err != nil || time.Since(start) != 0 {
				t.Errorf("Close took %v and gave %v", time.Since(start), err)
			}
			background.Wait()
			if took, err := time.Since(start), background.Close(); took != takes || err != nil {
				t.Errorf("for an end that arrives after %v, the wait took %v and gave %v", arrives, took, err)
			}
		})
	}
}

func TestCallsDoNotWaitForALingeringClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _ := scripted(Config{}, silent(1, 0))
		start, closed := time.Now(), make(chan error)
		go func() { closed <- c.Close() }()
		synctest.Wait()
		_, errRead := c.Read(make([]byte, 1))
		_, errWrite := c.Write(make([]byte, 1))
		if !errors.Is(errRead, net.ErrClosed) || !errors.Is(errWrite, net.ErrClosed) || time.Since(start) != 0 {
			t.Errorf("after %v, Read gives %v and Write %v", time.Since(start), errRead, errWrite)
		}
		if err := <-closed; !errors.Is(err, syscall.ETIMEDOUT) {
			t.Errorf("Close gives %v", err)
		}
	})
}
