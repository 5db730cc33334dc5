//go:build !race

package call_test

import (
	"context"
	"errors"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
)

// onLoopback returns a client of an echoing server, on the fastest path of this host.
func onLoopback(t testing.TB) *call.Client {
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := verbline.Listen("tcp", "127.0.0.1:0")
	must(err)
	defer listener.Close()
	served := background(func() error {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		ch, err := verbline.NewChannel(context.Background(), conn, verbline.ChannelConfig{})
		if err != nil {
			return err
		}
		return new(call.Server).Serve(ch, func(_ context.Context, request, buf []byte) ([]byte, error) {
			return append(buf, request...), nil
		})
	})
	conn, err := verbline.Dial("tcp", listener.Addr().String())
	must(err)
	ch, err := verbline.NewChannel(t.Context(), conn, verbline.ChannelConfig{})
	must(err)
	client, err := call.NewClient(t.Context(), ch)
	must(err)
	t.Cleanup(func() { must(errors.Join(client.Close(), <-served)) })
	return client
}

// The count covers both ends.
func TestACallAllocatesAtMostTwice(t *testing.T) {
	client, buf := onLoopback(t), make([]byte, 64)
	once := func() {
		if _, err := client.Call(t.Context(), buf, buf); err != nil {
			t.Fatal(err)
		}
	}
	// The server runs the first calls on other goroutines, and later ones on its reader.
	for _, calls := range []int{200, 2000} {
		if n := testing.AllocsPerRun(calls, once); n > 2 {
			t.Errorf("a call allocates %v times", n)
		}
	}
}
