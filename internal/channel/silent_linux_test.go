package channel_test

import (
	"errors"
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/testkit/simnet"
)

// Without the rule for silent peers, Close waits for the linger and then fails.
func TestFramedCloseDoesNotWaitForASilentPeer(t *testing.T) {
	overTLS := overSoft
	overTLS.adapter, overTLS.wrap = new(simnet.Profile), withTLS
	each(t, []path{overTLS, overTCP}, func(t *testing.T, p path) {
		t.Parallel()
		pair := p.nodes(t, verbline.Config{})
		a, b := pair.conns(t)
		check(t, errors.Join(pair.handshake(t, a, b, verbline.ChannelConfig{}, verbline.ChannelConfig{})))
		pair.exchange(t)
		check(t, pair.a.Send(bounded(t), nil)) // comes behind the acknowledgement of all that B has sent
		_, err := pair.b.Recv(bounded(t), nil)
		check(t, err)

		if tcp, ok := a.(*net.TCPConn); ok {
			dropAll := &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
			check(t, sys.WithFD(tcp, func(fd int) error {
				return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, dropAll)
			}))
			defer tcp.Close()
		} else {
			pair.devices[0].SetPort(false)
			defer pair.devices[0].SetPort(true)
		}
		check(t, pair.b.Close())
	})
}
