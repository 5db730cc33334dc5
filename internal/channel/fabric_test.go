//go:build linux

package channel

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/stream"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/quota"
)

// A host is one end of a simulated fabric.
type host struct {
	driver  *simnet.Device
	engine  *rdma.Engine
	quota   *quota.Group
	regions region.Registry
}

// A rig is an owner and a holder on a simulated fabric, with a simulated clock.
type rig struct {
	*testing.T
	network       *simnet.Network
	owner, holder *host
	listener      *rdma.Listener
	region        *region.Region // the owner's, filled with ones
}

const rigRegionSize = 1 << 20

func simulate(t *testing.T, owner, holder simnet.Profile, body func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, network: simnet.NewNetwork(1)}
		t.Cleanup(func() { r.network.Close() })
		r.owner, r.holder = r.attachHost("192.0.2.1", owner), r.attachHost("192.0.2.2", holder)
		r.listener = r.owner.engine.Listen([]rdma.Protocol{native.Protocol{}}, netip.AddrPortFrom(r.owner.driver.Addr(), 0), rdma.ListenOptions{Tenant: r.owner.quota, IWARP: true})
		t.Cleanup(r.listener.Close)
		r.region = r.newRegion(r.owner)
		copy(r.region.Bytes(), bytes.Repeat([]byte{1}, rigRegionSize))
		body(r)
	})
}

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) attachHost(address string, profile simnet.Profile) *host {
	driver, err := r.network.Attach(netip.MustParseAddr(address), profile)
	r.check(err)
	h := &host{driver: driver, quota: quota.NewRoot()}
	r.check(h.quota.Register("shm", quota.SharedBytes))
	h.engine = rdma.New(rdma.Config{
		Driver: driver, CQSize: 1024, RetryCount: 7, RNRRetryCount: 7, AckTimeout: 2 * time.Second,
		PeerTimeout: time.Minute, Quota: h.quota, Report: func(report.Event) {},
	})
	r.Cleanup(func() {
		if pinned := h.registrations(); pinned != 0 {
			r.Errorf("%s is left with %d registrations", address, pinned)
		}
	})
	r.Cleanup(h.engine.Close)
	return h
}

func (h *host) registrations() (n int64) {
	for _, u := range h.quota.Usage() {
		if u.Resource == quota.MR {
			n += u.Use
		}
	}
	return n
}

func (r *rig) newRegion(h *host) *region.Region {
	made, err := h.regions.New(rigRegionSize, region.ReadWrite, h.quota)
	r.check(err)
	r.Cleanup(func() { _ = made.Close() })
	return made
}

// connect returns the holder's end of a new channel.
func (r *rig) connect() *Channel {
	open := func(h *host, l link.Link) (*Channel, error) {
		cfg := testConfig()
		cfg.Bare, cfg.Regions, cfg.RequireDirect = stream.New(l, stream.Config{Linger: 5 * time.Second}), &h.regions, true
		r.Cleanup(func() { _ = cfg.Bare.Close() })
		return New(r.Context(), cfg.Bare, cfg)
	}
	accepted := make(chan error)
	go func() {
		_, err := open(r.owner, (<-r.listener.Accepted()).Link)
		accepted <- err
	}()
	l, _, err := r.holder.engine.Dial(r.Context(), native.Protocol{}, r.listener.Addr(), rdma.DialOptions{Tenant: r.holder.quota, IWARP: true})
	r.check(err)
	c, err := open(r.holder, l)
	r.check(errors.Join(err, <-accepted))
	return c
}

func (r *rig) tryAttach(c *Channel, rights region.Rights) (remote.Part, error) {
	handle, err := r.region.Handle(rights)
	r.check(err)
	return c.Attach(r.Context(), handle)
}

func (r *rig) attach(c *Channel, rights region.Rights) remote.Part {
	held, err := r.tryAttach(c, rights)
	r.check(err)
	return held
}

func read(ctx context.Context, held remote.Part, p []byte) error {
	return remote.Transfer(ctx, held, link.Read, []remote.Range{{Offset: 0, Bytes: p}})
}

func all(p []byte, value byte) bool { return bytes.Count(p, []byte{value}) == len(p) }

func TestReadsBeyondTheDepthQueue(t *testing.T) {
	shallow := simnet.Profile{ResponderResources: 1, InitiatorDepth: 1}
	for name, profiles := range map[string][2]simnet.Profile{
		"shallow owner": {shallow, {}}, "shallow holder": {{}, shallow}, "iWARP": {{IWARP: true}, {IWARP: true}},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, profiles[0], profiles[1], func(r *rig) {
				held := r.attach(r.connect(), region.ReadOnly)
				r.network.SetFaults(simnet.Faults{Delay: time.Millisecond})
				var readers sync.WaitGroup
				for range 2 * remote.Depth {
					readers.Go(func() {
						p := make([]byte, 3000)
						if err := read(r.Context(), held, p); err != nil || !all(p, 1) {
							r.Errorf("a read gives %v, or the wrong bytes", err)
						}
					})
				}
				readers.Wait()
			})
		})
	}
}

