//go:build linux

package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/bench"
	"github.com/verbline/verbline/internal/testkit/simnet"
	"github.com/verbline/verbline/internal/verbs"
)

// A cutPair is two Nodes with two rails each, on a network in memory, and TCP.
type cutPair struct {
	nodes   []*verbline.Node
	devices []*simnet.Device
	server  netip.Addr
}

// cutFabric returns a load whose links are cut at random under checked traffic.
func cutFabric(t *testing.T) ([]*verbline.Node, func() error) {
	network := simnet.NewNetwork(rand.Uint64())
	t.Cleanup(network.Close)
	p := new(cutPair)
	for range 2 {
		var addrs [2]netip.Addr
		for i := range addrs {
			device, err := network.Attach(bench.RandomLoopback(), simnet.Profile{Name: fmt.Sprint("soft", i)})
			if err != nil {
				t.Fatal(err)
			}
			p.devices, addrs[i] = append(p.devices, device), device.StandIn()
		}
		node, err := verbline.Open(verbline.Config{
			Paths: []verbline.Path{verbline.PathRDMA, verbline.PathTCP}, SoftRoCE: addrs[0], Rails: []string{addrs[1].String()},
			FallbackDelay: patience, PeerTimeout: patience,
		})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = node.Close() })
		p.nodes, p.server = append(p.nodes, node), addrs[0]
	}
	t.Cleanup(func() {
		moves := p.nodes[0].Stats().Events[verbline.EventConnMoved]
		if t.Logf("cut rdma: %d moves", moves); moves == 0 {
			t.Error("no connection moved")
		}
	})
	return p.nodes, p.once
}

func (p *cutPair) once() error {
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	l, err := (&verbline.ListenConfig{Node: p.nodes[1]}).Listen(ctx, "tcp", netip.AddrPortFrom(p.server, 0).String())
	if err != nil {
		return err
	}
	defer l.Close()
	var ends [3][2]net.Conn
	for i := range ends {
		if ends[i][0], err = (&verbline.Dialer{Node: p.nodes[0]}).DialContext(ctx, "tcp", l.Addr().String()); err != nil {
			return err
		}
		if ends[i][1], err = l.Accept(); err != nil {
			return err
		}
	}
	var errs [len(ends)]error
	var traffic, cutting sync.WaitGroup
	for i, pair := range ends {
		traffic.Go(func() {
			if i == 2 {
				errs[i] = p.readAndWrite(ctx, pair[0], pair[1])
			} else {
				errs[i] = echoPieces(ctx, pair[0], pair[1], i == 1, 50+rand.IntN(100))
			}
		})
	}
	cutting.Go(func() { p.cut(ctx) })
	traffic.Wait()
	cancel()
	cutting.Wait()
	return errors.Join(errs[:]...)
}

// cut stops a device's queue pairs, or takes some of the dialer's ports down, until ctx ends.
func (p *cutPair) cut(ctx context.Context) {
	pause := func(most time.Duration) {
		select {
		case <-time.After(rand.N(most)):
		case <-ctx.Done():
		}
	}
	for ; ctx.Err() == nil; pause(30 * time.Millisecond) {
		if device := p.devices[rand.IntN(len(p.devices))]; rand.IntN(3) > 0 {
			for _, qp := range device.QPs() {
				device.Inject(verbs.AsyncEvent{Type: verbs.QPFatal, QP: qp})
			}
			continue
		}
		down := p.devices[:1+rand.IntN(2)]
		for _, device := range down {
			device.SetPort(false)
		}
		pause(100 * time.Millisecond)
		for _, device := range down {
			device.SetPort(true)
		}
	}
}

// readAndWrite moves enough remote memory at a time for it to be striped.
func (p *cutPair) readAndWrite(ctx context.Context, a, b net.Conn) error {
	return withRemote(ctx, p.nodes[0], p.nodes[1], a, b, func(remote *verbline.Remote) error {
		got := make([]byte, remote.Size())
		for range 20 {
			want := pattern[rand.IntN(1<<20):][:len(got)]
			err := remote.Write(ctx, want, 0)
			for errors.Is(err, verbline.ErrOutcomeUnknown) {
				err = remote.Write(ctx, want, 0)
			}
			if err := errors.Join(err, remote.Read(ctx, got, 0)); err != nil {
				return err
			}
			if !bytes.Equal(got, want) {
				return fmt.Errorf("%w: remote bytes", errDamaged)
			}
		}
		return nil
	})
}
