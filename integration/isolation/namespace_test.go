//go:build linux

package isolation

import (
	"errors"
	"net"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
)

// inNewNetwork runs body on a thread that has a network namespace of its own, after the commands of setUp.
func inNewNetwork(t *testing.T, setUp string, body func() error) {
	t.Helper()
	done := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		err := syscall.Unshare(syscall.CLONE_NEWNET)
		if err == nil {
			err = exec.Command("sh", "-ec", setUp).Run()
		}
		if err == nil {
			err = body()
		}
		done <- err
	}()
	check(t, <-done)
}

func TestSocketOfAnotherNamespaceIsNotExposed(t *testing.T) {
	node := open(t, verbline.Config{})
	config := verbline.ListenConfig{Node: node}
	for _, network := range []string{"tcp", "unix"} {
		for _, adopt := range []bool{true, false} {
			address, listen := freeAddress(), net.Listen
			if network == "unix" {
				address = "@verbline-test/" + address
			}
			if !adopt {
				listen = func(network, address string) (net.Listener, error) {
					return config.Listen(t.Context(), network, address)
				}
			}
			var l net.Listener
			var err error
			inNewNetwork(t, "ip link set lo up", func() error {
				l, err = listen(network, address)
				return err
			})
			if adopt {
				l, err = config.Adopt(l)
				check(t, err)
			}
			if _, err := (&verbline.Dialer{Node: node}).Dial(network, address); !errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("%s, adopted %v: a dial from this namespace gave %v", network, adopt, err)
			}
			for _, s := range l.(*verbline.Listener).Paths()[:2] {
				if s.Reason != verbline.ReasonUnsupported {
					t.Errorf("%s, adopted %v: %+v", network, adopt, s)
				}
			}
		}
	}
}

func TestLinkLocalAddressesHaveTheirZone(t *testing.T) {
	role := child.NewRole(t, "host", func([]string) {
		// Both ends of the pair have the same address, so only the zone tells them apart.
		check(t, exec.Command("sh", "-ec", `ip link set lo up; ip link add va type veth peer name vb
			for i in va vb; do ip link set $i up; ip addr add fe80::1/64 dev $i nodad; done`).Run())
		node := open(t, verbline.Config{})
		l, err := (&verbline.ListenConfig{Node: node}).Listen(t.Context(), "tcp", ":7007")
		check(t, err)
		b, err := net.InterfaceByName("vb")
		check(t, err)
		for zone, want := range map[string]string{"va": "va", "vb": "vb", strconv.Itoa(b.Index): "vb"} {
			dialed, err := (&verbline.Dialer{Node: node, Paths: onlySHM.Paths}).Dial("tcp", "[fe80::1%"+zone+"]:7007")
			check(t, err)
			accepted, err := l.Accept()
			check(t, err)
			if remote := accepted.RemoteAddr().(*net.TCPAddr); remote.Zone != want || remote.String() != dialed.LocalAddr().String() ||
				accepted.LocalAddr().String() != "[fe80::1%"+want+"]:7007" {
				t.Errorf("zone %s: %v is accepted as %v at %v", zone, dialed.LocalAddr(), remote, accepted.LocalAddr())
			}
		}
	})
	cmd := role.Command(t)
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWNET
	child.Run(t, cmd).Expect(t, 0)
}
