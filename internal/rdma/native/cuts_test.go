package native

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"io"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
	"github.com/verbline/verbline/internal/wait"
)

// A cutter loses everything after a random number of packets, in one direction or
// both, and then fails the queue pairs of one host.
type cutter struct {
	mu     sync.Mutex
	left   int
	lossy  netip.Addr // loses its packets; the zero value is everybody
	armed  bool
	struck wait.Signal
	after  map[frameKind]int // cuts that directly followed each kind of frame
	target frameKind         // if set, cuts after the next of these
}

func (c *cutter) filter(from, _ netip.Addr, p *wire.Packet) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !c.armed:
		return true
	case c.left < 0:
		return p.Opcode == wire.Datagram || c.lossy.IsValid() && from != c.lossy
	}
	var kind frameKind
	if p.Opcode == wire.SendOnly {
		kind = frameKind(p.Payload[0])
	}
	if c.left--; c.left >= 0 && (kind == 0 || kind != c.target) {
		return true
	}
	c.left = -1
	c.after[kind]++
	c.struck.Notify()
	return c.after[kind]%2 == 0 // the frame itself is lost half of the time
}

func (c *cutter) run(ctx context.Context, w *resuming, seed uint64, cuts *atomic.Int32) {
	random := rand.New(rand.NewPCG(seed, 3))
	hosts := []Host{w.Client, w.Server}
	if w.backups[0].Node != nil {
		hosts = append(hosts, w.backups[:]...)
	}
	for ctx.Err() == nil {
		c.mu.Lock()
		c.armed, c.left, c.target, c.lossy = true, random.IntN(2<<random.IntN(8)), frameKind(random.IntN(int(frameKey))), netip.Addr{}
		if random.IntN(2) == 0 {
			c.lossy = hosts[random.IntN(len(hosts))].Addr // so that only acknowledgements are lost, too
		}
		c.mu.Unlock()
		if c.struck.Wait(ctx) == nil {
			time.Sleep(time.Duration(random.IntN(300)) * time.Microsecond)
			if victim := hosts[random.IntN(len(hosts))]; len(victim.Driver.QPs()) > 0 {
				failQueuePairs(victim)
				cuts.Add(1)
			}
		}
		c.mu.Lock()
		c.armed = false
		c.mu.Unlock()
	}
}

var cutCount = flag.Int("cuts", 1000, "how often the resume tests cut the link")

// Each round carries both streams and both kinds of control traffic from the
// accept to the close, while the link is cut again and again.
func TestStreamsSurviveCuts(t *testing.T) {
	var cuts atomic.Int32
	after := map[frameKind]int{}
	for seed := uint64(0); int(cuts.Load()) < *cutCount && !t.Failed(); seed++ {
		o := resumeOptions{Options: Profiles[[]string{"best", "best", "depth 4", "different"}[seed%4]]}
		simulateResuming(t, o, func(t *testing.T, w *resuming) {
			a := w.Client.MustDial(t, w.Listener.Addr())
			taken := <-w.Listener.Accepted()
			w.Network.SetFaults(simnet.Faults{Delay: 50 * time.Microsecond})
			c := &cutter{struck: wait.NewSignal(), after: after}
			w.Network.SetFilter(c.filter)
			ctx, stop := context.WithCancel(t.Context())
			var cutting, traffic sync.WaitGroup
			cutting.Go(func() { c.run(ctx, w, seed, &cuts) })
			Pass(0)
			b := NewEnd(t, taken.Link, taken.Addrs)
			data := Pattern()[seed:][:600<<10]
			for i, ends := range [][2]End{{a, b}, {b, a}} {
				var boundaries sync.Map
				traffic.Go(func() {
					commitAtRandom(t, inner(ends[0]), data, 2*seed+uint64(i), &boundaries)
					if err := ends[0].Link.CloseWrite(); err != nil {
						t.Error(err)
					}
				})
				traffic.Go(func() {
					peekAtRandom(t, inner(ends[1]), data, 2*seed+uint64(i), &boundaries)
					if err := ReadError(ends[1]); !errors.Is(err, io.EOF) {
						t.Errorf("the stream ends with %v", err)
					}
				})
				traffic.Go(func() { sendControls(t, ends[0]) })
				traffic.Go(func() { receiveControls(t, ends[1]) })
			}
			traffic.Wait()
			err := a.Close()
			if errors.Is(err, syscall.ECONNRESET) && sawClose(inner(b)) {
				err = nil // the cut took the last acknowledgement, and the peer had no reason to stay
			}
			if err != nil || !a.Link.Accepted() || t.Failed() {
				t.Errorf("seed %d: Close gives %v, and Accepted %v", seed, err, a.Link.Accepted())
			}
			stop()
			cutting.Wait()
		})
	}
	for kind := frameAck; kind <= frameSwitched; kind++ {
		if after[kind] == 0 && kind != frameDeclined && *cutCount >= 10000 {
			t.Errorf("no cut followed a frame of kind %d: %v", kind, after)
		}
	}
}

