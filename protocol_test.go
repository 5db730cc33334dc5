package verbline_test

import (
	"errors"
	"net"
	"net/netip"
	"runtime"
	"strings"
	"testing"

	"github.com/verbline/verbline"
)

var allProtocols = []verbline.Protocol{verbline.ProtocolVerbline, verbline.ProtocolValkey, verbline.ProtocolRsocket}

// siteServing listens on the software device and on TCP.
func siteServing(t *testing.T, protocols ...verbline.Protocol) *site {
	if runtime.GOOS != "linux" {
		t.Skip("the software device needs Linux")
	}
	config := configFor(rdma, tcp)
	node := openNode(t, config)
	l, err := (&verbline.ListenConfig{Node: node, Protocols: protocols}).Listen(t.Context(), "tcp", netip.AddrPortFrom(config.SoftRoCE, 0).String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return &site{node, l.(*verbline.Listener), l.Addr().String()}
}

func (s *site) pairIn(t *testing.T, p verbline.Protocol, want verbline.Path) (dialed, accepted net.Conn) {
	t.Helper()
	return dial(t, verbline.Dialer{Node: s.Node, Protocol: p}, "tcp", s.address, want), s.accept(t)
}

func TestOnePortServesEveryProtocol(t *testing.T) {
	s := siteServing(t, allProtocols...)
	for _, p := range allProtocols {
		a, b := s.pairIn(t, p, rdma)
		exchange(t, a, b, []byte("request"))
		exchange(t, b, a, make([]byte, 1<<20))
		if err := a.(*verbline.Conn).CloseWrite(); errors.Is(err, errors.ErrUnsupported) != (p == verbline.ProtocolValkey) {
			t.Errorf("CloseWrite in %v: %v", p, err)
		}
	}
}

// A refusal in one protocol is remembered, and must not keep another from being tried.
func TestUnservedProtocolFallsBackToTCP(t *testing.T) {
	for _, served := range allProtocols {
		s := siteServing(t, served)
		for _, p := range allProtocols {
			if p != served {
				s.pairIn(t, p, tcp)
			}
		}
		s.pairIn(t, served, rdma)
	}
	siteServing(t).pairIn(t, verbline.ProtocolValkey, tcp)
}

func TestChannelIsFramedInOtherProtocols(t *testing.T) {
	s := siteServing(t, allProtocols...)
	open := func(p verbline.Protocol, config verbline.ChannelConfig) (near, far *verbline.Channel, _ error) {
		a, b := s.pairIn(t, p, rdma)
		opened := make(chan *verbline.Channel)
		go func() {
			c, _ := s.NewChannel(t.Context(), b, verbline.ChannelConfig{})
			opened <- c
		}()
		near, err := s.NewChannel(t.Context(), a, config)
		return near, <-opened, err
	}
	for _, p := range allProtocols[1:] {
		near, far, err := open(p, verbline.ChannelConfig{})
		if err != nil || near.Direct() {
			t.Fatalf("%v: no framed Channel: %v", p, err)
		}
		if err := errors.Join(near.Send(t.Context(), []byte("message")), near.Close()); err != nil {
			t.Fatal(err)
		}
		if got, err := far.Recv(t.Context(), nil); string(got) != "message" {
			t.Errorf("%v: received %q, %v", p, got, err)
		}
		_, _, err = open(p, verbline.ChannelConfig{RequireDirect: true})
		if !errors.Is(err, verbline.ErrNotDirect) || !strings.Contains(err.Error(), "no one-sided access") {
			t.Errorf("%v with RequireDirect: %v", p, err)
		}
	}
}

func TestProtocolNames(t *testing.T) {
	for _, want := range allProtocols {
		var got verbline.Protocol
		text, _ := want.MarshalText()
		if err := got.UnmarshalText([]byte(" " + strings.ToUpper(string(text)))); got != want || err != nil {
			t.Errorf("%s was read as %v, %v", text, got, err)
		}
	}
	node, unknown := openNode(t, configFor(tcp)), verbline.Protocol(len(allProtocols))
	_, dialErr := (&verbline.Dialer{Node: node, Protocol: unknown}).Dial("tcp", "127.0.0.1:0")
	_, listenErr := (&verbline.ListenConfig{Node: node, Protocols: []verbline.Protocol{unknown}}).Listen(t.Context(), "tcp", "127.0.0.1:0")
	for _, err := range []error{dialErr, listenErr, unknown.UnmarshalText(nil)} {
		if err == nil || !strings.Contains(err.Error(), "is not a protocol") {
			t.Errorf("got %v for an unknown protocol", err)
		}
	}
}
