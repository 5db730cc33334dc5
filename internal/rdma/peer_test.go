package rdma_test

import (
	"errors"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
)

func TestRestartedPeerEndsAllItsConnections(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		var ends []End
		for range 20 {
			a, _ := w.Pair()
			ends = append(ends, a)
		}
		other := w.AddHost(simnet.Profile{}).ListenAnywhere(t)
		c, d := w.Client.MustDial(t, other.Addr()), Accept(t, other)
		Pass(3 * time.Second)

		Check(t, w.Server.Driver.Close()) // as when it is killed
		driver, err := w.Network.Attach(w.Server.Addr, simnet.Profile{})
		Check(t, err)
		l := NewHost(t, driver).ListenOn(t, w.Listener.Addr())
		a, b := w.Client.MustDial(t, l.Addr()), Accept(t, l)
		Pass(500 * time.Millisecond)
		for _, e := range ends {
			_, err := e.Link.Peek()
			WantError(t, err, syscall.ECONNRESET)
		}
		Exchange(t, a, b)
		Exchange(t, c, d)
	})
}

func TestWriterSeesEPIPEWhenTheDisconnectionComesFirst(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		late := &tap{lag: 200 * time.Millisecond}
		l := w.AddHost(simnet.Profile{}, late.install).ListenAnywhere(t)
		a, b := w.Client.MustDial(t, l.Addr()), Accept(t, l)
		Pass(time.Second)
		_, err := b.Link.Reserve(1)
		Check(t, err)
		Write(t, a, []byte("last"))
		Check(t, a.Close())
		Pass(0) // the disconnection is known, and the Close frame is not
		Check(t, b.Link.Commit(1, false))
		Pass(time.Second)
		_, err = b.Link.Reserve(1)
		WantError(t, err, syscall.EPIPE)
		Check(t, Read(b, []byte("last")))
		WantError(t, ReadError(b), io.EOF)
	})
}

func TestUnusedEngineHoldsNothing(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		Pass(0)
		before := Goroutines(t)
		for range 2 {
			a, b := w.Pair()
			_, registration := Register(t, a, 4096, link.Sink)
			Check(t, errors.Join(a.Close(), b.Close()))
			if Pass(2 * rdma.IdleClose); w.Client.Driver.Live().Devices != 1 {
				t.Error("the device is closed under a registration")
			}
			Check(t, registration.Close())
			Pass(rdma.IdleClose)
			if live := w.Client.Driver.Live(); live != (simnet.Objects{}) || Goroutines(t) > before {
				t.Errorf("%+v are left, and %d goroutines where there were %d", live, Goroutines(t), before)
			}
			if w.Server.Driver.Live().Devices != 1 || len(w.Client.Events(report.EventDeviceDown)) > 0 {
				t.Error("a listener's device is closed, or the closing is reported as a failure")
			}
		}
	})
}
