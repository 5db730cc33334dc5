package rdma_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

func TestGrowthLeavesRoomForConnections(t *testing.T) {
	const limit = 8 << 20
	for _, test := range []struct {
		size, windows, pinned int64
		want                  bool
	}{
		{1 << 20, 2 << 20, 3 << 20, true},
		{1 << 20, 3 << 20, 3 << 20, false},
		{1 << 20, 1 << 20, 7 << 20, false},
	} {
		if got := rdma.MayGrow(test.size, test.windows, test.pinned, limit); got != test.want {
			t.Errorf("%+v: got %v", test, got)
		}
	}
}

func TestAckTimeoutCode(t *testing.T) {
	for d, want := range map[time.Duration]uint8{
		0: 1, 67 * time.Millisecond: 14, 537 * time.Millisecond: 17, 600 * time.Millisecond: 18, 1000 * time.Hour: 31,
	} {
		if got := rdma.AckTimeoutCode(d); got != want {
			t.Errorf("%v has code %d, want %d", d, got, want)
		}
	}
}

func TestInlineStepsDown(t *testing.T) {
	for _, test := range []struct {
		profile simnet.Profile
		want    int
	}{
		{simnet.Profile{}, 128},
		{simnet.Profile{MaxInline: 64}, 64},
		{simnet.Profile{MaxInline: 60, TrimInline: true}, 60},
		{simnet.Profile{MaxInline: simnet.None}, 0},
	} {
		Simulate(t, Both(test.profile), func(t *testing.T, w *World) {
			a, b := w.Pair()
			if rdma.EndpointOf(a.Link).Inline() != test.want {
				t.Errorf("inline size %d, want %d", rdma.EndpointOf(a.Link).Inline(), test.want)
			}
			for n := 1; n < 260; n++ {
				Transfer(t, a, b, n)
			}
		})
	}
}

func TestEndsAgree(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		a, b := w.Pair()
		c, _ := w.Pair()
		if a.Link.Info().Identity != b.Link.Info().Identity || a.Link.Info().Identity == c.Link.Info().Identity {
			t.Errorf("identities %x and %x, and %x on another link", a.Link.Info().Identity, b.Link.Info().Identity, c.Link.Info().Identity)
		}
		if a.LocalAddr().String() != b.RemoteAddr().String() || a.RemoteAddr().String() != w.Listener.Addr().String() ||
			b.LocalAddr().String() != w.Listener.Addr().String() {
			t.Errorf("dialer %v to %v, acceptor %v to %v", a.LocalAddr(), a.RemoteAddr(), b.LocalAddr(), b.RemoteAddr())
		}
		if a.Link.Info().Device != softroce.DeviceName {
			t.Errorf("device %q", a.Link.Info().Device)
		}
	})
}

func TestResetComesAfterTheData(t *testing.T) {
	for _, withhold := range []bool{false, true} {
		EachProfile(t, func(t *testing.T, w *World) {
			a, b := w.Pair()
			w.Server.Driver.WithholdFlushes(withhold)
			Write(t, a, Pattern()[:5000])
			Pass(0)
			a.Link.Reset()
			Pass(2 * rdma.FlushWait)
			Check(t, Read(b, Pattern()[:5000]))
			WantError(t, ReadError(b), syscall.ECONNRESET, "soft0 port 1", w.Client.Addr.String(), "without closing")
			_, err := b.Write([]byte{1})
			WantError(t, err, syscall.ECONNRESET)
			if n := len(w.Server.Events(report.EventConnFailed)); n != 1 {
				t.Errorf("%d failures are reported", n)
			}
		})
	}
}
