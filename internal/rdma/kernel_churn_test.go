//go:build kernel

package rdma_test

import (
	"errors"
	"fmt"
	"runtime"
	"runtime/pprof"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/testkit/guest"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/verbs"
)

// The fixed types hide a driver's ability to resize completion queues.
type (
	fixedDriver  struct{ verbs.Driver }
	fixedDevice  struct{ verbs.Device }
	fixedChannel struct{ verbs.CompChannel }
	fixedPD      struct{ verbs.PD }
	fixedCQ      struct{ verbs.CQ }
)

func (d fixedDriver) Open(name string) (verbs.Device, error) {
	device, err := d.Driver.Open(name)
	return fixedDevice{device}, err
}

func (d fixedDevice) AllocPD() (verbs.PD, error) {
	pd, err := d.Device.AllocPD()
	return fixedPD{pd}, err
}

func (d fixedDevice) CreateCompChannel() (verbs.CompChannel, error) {
	channel, err := d.Device.CreateCompChannel()
	return fixedChannel{channel}, err
}

func (d fixedDevice) CreateCQ(size int, channel verbs.CompChannel, vector int) (verbs.CQ, error) {
	cq, err := d.Device.CreateCQ(size, channel.(fixedChannel).CompChannel, vector)
	return fixedCQ{cq}, err
}

func (c fixedChannel) Watch(notified func(verbs.CQ) bool) error {
	return c.CompChannel.Watch(func(cq verbs.CQ) bool { return notified(fixedCQ{cq}) })
}

func (p fixedPD) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	config.CQ = config.CQ.(fixedCQ).CQ
	return p.PD.CreateQP(config)
}

func (fixedCQ) Resize(int) error { return errors.ErrUnsupported }

func TestKernelConformance(t *testing.T) {
	if !guest.Long() {
		t.Skip("the root package runs the same suite on this driver")
	}
	n := kernelNode(t)
	Conform(t, n, n.ListenAnywhere(t))
}

func TestKernelChurn(t *testing.T) {
	role, rounds := sinkRole(t), 2
	if guest.Long() {
		rounds = 10
	}
	_, addr := startSink(t, role)
	for _, resize := range []bool{true, false} {
		t.Run(fmt.Sprint("resize ", resize), func(t *testing.T) {
			n := kernelNode(t, func(c *rdma.Config) {
				if !resize {
					c.Driver = fixedDriver{c.Driver}
				}
			})
			var first footprint
			var peakCQs int
			threads := pprof.Lookup("threadcreate").Count()
			for round := range rounds {
				began := time.Now()
				ends, errs := storm(t, n, addr, 500)
				Check(t, errors.Join(errs...))
				open := measure(t, n)
				closeAll(t, ends)
				t.Logf("round %d took %v, with %v", round, time.Since(began), open)
				if round == 0 {
					first, peakCQs = measure(t, n), open["CQs"]
					// Empty queues go after a grace period, which a slow round may outlast.
					first["CQs"], first["cq"], first["descriptors"] = open["CQs"], open["cq"], open["descriptors"]
					first["goroutines"] = open["goroutines"]
				}
				settle(t, n, first)
				if first["qp"] > open["qp"]-500 || open["descriptors"] > 50 || open["goroutines"] > 50 {
					t.Fatalf("round %d: %v with connections, and %v without", round, open, first)
				}
			}
			if pollers := runtime.GOMAXPROCS(0); resize && peakCQs > 2*pollers || !resize && peakCQs < 500*80/2048 {
				t.Errorf("500 connections use %d completion queues", peakCQs)
			}
			if more := pprof.Lookup("threadcreate").Count() - threads; more > 2*rdma.MaxSlowCalls+2*runtime.GOMAXPROCS(0) {
				t.Errorf("%d threads were started", more)
			}
		})
	}
}

// TestKernelIdleCost only reports: an emulated processor's time is no measure.
func TestKernelIdleCost(t *testing.T) {
	role := sinkRole(t)
	if !guest.Long() {
		t.Skip("it idles for a peer timeout")
	}
	_, addr := startSink(t, role)
	n := kernelNode(t, func(c *rdma.Config) { c.PeerTimeout = PeerTimeout })
	ends, errs := storm(t, n, addr, 1000)
	Check(t, errors.Join(errs...))
	cpu := func() time.Duration {
		var usage syscall.Rusage
		Check(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before, calls := cpu(), n.DeviceStats().DriverCalls
	time.Sleep(PeerTimeout + time.Second)
	t.Logf("1,000 idle connections: %v of CPU and %d driver calls in %v", cpu()-before, n.DeviceStats().DriverCalls-calls, PeerTimeout+time.Second)
	if open := n.DeviceStats(); open.QPs != 1000 || open.PinnedBytes > 1000*32<<10 {
		t.Errorf("after idling: %+v", open)
	}
	closeAll(t, ends)
}
