package verbline_test

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/conntable"
	"github.com/verbline/verbline/internal/testkit/simnet"
)

// A twoRailHost is a Node with two devices on a simulated network.
type twoRailHost struct {
	*verbline.Node
	first, second *simnet.Device
}

func newTwoRailHost(t *testing.T, network *simnet.Network, listed bool) twoRailHost {
	var devices [2]*simnet.Device
	for i, name := range []string{"soft0", "soft1"} {
		var err error
		if devices[i], err = network.Attach(loopback(), simnet.Profile{Name: name}); err != nil {
			t.Fatal(err)
		}
	}
	config := verbline.Config{Paths: only(rdma), SoftRoCE: devices[0].StandIn()}
	if listed {
		config.Rails = []string{devices[1].StandIn().String()}
	}
	return twoRailHost{openNode(t, config), devices[0], devices[1]}
}

func onTwoRails(t *testing.T, dialerLists bool, test func(t *testing.T, client, server twoRailHost, connect func() (a, b net.Conn))) {
	synctest.Test(t, func(t *testing.T) {
		network := simnet.NewNetwork(1)
		t.Cleanup(network.Close)
		server, client := newTwoRailHost(t, network, true), newTwoRailHost(t, network, dialerLists)
		s := listenOn(t, server.Node, "tcp", netip.AddrPortFrom(server.first.Addr(), 0).String())
		test(t, client, server, func() (a, b net.Conn) {
			a, b = dial(t, verbline.Dialer{Node: client.Node}, "tcp", s.address, rdma), s.accept(t)
			exchange(t, b, a, []byte("hello"))
			return a, b
		})
	})
}

func wantDevice(t *testing.T, a, b net.Conn, want string) {
	t.Helper()
	exchange(t, a, b, []byte("still here"))
	exchange(t, b, a, []byte("so am I"))
	if near, far := a.(*verbline.Conn).Device(), b.(*verbline.Conn).Device(); near != want || far != want {
		t.Errorf("the ends are on %s and %s, want %s", near, far, want)
	}
}

func TestConnectionMovesToAListedRailAndBack(t *testing.T) {
	onTwoRails(t, true, func(t *testing.T, client, _ twoRailHost, connect func() (a, b net.Conn)) {
		a, b := connect()
		client.first.SetPort(false)
		began := time.Now()
		if wantDevice(t, a, b, "soft1"); time.Since(began) > 100*time.Millisecond {
			t.Errorf("the move took %v", time.Since(began))
		}
		if devices := client.Stats().Devices; len(devices) != 2 || devices[1].Name != "soft1" || devices[1].QPs == 0 {
			t.Errorf("the statistics have %+v", devices)
		}
		client.first.SetPort(true)
		time.Sleep(time.Minute)
		wantDevice(t, a, b, "soft0")

		tables, err := conntable.Read(os.Getpid()) // as verbline ss does
		listed := slices.ContainsFunc(tables, func(table conntable.Snapshot) bool {
			return slices.ContainsFunc(table.Entries, func(e conntable.Entry) bool { return e.Local == a.LocalAddr().String() && e.Moves == 2 })
		})
		if moves, events := a.(*verbline.Conn).Stats().Moves, client.Stats().Events[verbline.EventConnMoved]; moves != 2 || events != 2 || !listed {
			t.Errorf("two moves are counted as %d, with %d events, and the tables have %+v, %v", moves, events, tables, err)
		}
	})
}

func TestConnectionEndsWithItsQueuePairIfResumeIsOff(t *testing.T) {
	t.Setenv("VERBLINE_RESUME", "off")
	onTwoRails(t, true, func(t *testing.T, client, _ twoRailHost, connect func() (a, b net.Conn)) {
		a, _ := connect()
		client.first.SetPort(false)
		_, _ = a.Write([]byte("lost"))
		if _, err := a.Read(make([]byte, 1)); !errors.Is(err, syscall.ETIMEDOUT) {
			t.Errorf("the read gives %v", err)
		}
	})
}

func TestDialerKeepsToItsOwnRails(t *testing.T) {
	onTwoRails(t, false, func(t *testing.T, client, _ twoRailHost, connect func() (a, b net.Conn)) {
		a, b := connect()
		client.first.SetPort(false)
		time.Sleep(10 * time.Second)
		client.first.SetPort(true)
		if wantDevice(t, a, b, "soft0"); client.second.Counters()["sent_pkts"] != 0 {
			t.Error("a device that is not listed was used")
		}
	})
}

func TestStreamsSpreadOverTheRails(t *testing.T) {
	onTwoRails(t, true, func(t *testing.T, client, _ twoRailHost, connect func() (a, b net.Conn)) {
		var ends [4][2]net.Conn
		for i := range ends {
			ends[i][0], ends[i][1] = connect()
		}
		time.Sleep(time.Minute)
		for i, pair := range ends {
			wantDevice(t, pair[0], pair[1], []string{"soft0", "soft1"}[i%2])
		}

		moved := ends[1][0].(*verbline.Conn)
		client.second.SetPort(false)
		wantDevice(t, moved, ends[1][1], "soft0")
		client.second.SetPort(true)
		time.Sleep(time.Minute)
		wantDevice(t, moved, ends[1][1], "soft1")
	})
}

func TestAtomicBringsASpreadChannelBack(t *testing.T) {
	onTwoRails(t, true, func(t *testing.T, client, server twoRailHost, connect func() (a, b net.Conn)) {
		check := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		connect()
		a, b := connect()
		accepted := make(chan error)
		go func() {
			owner, err := server.NewChannel(t.Context(), b, verbline.ChannelConfig{})
			if err == nil {
				t.Cleanup(func() { _ = owner.Close() })
			}
			accepted <- err
		}()
		ch, err := client.NewChannel(t.Context(), a, verbline.ChannelConfig{})
		check(errors.Join(err, <-accepted))
		defer ch.Close()
		wantOn := func(want string) {
			t.Helper()
			if device := a.(*verbline.Conn).Device(); device != want {
				t.Errorf("the Channel is on %s, want %s", device, want)
			}
		}
		time.Sleep(time.Minute)
		wantOn("soft1")

		region, err := server.NewRegion(8, verbline.ReadWrite)
		check(err)
		defer region.Close()
		handle, err := region.Handle(verbline.ReadWrite)
		check(err)
		remote, err := ch.Attach(t.Context(), handle)
		check(err)
		_, err = remote.FetchAdd(t.Context(), 0, 1)
		check(err)
		wantOn("soft0")
	})
}
