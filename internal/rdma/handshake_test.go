package rdma_test

import (
	"fmt"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
)

// A tap sits in front of a driver. It records what queue pairs are told, and
// makes things late.
type tap struct {
	verbs.Driver
	lag   time.Duration
	stuck chan struct{} // if set, a queue pair is destroyed only once this is closed

	ece verbs.ECE // what its queue pairs offer

	mu     sync.Mutex
	calls  []string     // on queue pairs
	access verbs.Access // of the latest registration
	attrs  map[verbs.QPState]verbs.QPAttr
}

type (
	tapDevice struct {
		verbs.Device
		tap *tap
	}
	tapChannel struct {
		verbs.CompChannel
		tap *tap
	}
	tapPD struct {
		verbs.PD
		tap *tap
	}
	tapQP struct {
		verbs.QP
		tap *tap
	}
)

func (t *tap) install(c *rdma.Config) {
	t.Driver, t.attrs = c.Driver, map[verbs.QPState]verbs.QPAttr{}
	c.Driver = t
}

func (t *tap) Open(name string) (verbs.Device, error) {
	device, err := t.Driver.Open(name)
	return tapDevice{device, t}, err
}

func (d tapDevice) AllocPD() (verbs.PD, error) {
	pd, err := d.Device.AllocPD()
	return tapPD{pd, d.tap}, err
}

func (d tapDevice) CreateCompChannel() (verbs.CompChannel, error) {
	channel, err := d.Device.CreateCompChannel()
	return tapChannel{channel, d.tap}, err
}

func (d tapDevice) CreateCQ(size int, channel verbs.CompChannel, vector int) (verbs.CQ, error) {
	return d.Device.CreateCQ(size, channel.(tapChannel).CompChannel, vector)
}

func (c tapChannel) Watch(notified func(verbs.CQ) bool) error {
	return c.CompChannel.Watch(func(cq verbs.CQ) bool {
		time.Sleep(c.tap.lag)
		return notified(cq)
	})
}

func (p tapPD) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	qp, err := p.PD.CreateQP(config)
	return tapQP{qp, p.tap}, err
}

func (q tapQP) Modify(attr *verbs.QPAttr) error {
	q.tap.mu.Lock()
	defer q.tap.mu.Unlock()
	q.tap.attrs[attr.State] = *attr
	q.tap.calls = append(q.tap.calls, fmt.Sprint("state ", attr.State))
	return q.QP.Modify(attr)
}

func (p tapPD) RegisterMR(mem []byte, access verbs.Access) (verbs.MR, error) {
	p.tap.mu.Lock()
	defer p.tap.mu.Unlock()
	p.tap.access = access
	return p.PD.RegisterMR(mem, access)
}

func (t *tap) record(call string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.calls = append(t.calls, call)
}

func (q tapQP) ECE() verbs.ECE {
	q.tap.record("query")
	return q.tap.ece
}

func (q tapQP) SetECE(peer verbs.ECE) error {
	q.tap.record(fmt.Sprint("set ", peer.Options))
	return nil
}

func (q tapQP) Close() error {
	if q.tap.stuck != nil {
		<-q.tap.stuck
	}
	return q.QP.Close()
}

func TestSettingsReachBothQueuePairs(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		var dialer, acceptor tap
		client := w.AddHost(simnet.Profile{InitiatorDepth: 16, ResponderResources: 8}, dialer.install, func(c *rdma.Config) {
			c.RetryCount, c.RNRRetryCount, c.TOS, c.AckTimeout = 5, 4, new(uint8(104)), 67*time.Millisecond
		})
		server := w.AddHost(simnet.Profile{InitiatorDepth: 16, ResponderResources: 2}, acceptor.install)
		l := server.ListenAnywhere(t)
		Exchange(t, client.MustDial(t, l.Addr()), Accept(t, l))

		type terms struct{ retries, rnrRetries, ackTimeout, issues, answers uint8 }
		for side, want := range map[*tap]terms{&dialer: {5, 7, 14, 2, 8}, &acceptor: {5, 4, 17, 8, 2}} {
			side.mu.Lock()
			rtr, rts := side.attrs[verbs.StateRTR], side.attrs[verbs.StateRTS]
			side.mu.Unlock()
			if got := (terms{rts.RetryCount, rts.RNRRetryCount, rts.AckTimeout, rts.InitiatorDepth, rtr.ResponderResources}); got != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
			if rtr.RNRTimer != rdma.RNRTimer || rtr.Mask&verbs.AttrRNRTimer == 0 || rtr.Path.TrafficClass != 104 {
				t.Errorf("RTR has %+v", rtr)
			}
		}
	})
}

func TestDisconnectionOvertakesTheData(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		late := &tap{lag: 200 * time.Millisecond}
		l := w.AddHost(simnet.Profile{}, late.install).ListenOn(t, netip.MustParseAddrPort("0.0.0.0:1"))
		a := w.Client.MustDial(t, netip.MustParseAddrPort("192.0.2.3:1"))
		Write(t, a, Pattern()[:5000])
		Pass(0)
		a.Link.Reset()
		Pass(2 * time.Second)
		b := Accept(t, l)
		Check(t, Read(b, Pattern()[:5000]))
		WantError(t, ReadError(b), syscall.ECONNRESET)
	})
}
