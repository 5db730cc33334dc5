package verbline_test

import (
	"bytes"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/simnet"
)

func TestConnectionGoesOnOverTCP(t *testing.T) {
	network, config := simnet.NewNetwork(1), verbline.Config{Paths: only(rdma, tcp), FallbackDelay: time.Minute}
	server, _ := simulatedNode(t, network, simnet.Profile{}, config)
	client, device := simulatedNode(t, network, simnet.Profile{}, config)
	s := listenOn(t, server, "tcp", server.Config().SoftRoCE.String()+":0")
	a, b := dial(t, verbline.Dialer{Node: client}, "tcp", s.listener.Addr().String(), rdma), s.accept(t)
	exchange(t, b, a, []byte("before"))
	check(t, s.listener.Close())
	feed := client.Events()

	device.Remove()
	exchange(t, a, b, bytes.Repeat([]byte("after"), 100000))
	exchange(t, b, a, []byte("and back"))
	if event := nextEvent(t, feed, verbline.EventConnMoved); event.Path != tcp || !errors.Is(event.Err, syscall.ENETDOWN) {
		t.Errorf("the move is reported as %v", event)
	}
	if verbline.PathOf(a) != tcp || verbline.PathOf(b) != tcp || a.(*verbline.Conn).Device() != "tcp" {
		t.Errorf("the ends are on %v and %v", verbline.PathOf(a), verbline.PathOf(b))
	}
}

func TestResumeCanBeTurnedOff(t *testing.T) {
	t.Setenv("VERBLINE_RESUME", "off")
	network, config := simnet.NewNetwork(1), verbline.Config{Paths: only(rdma, tcp), FallbackDelay: time.Minute}
	server, _ := simulatedNode(t, network, simnet.Profile{}, config)
	client, device := simulatedNode(t, network, simnet.Profile{}, config)
	s := listenOn(t, server, "tcp", server.Config().SoftRoCE.String()+":0")
	a := dial(t, verbline.Dialer{Node: client}, "tcp", s.listener.Addr().String(), rdma)
	exchange(t, s.accept(t), a, []byte("before"))
	device.Remove()
	if _, err := a.Read(make([]byte, 1)); !errors.Is(err, syscall.ENETDOWN) {
		t.Errorf("got %v, want ENETDOWN", err)
	}
}
