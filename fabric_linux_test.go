package verbline_test

import (
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// simulatedNode returns a Node whose RDMA device is on network, and whose TCP is real.
func simulatedNode(t *testing.T, network *simnet.Network, profile simnet.Profile, config verbline.Config) (*verbline.Node, *simnet.Device) {
	device, err := network.Attach(loopback(), profile)
	if err != nil {
		t.Fatal(err)
	}
	config.SoftRoCE = device.StandIn()
	return openNode(t, config), device
}

func TestUnsetClassStaysUnset(t *testing.T) {
	unset := openNode(t, verbline.Config{}).Config()
	changed := openNode(t, verbline.Config{}).Config()
	*changed.TOS = 32
	for name, c := range map[string]struct {
		tos  *int
		want uint8
	}{
		"nil":                   {nil, 106},
		"from Node.Config":      {unset.TOS, 106},
		"twice from it":         {openNode(t, unset).Config().TOS, 106},
		"changed in place":      {changed.TOS, 32},
		"0":                     {new(0), 0},
		"0 through Node.Config": {openNode(t, verbline.Config{TOS: new(0)}).Config().TOS, 0},
	} {
		network, profile := simnet.NewNetwork(1), simnet.Profile{DefaultTOS: 106}
		server, device := simulatedNode(t, network, profile, verbline.Config{Paths: only(rdma)})
		client, _ := simulatedNode(t, network, profile, verbline.Config{Paths: only(rdma), TOS: c.tos})
		accepted := make(chan verbs.ID, 1)
		device.RewriteEvents(func(event *verbs.CMEvent) {
			if event.Type == verbs.ConnectRequest {
				accepted <- event.ID
			}
		})
		s := listenOn(t, server, "tcp", netip.AddrPortFrom(device.Addr(), 0).String())
		dial(t, verbline.Dialer{Node: client}, "tcp", s.address, rdma)
		if attr, err := (<-accepted).QPAttr(verbs.StateRTR); err != nil || attr.Path.TrafficClass != c.want {
			t.Errorf("TOS %s: the class is %d, want %d: %v", name, attr.Path.TrafficClass, c.want, err)
		}
	}
}

func TestIWARPOnlyOnRequest(t *testing.T) {
	for name, c := range map[string]struct {
		config verbline.Config
		want   verbline.Path
	}{
		"with TCP":    {verbline.Config{Paths: only(rdma, tcp)}, tcp},
		"by name":     {verbline.Config{Paths: only(rdma, tcp), IWARP: true, FallbackDelay: time.Minute}, rdma},
		"without TCP": {verbline.Config{Paths: only(rdma)}, rdma},
	} {
		t.Run(name, func(t *testing.T) {
			network := simnet.NewNetwork(1)
			server, far := simulatedNode(t, network, simnet.Adapters["irdma"], c.config)
			client, near := simulatedNode(t, network, simnet.Adapters["irdma"], c.config)
			s := listenOn(t, server, "tcp", netip.AddrPortFrom(far.Addr(), 0).String())
			exchange(t, dial(t, verbline.Dialer{Node: client}, "tcp", s.address, c.want), s.accept(t), []byte("hello"))
			if c.want == rdma {
				return
			}
			if sent := near.Counters()["sent_pkts"]; sent > 0 || far.Listeners() > 0 {
				t.Errorf("%d packets went to the TCP port, and %d IDs listen on it", sent, far.Listeners())
			}
			if err := s.listener.Paths()[0].Err; err == nil || !strings.Contains(err.Error(), "VERBLINE_PATHS=rdma") {
				t.Errorf("the listener says %v, which does not tell how to ask", err)
			}
		})
	}
}

func TestHostThatDropsRoCEIsWaitedForOnce(t *testing.T) {
	network := simnet.NewNetwork(1)
	client, device := simulatedNode(t, network, simnet.Profile{}, verbline.Config{Paths: only(rdma, tcp), FallbackDelay: time.Millisecond})
	host := loopback()
	network.Blackhole(host, true)
	plain, err := net.Listen("tcp", netip.AddrPortFrom(host, 0).String())
	if err != nil {
		t.Fatal(err)
	}
	defer plain.Close()
	resolved := make(chan verbs.ID, 100)
	device.RewriteEvents(func(event *verbs.CMEvent) {
		if event.Type == verbs.AddrResolved {
			resolved <- event.ID
		}
	})
	const dials = 50
	for range dials {
		dial(t, verbline.Dialer{Node: client}, "tcp", plain.Addr().String(), tcp)
	}
	if n := len(resolved); n == 0 || n > dials/5 { // one dial, and the probes
		t.Errorf("%d requests for %d dials", n, dials)
	}
}

func TestFreePortIsFreeForRDMAToo(t *testing.T) {
	for _, paths := range [][]verbline.Path{only(rdma), only(rdma, tcp)} {
		node, device := simulatedNode(t, simnet.NewNetwork(1), simnet.Profile{}, verbline.Config{Paths: paths})
		device.FailAllocation(1, syscall.EADDRINUSE, softroce.ID)
		s := listenOn(t, node, "tcp", device.Addr().String()+":0")
		if status := s.listener.Paths()[0]; !status.Live || device.FailAllocation(0, nil) {
			t.Errorf("with %v, the listener has %+v, or no port was taken", paths, status)
		}
	}
}
