package cqpool_test

import (
	"errors"
	"net/netip"
	"testing"
	"testing/synctest"

	"github.com/verbline/verbline/internal/cqpool"
	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/watch"
)

const depth = 100

var errCQ = errors.New("CQ_ERR")

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// A rig is a pool and a watcher on the software device, joined as the RDMA path joins them.
type rig struct {
	driver *simnet.Device
	pool   *cqpool.Pool
	pd     verbs.PD
	buffer verbs.Buffer
}

func newRig(t *testing.T, profile simnet.Profile) *rig {
	network := simnet.NewNetwork(1)
	driver := must(network.Attach(netip.MustParseAddr("192.0.2.1"), profile))
	device := must(driver.Open(softroce.DeviceName))
	r := &rig{driver: driver, pool: cqpool.New(device, cqpool.Config{Size: 2 * depth, MaxShards: 1}), pd: must(device.AllocPD())}
	segment := must(pool.Private(4096))
	mr := must(r.pd.RegisterMR(segment.Bytes(), verbs.LocalWrite))
	r.buffer = verbs.Buffer{Addr: mr.Addr(), Length: 64, LKey: mr.LKey()}

	var watcher watch.Watcher
	must(watcher.Add(device, func() bool {
		event, ok, _ := device.NextEvent()
		if ok && event.Type == verbs.CQError {
			r.pool.Fail(event.CQ, errCQ)
		}
		return ok
	}))
	t.Cleanup(func() {
		watcher.Close()
		if err := errors.Join(r.pool.Close(), mr.Close(), segment.Close(), r.pd.Close(), device.Close()); err != nil {
			t.Error(err)
		}
		if live := driver.Live(); live != (simnet.Objects{}) {
			t.Errorf("left open: %+v", live)
		}
		network.Close()
	})
	return r
}

// A user is a queue pair with all its receives posted.
type user struct {
	slot *cqpool.Slot
	qp   verbs.QP
	next uint64 // the number of completions that came in order
	err  error
}

func (u *user) Complete(batch []verbs.Completion) {
	for _, c := range batch {
		if c.ID != u.next || c.QP != u.qp.Number() {
			u.err = errors.New("a completion is out of order, or another's")
		}
		u.next++
	}
}

func (u *user) Fail(err error) { u.err = err }

func (r *rig) open(count int) []*user {
	receives := make([]verbs.RecvRequest, depth)
	for i := range receives {
		receives[i] = verbs.RecvRequest{ID: uint64(i), Local: r.buffer}
	}
	users := make([]*user, count)
	for i := range users {
		u := new(user)
		u.slot = must(r.pool.Reserve(depth, u))
		u.qp = must(r.pd.CreateQP(verbs.QPConfig{CQ: u.slot.CQ(), SendDepth: 1, RecvDepth: depth}))
		u.slot.Attach(u.qp.Number())
		check(u.qp.Modify(&verbs.QPAttr{
			Mask: verbs.AttrState | verbs.AttrAccess | verbs.AttrPKeyIndex | verbs.AttrPort, State: verbs.StateInit, Port: 1,
		}))
		must(u.qp.PostRecv(receives))
		users[i] = u
	}
	return users
}

func (u *user) flush() {
	check(u.qp.Modify(&verbs.QPAttr{Mask: verbs.AttrState, State: verbs.StateError}))
}

func (u *user) close() {
	check(u.qp.Close())
	u.slot.Release()
}

func TestWorstCaseFlushesFitOnTheSoftwareDevice(t *testing.T) {
	for _, noResize := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, simnet.Profile{MaxCQEntries: 8 * depth, NoResize: noResize})
			for range 3 {
				for _, u := range r.open(50) {
					u.flush()
					u.close() // mostly before the poller has seen the flushes
				}
				users := r.open(50)
				for _, u := range users {
					u.flush()
				}
				synctest.Wait()
				for _, u := range users {
					if u.next != depth || u.err != nil {
						t.Errorf("%d of %d flushes arrived: %v", u.next, depth, u.err)
					}
					u.close()
				}
			}
			if s := r.pool.Stats(); (s.Resizes == 0) != noResize || s.CQs != len(r.driver.CQs()) {
				t.Errorf("NoResize %v: %+v, and the device has %d CQs", noResize, s, len(r.driver.CQs()))
			}
		})
	}
}

func TestCQErrorReachesItsSlotsThroughTheWatcher(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, simnet.Profile{NoResize: true})
		users := r.open(4)
		broken := users[0].slot.CQ()
		r.driver.Inject(verbs.AsyncEvent{Type: verbs.CQError, CQ: broken})
		synctest.Wait()
		for i, u := range users {
			if (u.err != nil) != (i < 2) {
				t.Errorf("user %d: %v", i, u.err)
			}
			u.close()
		}
		if cqs := r.driver.CQs(); len(cqs) != 1 || cqs[0] == broken {
			t.Errorf("%d CQs are left, want the healthy one", len(cqs))
		}
	})
}

// The rig's cleanup does the checking.
func TestCloseFreesEverythingOnALostDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, simnet.Profile{NoResize: true})
		users := r.open(40)
		r.driver.Inject(verbs.AsyncEvent{Type: verbs.DeviceFatal})
		r.driver.Remove()
		synctest.Wait()
		for _, u := range users {
			check(u.qp.Close())
		}
	})
}
