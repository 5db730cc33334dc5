//go:build kernel

package guest

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

func TestKernelRoles(t *testing.T) {
	report := Role(t, "report", func() {
		var limit unix.Rlimit
		if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil {
			t.Fatal(err)
		}
		fmt.Println("I am", Local(t).Addr, os.Getuid(), limit.Cur, Line())
		t.Error("on purpose")
	})
	p := Peer(t).Start(t, report.Unprivileged(65536))
	p.Send(t, "hello")
	if got, want := p.Await(t, "I am"), "192.0.2.2 65534 65536 hello"; got != want {
		t.Errorf("the role says %q, want %q", got, want)
	}
	if status := p.Wait(t); status != 1 || !strings.Contains(p.Output(), "on purpose") {
		t.Errorf("a failed role has status %d", status)
	}

	p = Local(t).Start(t, Exec("cat"))
	p.Signal(t, syscall.SIGTERM)
	if status := p.Wait(t); status != 128+int(syscall.SIGTERM) {
		t.Errorf("a terminated process has status %d", status)
	}
}

func TestKernelFaults(t *testing.T) {
	plug := PullCable(t)
	if name := Peer(t).Shell(t, "echo $HOSTNAME"); name != "guest2" {
		t.Errorf("with the cable out, the peer is %q", name)
	}
	plug()

	netem := Local(t).Netem(t, "loss 100%")
	conn, err := net.Dial("udp", netip.AddrPortFrom(Peer(t).Addr, 9).String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	Eventually(t, "a drop", func() bool {
		_, _ = conn.Write([]byte("x"))
		return netem.Dropped(t) > 0
	})
}
