package interop

import (
	"bytes"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// In each round of rping the client offers text, which the server READs, and
// then a buffer, into which the server WRITEs it back. The server answers each
// offer with a message whose content means nothing.
const (
	pings    = 10
	pingSize = 65535 // rping's largest
)

// rpingScript runs rping, and forgives one failure. Before rdma-core's commit
// f3ae6534a, rping closes its event channel on the way out while another thread may be
// about to read it. That thread then ends the process with status 255, although all went well.
const rpingScript = `said=$(mktemp); rping %s 2>&1 | tee $said || ` +
	`{ grep -q 'rdma_get_cm_event: Bad file descriptor' $said && ! grep -q failed $said; }`

func (g *guest) startRping(t *testing.T, format string, args ...any) *job {
	t.Helper()
	return g.start(t, rpingScript, fmt.Sprintf(format, args...))
}

func pingClient(p *peer) {
	ping, pong := p.mem[dataAt:][:pingSize], p.mem[dataAt+pingSize:][:pingSize]
	for round := range pings {
		copy(ping[:pingSize-1], strings.Repeat(fmt.Sprintf("round %d ", round), pingSize))
		p.offer(dataAt, pingSize)
		p.receive()
		p.offer(dataAt+pingSize, pingSize)
		p.receive()
		if !bytes.Equal(ping, pong) {
			need(fmt.Errorf("round %d came back as %.40q", round, pong))
		}
	}
	p.hangUp(true)
}

func pingServer(p *peer) {
	for round := range pings {
		p.transfer(verbs.Read, dataAt, p.receive())
		if !bytes.HasPrefix(p.mem[dataAt:], fmt.Appendf(nil, "rdma-ping-%d: ", round)) {
			need(fmt.Errorf("round %d reads %.40q", round, p.mem[dataAt:]))
		}
		p.offer(0, 0)
		p.transfer(verbs.Write, dataAt, p.receive())
		p.offer(0, 0)
	}
	p.hangUp(false)
}

// startDevice also checks, at the end, that the device took every packet for sound.
func startDevice(t *testing.T, addr netip.Addr) *softroce.Driver {
	driver, err := softroce.New(addr)
	check(t, err)
	t.Cleanup(func() {
		if c := driver.Counters(); c["malformed_pkts"]+c["icrc_err"] > 0 || t.Failed() {
			t.Errorf("counters on %v: %v", addr, c)
		}
		driver.Close()
	})
	return driver
}

func testRping(t *testing.T, g *guest) {
	var packets capture
	g.record(&packets)
	for i, family := range []struct {
		name        string
		host, guest netip.Addr
	}{{"IPv4", hostAddr, guestAddr}, {"IPv6", hostAddr6, guestAddr6}} {
		port := uint16(7174 + i)
		t.Run(family.name+" client", func(t *testing.T) {
			var rping *job
			check(t, attempt(startDevice(t, family.host), func(p *peer) {
				p.accept(netip.AddrPortFrom(family.host, port), func() {
					rping = g.startRping(t, "-c -V -a %v -p %d -C %d -S %d", family.host, port, pings, pingSize)
					p.dependOn(rping)
				})
				pingServer(p)
			}))
			rping.wait()
		})
		t.Run(family.name+" server", func(t *testing.T) {
			rping := g.startRping(t, "-s -a %v -p %d -S %d", family.guest, port, pingSize)
			g.awaitListener(t, port)
			check(t, attempt(startDevice(t, family.host), func(p *peer) {
				p.dependOn(rping)
				p.dial(netip.AddrPortFrom(family.guest, port))
				pingClient(p)
			}))
			rping.wait()
		})
	}
	t.Run("no listener in the guest", func(t *testing.T) {
		check(t, attempt(startDevice(t, hostAddr), func(p *peer) {
			p.request(netip.AddrPortFrom(guestAddr, 1))
			if reason := p.event(verbs.Rejected).Status; reason != verbs.RejectNoListener {
				t.Errorf("rejected for reason %d", reason)
			}
		}))
	})
	t.Run("no listener here", func(t *testing.T) {
		// Only a device that is in use answers.
		check(t, attempt(startDevice(t, hostAddr), func(*peer) {
			g.start(t, "rping -c -a %v -p 1 -C 1", hostAddr).await("RDMA_CM_EVENT_REJECTED, error 8")
		}))
	})
	g.record(nil)
	t.Run("tshark", func(t *testing.T) {
		packets.decode(t, "ConnectRequest", "ConnectReply", "ReadyToUse", "ConnectReject", "DisconnectRequest", "DisconnectReply",
			"RC Send Only", "RC RDMA Write First", "RC RDMA Read Request", "RC RDMA Read Response Middle", "RC Acknowledge")
	})
}
