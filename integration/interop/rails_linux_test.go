package interop

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/simnet"
)

// The addresses of a server's and of a client's two software devices.
var railAddrs = [2][2]string{{"127.0.1.2", "127.0.2.2"}, {"127.0.1.3", "127.0.2.3"}}

// A railPair is a client and a listening server on the software device.
type railPair struct {
	b              *testing.B
	server, client *verbline.Node
	listener       net.Listener
}

func newRailPair(b *testing.B, rails int, paths ...verbline.Path) *railPair {
	var nodes [2]*verbline.Node
	for i, addrs := range railAddrs {
		node, err := verbline.Open(verbline.Config{Paths: paths, SoftRoCE: netip.MustParseAddr(addrs[0]), Rails: addrs[1:rails], FallbackDelay: time.Minute})
		check(b, err)
		nodes[i] = node
	}
	l, err := (&verbline.ListenConfig{Node: nodes[0]}).Listen(b.Context(), "tcp", railAddrs[0][0]+":0")
	check(b, err)
	return &railPair{b, nodes[0], nodes[1], l}
}

func (p *railPair) close() { check(p.b, errors.Join(p.client.Close(), p.server.Close())) }

func (p *railPair) connect() (dialed, accepted net.Conn) {
	dialed, err := (&verbline.Dialer{Node: p.client}).Dial("tcp", p.listener.Addr().String())
	check(p.b, err)
	accepted, err = p.listener.Accept()
	check(p.b, err)
	return dialed, accepted
}

// BenchmarkReadsOverRails reads 16 MiB at a time from a server, each of whose rails sends 400 Mbit/s.
func BenchmarkReadsOverRails(b *testing.B) {
	check(b, run("tc qdisc add dev lo root handle 1: htb"))
	b.Cleanup(func() { check(b, run("tc qdisc del dev lo root")) })
	for i, addr := range railAddrs[0] {
		check(b, run(fmt.Sprintf("tc class add dev lo parent 1: classid 1:%d htb rate 400mbit burst 128k cburst 128k quantum 65536", i+1),
			fmt.Sprintf("tc filter add dev lo parent 1: protocol ip u32 match ip src %s flowid 1:%d", addr, i+1)))
	}
	for rails := 1; rails <= 2; rails++ {
		b.Run(fmt.Sprint("rails=", rails), func(b *testing.B) {
			const size = 16 << 20
			p := newRailPair(b, rails, verbline.PathRDMA)
			defer p.close()
			dialed, accepted := p.connect()
			var owner *verbline.Channel
			var owning sync.WaitGroup
			owning.Go(func() { owner, _ = p.server.NewChannel(b.Context(), accepted, verbline.ChannelConfig{}) }) // the holder fails with it
			holder, err := p.client.NewChannel(b.Context(), dialed, verbline.ChannelConfig{})
			owning.Wait()
			check(b, err)
			defer owner.Close()
			theirs, err := p.server.NewRegion(size, verbline.ReadWrite)
			check(b, err)
			defer theirs.Close()
			ours, err := p.client.NewRegion(size, verbline.ReadWrite)
			check(b, err)
			defer ours.Close()
			handle, err := theirs.Handle(verbline.ReadOnly)
			check(b, err)
			remote, err := holder.Attach(b.Context(), handle)
			check(b, err)
			b.SetBytes(size)
			for b.Loop() {
				check(b, remote.Read(b.Context(), ours.Bytes(), 0))
			}
		})
	}
}

// pause returns how long after cut it takes until each of count connections has made a call.
func (p *railPair) pause(count int, cut func()) time.Duration {
	conns := make([]net.Conn, count)
	for i := range conns {
		dialed, accepted := p.connect()
		go func() {
			_, _ = io.CopyBuffer(struct{ io.Writer }{accepted}, struct{ io.Reader }{accepted}, make([]byte, 64))
		}()
		conns[i] = dialed
	}
	callAll := func() {
		var calling sync.WaitGroup
		for _, c := range conns {
			calling.Go(func() {
				if err := conntest.Call(c, conntest.Pattern(1, 64), make([]byte, 64)); err != nil {
					p.b.Error(err)
				}
			})
		}
		calling.Wait()
	}
	callAll()
	cut()
	began := time.Now()
	callAll()
	return time.Since(began)
}

// BenchmarkPause reports the longest pause of 64-byte calls after each kind of failure.
func BenchmarkPause(b *testing.B) {
	both := []verbline.Path{verbline.PathRDMA, verbline.PathTCP}
	drop := func(b *testing.B, match string) {
		check(b, run("nft add table ip cut", "nft add chain ip cut in { type filter hook input priority 0 ; }", "nft add rule ip cut in "+match+" drop"))
	}
	measure := func(name string, once func(*testing.B) time.Duration) {
		b.Run(name, func(b *testing.B) {
			var longest time.Duration
			for b.Loop() {
				longest = max(longest, once(b))
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(longest.Seconds()*1e3, "ms")
		})
	}
	for _, count := range []int{1, 1000} {
		measure(fmt.Sprint("RoCE cut/conns=", count), func(b *testing.B) time.Duration {
			p := newRailPair(b, 1, both...)
			defer p.close()
			defer func() { check(b, run("nft delete table ip cut")) }()
			return p.pause(count, func() { drop(b, "udp dport 4791") })
		})
	}
	measure("15 s of silence", func(b *testing.B) time.Duration {
		p := newRailPair(b, 1, both...)
		defer p.close()
		return p.pause(1, func() {
			drop(b, "iif lo")
			time.AfterFunc(15*time.Second, func() { _ = run("nft delete table ip cut") }) // the call fails if this does
		})
	})
	// Only a device on the network in memory has a port that can go down.
	measure("port event", func(b *testing.B) time.Duration {
		network := simnet.NewNetwork(1)
		defer network.Close()
		var devices []*simnet.Device
		for _, addrs := range railAddrs {
			for i, addr := range addrs {
				device, err := network.Attach(netip.MustParseAddr(addr), simnet.Profile{Name: fmt.Sprint("soft", i)})
				check(b, err)
				device.StandIn()
				devices = append(devices, device)
			}
		}
		p := newRailPair(b, 2, both...)
		defer p.close()
		return p.pause(1, func() { devices[2].SetPort(false) })
	})
}