func sawClose(c *conn) bool {
	c.Lock()
	defer c.Unlock()
	return c.rx.closed
}

// Messages, reads, writes and additions go on while the link is cut again and again.
// With two rails, the cuts hit stripes too.
func TestChannelSurvivesCuts(t *testing.T) {
	for _, o := range []resumeOptions{{}, {rails: true}} {
		simulateResuming(t, o, func(t *testing.T, w *resuming) {
			p := w.channels(t, 1<<20)
			ctx, stop := context.WithCancel(t.Context())
			var cuts atomic.Int32
			var cutting, traffic sync.WaitGroup
			c := &cutter{struck: wait.NewSignal(), after: map[frameKind]int{}}
			w.Network.SetFaults(simnet.Faults{Delay: 50 * time.Microsecond})
			w.Network.SetFilter(c.filter)
			cutting.Go(func() { c.run(ctx, w, 1, &cuts) })
			defer cutting.Wait()
			defer stop()
			more := func() bool { return int(cuts.Load()) < *cutCount/2 && !t.Failed() }
			traffic.Go(func() { exchangeMessages(t, p, more) })
			traffic.Go(func() { accessAtRandom(t, p, more) })
			traffic.Wait()
		})
	}
}

func exchangeMessages(t *testing.T, p *channelPair, more func() bool) {
	random := rand.New(rand.NewPCG(1, 4))
	for i := 0; more(); i++ {
		message := Pattern()[i%1000:][:random.IntN(1<<random.IntN(18))]
		sent := Start(func() error { return p[i%2].Send(t.Context(), message) })
		got, err := p[1-i%2].Recv(t.Context(), nil)
		if err := errors.Join(err, sent()); err != nil || !bytes.Equal(got, message) {
			t.Errorf("message %d has %d bytes that are not the %d sent: %v", i, len(got), len(message), err)
		}
	}
}

// accessAtRandom checks that reads never fail, that a write has done all that it
// will when it returns, and that an addition is made at most once.
func accessAtRandom(t *testing.T, p *channelPair, more func() bool) {
	const word = 1<<20 - 8
	random := rand.New(rand.NewPCG(1, 5))
	for i := 0; more(); i++ {
		holder, owner := &p[i%2], &p[1-i%2]
		size := 1 + random.IntN(1<<random.IntN(20)+1<<18*random.IntN(2))
		ours, theirs := holder.bytes[:size], owner.bytes[:size]
		copy(ours, Pattern()[i%1000:])
		err := holder.move(t.Context(), link.Write, size)
		if !errors.Is(err, link.ErrOutcomeUnknown) && (err != nil || !bytes.Equal(theirs, ours)) {
			t.Errorf("write %d left other bytes: %v", i, err)
		}
		copy(theirs, Pattern()[1000+i%1000:])
		if err := holder.move(t.Context(), link.Read, size); err != nil || !bytes.Equal(ours, Pattern()[1000+i%1000:][:size]) {
			t.Errorf("read %d brought other bytes: %v", i, err)
		}
		before := binary.NativeEndian.Uint64(owner.bytes[word:])
		err = holder.add(t.Context(), word)
		switch added := binary.NativeEndian.Uint64(owner.bytes[word:]) - before; {
		case err == nil && added == 1, errors.Is(err, link.ErrOutcomeUnknown) && added <= 1, errors.Is(err, link.ErrAtomicsUnavailable) && added == 0:
		default:
			t.Errorf("addition %d added %d: %v", i, added, err)
		}
	}
}

const controlCount = 300 // more than the totals in a Resume frame count to

func sendControls(t *testing.T, e End) {
	for i := range controlCount {
		if err := e.Fabric().SendControl(t.Context(), []byte(strconv.Itoa(i))); err != nil {
			t.Error(err)
			return
		}
	}
}

func receiveControls(t *testing.T, e End) {
	var message [link.MaxControl]byte
	for i := range controlCount {
		if n, err := e.Fabric().ReceiveControl(t.Context(), &message); err != nil || string(message[:n]) != strconv.Itoa(i) {
			t.Errorf("control message %d is %q, %v", i, message[:n], err)
			return
		}
	}
}
