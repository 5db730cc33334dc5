//go:build kernel

package kernel

import (
	"fmt"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

func conform(t *testing.T, node *verbline.Node, l net.Listener, address string) {
	conntest.Run(t, func(t *testing.T) (dialed, accepted net.Conn) {
		dialed = dialRDMA(t, node, address)
		accepted, err := l.Accept()
		check(t, err)
		return dialed, accepted
	})
}

func TestKernelConformance(t *testing.T) {
	node := open(t, onlyRDMA)
	l := listen(t, node, anyPort(guest.Local(t).Addr))
	conform(t, node, l, l.Addr().String())
}

func TestKernelConformanceInOtherProtocols(t *testing.T) {
	guest.RequireRoCE(t, "these protocols need WRITE WITH IMMEDIATE")
	node := open(t, onlyRDMA)
	config := verbline.ListenConfig{Node: node, Protocols: []verbline.Protocol{verbline.ProtocolValkey, verbline.ProtocolRsocket}}
	l, err := config.Listen(t.Context(), "tcp", anyPort(guest.Local(t).Addr))
	check(t, err)
	for _, protocol := range config.Protocols {
		t.Run(protocol.String(), func(t *testing.T) {
			run := conntest.Run
			if protocol == verbline.ProtocolValkey {
				run = conntest.RunWithoutHalfClose
			}
			run(t, func(t *testing.T) (dialed, accepted net.Conn) {
				dialed = dial(t, verbline.Dialer{Node: node, Protocol: protocol}, l.Addr().String(), verbline.PathRDMA)
				accepted, err := l.Accept()
				check(t, err)
				return dialed, accepted
			})
		})
	}
}

// The suite needs both ends in one process, so a relay in the other guest joins
// two connections, each of which has one end there.
func TestKernelConformanceAcrossProcesses(t *testing.T) {
	relay := guest.Role(t, "relay", func() {
		node, back := open(t, onlyRDMA), guest.Line()
		l := listen(t, node, anyPort(guest.Local(t).Addr))
		serve(t, node, l, func(in net.Conn) {
			out, err := (&verbline.Dialer{Node: node}).Dial("tcp", back)
			if err != nil {
				t.Error(err)
				return
			}
			defer out.Close()
			var wg sync.WaitGroup
			wg.Go(func() { forward(out, in) })
			forward(in, out)
			wg.Wait()
		})
		fmt.Println("address", l.Addr())
		guest.Line()
	})
	node := open(t, onlyRDMA)
	l := listen(t, node, anyPort(guest.Local(t).Addr))
	p := elsewhere(t).Start(t, relay)
	p.Send(t, l.Addr().String())
	conform(t, node, l, p.Await(t, "address"))
	p.Finish(t)
}

// forward passes on the data and then its end, or a failure as a Close.
func forward(to, from net.Conn) {
	if _, err := io.Copy(to, from); err != nil {
		_ = from.Close()
	}
	_ = conntest.CloseWrite(to)
}
