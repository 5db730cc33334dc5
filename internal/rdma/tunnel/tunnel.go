// Package tunnel lets RDMA connections continue over TCP. A tunnel is one TCP
// connection between two Nodes, with a software device and an engine of its own
// at each end. So frames, windows and one-sided operations work on it unchanged,
// and all connections between the two Nodes share one socket.
package tunnel

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
	"github.com/verbline/verbline/internal/wait"
)

const (
	// Device is the name of a tunnel's device.
	Device = "tcp"
	// HelloSize is the length of what a dialer sends first, to prove that it has a
	// connection to resume.
	HelloSize = 48

	helloTimeout = 5 * time.Second
	maxHellos    = 256 // that a listener waits for at once
	admitted     = 1   // the answer to a good hello; any other byte refuses
)

// The devices at the two ends always have these addresses, and the listener's
// takes requests on Remote.
var (
	dialerAddr = netip.MustParseAddr("127.0.0.1")
	Remote     = netip.MustParseAddrPort("127.0.0.2:1")
)

// ErrRefused says that the listener did not accept the hello.
var ErrRefused = errors.New("the listener does not know the connection")

// A Network makes TCP connections. Tests replace it.
type Network struct {
	Dial   func(ctx context.Context, to netip.AddrPort) (net.Conn, error)
	Listen func(at netip.AddrPort) (net.Listener, error)
}

// TCP is the host's own network.
var TCP = Network{
	Dial: func(ctx context.Context, to netip.AddrPort) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "tcp", to.String())
	},
	Listen: func(at netip.AddrPort) (net.Listener, error) { return net.Listen("tcp", at.String()) },
}

// A Tunnel is one end of a tunnel.
type Tunnel struct {
	Engine  *rdma.Engine
	driver  *softroce.Driver
	carrier *carrier
	running sync.WaitGroup
}

// start takes over socket. The engine has the settings of config.
func start(socket net.Conn, local, remote netip.Addr, config rdma.Config) (_ *Tunnel, err error) {
	c := &carrier{socket: socket, from: netip.AddrPortFrom(remote, wire.UDPPort), pending: wait.NewSignal(), broken: make(chan struct{})}
	o := softroce.Options{Profile: softroce.Profile{Name: Device, FixedTimer: true}, Carrier: c, CarrierInfo: softroce.CarrierInfo{MTU: wire.MaxMTU, Buffer: 4 << 20, KnowsID: true}}
	rand.Read(o.Seed[:])
	t := &Tunnel{carrier: c}
	if t.driver, err = softroce.Start(local, o); err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	// TCP loses nothing, so the user's settings for a lossy fabric do not apply.
	config.Driver, config.Report, config.RetryCount, config.AckTimeout = t.driver, nil, 7, time.Second
	t.Engine = rdma.New(config)
	t.running.Go(c.write)
	t.running.Go(func() {
		<-c.broken
		_ = t.driver.Close() // the engine sees a device that was removed
	})
	return t, nil
}

// Broken returns a channel that is closed when the socket has failed or been closed.
func (t *Tunnel) Broken() <-chan struct{} { return t.carrier.broken }

// Close ends the tunnel, and waits for its goroutines. To its connections, that
// is the loss of their device.
func (t *Tunnel) Close() {
	t.carrier.Close()
	t.running.Wait()
	t.Engine.LoseDevices() // it may not have seen the event yet
	t.Engine.Close()
}

// Open dials a tunnel.
func (n Network) Open(ctx context.Context, to netip.AddrPort, hello []byte, config rdma.Config) (*Tunnel, error) {
	socket, err := n.Dial(ctx, to)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	var answer [1]byte
	if _, err = socket.Write(hello); err == nil {
		_, err = io.ReadFull(socket, answer[:])
	}
	switch {
	case !stop():
		err = ctx.Err()
	case err == nil && answer[0] == admitted:
		return start(socket, dialerAddr, Remote.Addr(), config)
	case err == nil:
		err = ErrRefused
	}
	_ = socket.Close()
	return nil, err
}

// Serve takes tunnels from l until ctx ends, and then closes l and them. admit
// checks a hello before anything else is allocated. listen starts the listener on
// a new tunnel's engine.
func Serve(ctx context.Context, l net.Listener, config rdma.Config, admit func(hello []byte) bool, listen func(*rdma.Engine) *rdma.Listener) {
	var serving sync.WaitGroup
	defer serving.Wait()
	context.AfterFunc(ctx, func() { _ = l.Close() })
	hellos := make(chan struct{}, maxHellos)
	for ctx.Err() == nil {
		hellos <- struct{}{}
		socket, err := l.Accept()
		if err != nil { // the process is out of descriptors, or ctx has ended
			<-hellos
			select {
			case <-time.After(100 * time.Millisecond):
			case <-ctx.Done():
			}
			continue
		}
		serving.Go(func() {
			defer socket.Close()
			defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
			ok := greet(socket, admit)
			if <-hellos; !ok {
				return
			}
			if t, err := start(socket, Remote.Addr(), dialerAddr, config); err == nil {
				requests := listen(t.Engine)
				t.carrier.admit()
				<-t.Broken()
				requests.Close()
				t.Close()
			}
		})
	}
}

// greet reads a hello, and answers it if it is bad.
func greet(socket net.Conn, admit func([]byte) bool) bool {
	hello := make([]byte, HelloSize)
	_ = socket.SetDeadline(time.Now().Add(helloTimeout)) // fails only for a closed socket
	if _, err := io.ReadFull(socket, hello); err != nil {
		return false
	}
	if !admit(hello) {
		_, _ = socket.Write([]byte{0}) // a dialer that misses it asks again
		return false
	}
	return socket.SetDeadline(time.Time{}) == nil
}