func TestTimedOutReadLeavesItsBuffer(t *testing.T) {
	simulate(t, simnet.Profile{}, simnet.Profile{}, func(r *rig) {
		held := r.attach(r.connect(), region.ReadOnly)
		r.network.SetFaults(simnet.Faults{Delay: 500 * time.Millisecond})
		timed := func(p []byte) (time.Duration, error) {
			ctx, cancel := context.WithTimeout(r.Context(), 50*time.Millisecond)
			defer cancel()
			start := time.Now()
			err := read(ctx, held, p)
			took := time.Since(start)
			clear(p)
			time.Sleep(10 * time.Second)
			if !all(p, 0) {
				r.Error("the buffer changed after the call had returned")
			}
			return took, err
		}
		if took, err := timed(make([]byte, 100_000)); !errors.Is(err, context.DeadlineExceeded) || took != 50*time.Millisecond {
			r.Errorf("a read into a slice gives %v after %v", err, took)
		}
		if took, err := timed(r.newRegion(r.holder).Bytes()[:4096]); err != nil || took < time.Second {
			r.Errorf("a read into a region gives %v after %v, and so did not wait for the device", err, took)
		}
		r.check(read(r.Context(), held, make([]byte, 8)))
	})
}

func TestSilentOwnerEndsReadsInPlace(t *testing.T) {
	simulate(t, simnet.Profile{}, simnet.Profile{}, func(r *rig) {
		held, local := r.attach(r.connect(), region.ReadOnly), r.newRegion(r.holder)
		r.network.Blackhole(r.owner.driver.Addr(), true)
		done := make(chan error)
		p := local.Bytes()
		go func() { done <- read(r.Context(), held, p) }()
		synctest.Wait()
		r.check(local.Close())
		p[0] = 1 // the read keeps the memory mapped
		if err := <-done; !errors.Is(err, syscall.ETIMEDOUT) {
			r.Errorf("the read gives %v", err)
		}
	})
}

func TestNoAtomics(t *testing.T) {
	for _, profiles := range [][2]simnet.Profile{{{NoAtomics: true}, {}}, {{}, {NoAtomics: true}}} {
		simulate(t, profiles[0], profiles[1], func(r *rig) {
			held := r.attach(r.connect(), region.ReadWrite)
			if _, err := held.Atomic(r.Context(), region.Access{Verb: link.FetchAdd}); !errors.Is(err, errors.ErrUnsupported) {
				r.Errorf("FetchAdd gives %v", err)
			}
			r.check(read(r.Context(), held, make([]byte, 8)))
		})
	}
}

func TestDeviceEnforcesReadOnly(t *testing.T) {
	simulate(t, simnet.Profile{}, simnet.Profile{}, func(r *rig) {
		honest, faulty := r.attach(r.connect(), region.ReadWrite), r.attach(r.connect(), region.ReadOnly)
		faulty.Rights = region.ReadWrite
		if err := remote.Transfer(r.Context(), faulty, link.Write, []remote.Range{{Offset: 0, Bytes: []byte{2}}}); err == nil || !all(r.region.Bytes(), 1) {
			r.Errorf("a write with a read-only key gives %v", err)
		}
		r.check(read(r.Context(), honest, make([]byte, 8)))
	})
}

func TestOneRegistrationServesAllPeers(t *testing.T) {
	simulate(t, simnet.Profile{}, simnet.Profile{}, func(r *rig) {
		channels := []*Channel{r.connect(), r.connect(), r.connect()}
		before := r.owner.registrations()

		r.owner.driver.FailAllocation(1, syscall.ENOMEM, softroce.MR)
		if _, err := r.tryAttach(channels[0], region.ReadOnly); err == nil || !strings.Contains(err.Error(), "owner says") {
			r.Errorf("when the owner cannot pin, Attach gives %v", err)
		}
		for _, c := range channels {
			r.check(read(r.Context(), r.attach(c, region.ReadOnly), make([]byte, 8)))
		}
		if added := r.owner.registrations() - before; added != 1 {
			r.Errorf("three peers cost %d registrations", added)
		}
		r.check(r.region.Revoke())
		if added := r.owner.registrations() - before; added != 0 {
			r.Errorf("%d registrations outlive Revoke", added)
		}
	})
}
