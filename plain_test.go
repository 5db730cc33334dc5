package verbline_test

import (
	"errors"
	"io"
	"net"
	"net/http"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

func TestConformanceTCP(t *testing.T) {
	s := newSite(t, tcp)
	conntest.Run(t, func(t *testing.T) (net.Conn, net.Conn) { return s.pair(t, tcp) })
}

func serveHello(t *testing.T, l net.Listener) {
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "hello") })}
	done := make(chan error)
	go func() { done <- server.Serve(l) }()
	t.Cleanup(func() {
		_ = server.Close()
		if err := <-done; !errors.Is(err, http.ErrServerClosed) {
			t.Error(err)
		}
	})
}

func fetchHello(t *testing.T, transport *http.Transport, address string) {
	t.Helper()
	defer transport.CloseIdleConnections()
	for range 3 {
		response, err := (&http.Client{Transport: transport}).Get("http://" + address)
		if err != nil {
			t.Fatal(err)
		}
		body, err := io.ReadAll(response.Body)
		_ = response.Body.Close()
		if string(body) != "hello" || err != nil {
			t.Fatalf("got %q, %v", body, err)
		}
	}
}

func TestEitherEndMayBePackageNet(t *testing.T) {
	ours, err := verbline.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	serveHello(t, ours)
	fetchHello(t, &http.Transport{}, ours.Addr().String())

	plain, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	serveHello(t, plain)
	fetchHello(t, &http.Transport{DialContext: verbline.DialContext}, plain.Addr().String())
	if c := dial(t, verbline.Dialer{}, "tcp", plain.Addr().String(), tcp); c.(*net.TCPConn) == nil {
		t.Error("the TCP path is wrapped")
	}
}

func TestUnknownNetwork(t *testing.T) {
	_, dialErr := verbline.Dial("udp", "127.0.0.1:9")
	_, listenErr := verbline.Listen("udp", "127.0.0.1:0")
	for _, err := range []error{dialErr, listenErr} {
		if _, ok := errors.AsType[net.UnknownNetworkError](err); !ok {
			t.Errorf("got %v", err)
		}
	}
}
