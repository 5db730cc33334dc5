//go:build kernel

package kernel

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/conntest"
	"github.com/verbline/verbline/internal/testkit/guest"
)

func TestKernelCat(t *testing.T) {
	far := elsewhere(t)
	large := 32 << 20
	if guest.Driver == "siw" && !guest.Long() {
		large = 6 << 20 // still more than the largest window
	}
	t.Run("one address", func(t *testing.T) { catFile(t, large, anyPort(far.Addr), "rdma", "rdma") })
	t.Run("every address", func(t *testing.T) {
		guest.Require(t) // a real host may be on networks that should not reach the test
		catFile(t, 3<<20, ":0", "rdma", "rdma")
	})
	// iWARP is used only where it is asked for, or its handshake would arrive as data.
	t.Run("defaults", func(t *testing.T) {
		guest.Require(t) // within one host the defaults take shm
		catFile(t, 3<<20, ":0", "", map[string]string{"rxe": "rdma", "siw": "tcp"}[guest.Driver])
	})
}

// catFile sends a file to the other host, and checks the path and what arrives.
func catFile(t *testing.T, size int, listenOn, paths, want string) {
	file := filepath.Join(t.TempDir(), "data")
	block, data := conntest.Pattern(1, 1_000_003), make([]byte, size) // no window's size divides the period
	for i := 0; i < size; i += len(block) {
		copy(data[i:], block)
	}
	check(t, os.WriteFile(file, data, 0o644))

	far := elsewhere(t)
	env := []string{"verbline=" + guest.Binary(t), "file=" + file, "VERBLINE_PATHS=" + paths}
	receiver := far.Start(t, guest.Script(`sum=$("$verbline" cat --listen `+listenOn+` </dev/null | cksum); echo "sum $sum"`).Env(env...))
	_, port, err := net.SplitHostPort(strings.Fields(receiver.Await(t, "listening on"))[0])
	check(t, err)
	address := at(far.Addr, port)
	sender := guest.Local(t).Start(t, guest.Script(`"$verbline" cat `+address+` <"$file"; echo "sum $(cksum <"$file")"`).Env(env...))
	sender.Await(t, "over "+want)
	receiver.Await(t, "over "+want)
	sent, received := sender.Await(t, "sum"), receiver.Await(t, "sum")
	if sent != received || !strings.HasSuffix(sent, fmt.Sprint(" ", size)) {
		t.Errorf("sent %s and received %s", sent, received)
	}
	sender.Finish(t)
	receiver.Finish(t)
}

type pathKey struct{}

// Server and client use the package's functions, with no setting.
func TestKernelHTTPChoosesItsPath(t *testing.T) {
	page := string(conntest.Pattern(2, 300_000))
	get := func(client *http.Client, address string) string {
		response, err := client.Get("http://" + address)
		check(t, err)
		defer response.Body.Close()
		if body, err := io.ReadAll(response.Body); err != nil || string(body) != page {
			t.Fatalf("got a page of %d bytes, changed: %v", len(body), err)
		}
		return response.Header.Get("Path")
	}
	server := guest.Role(t, "server", func() {
		l, err := verbline.Listen("tcp", ":0")
		check(t, err)
		s := &http.Server{
			ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
				return context.WithValue(ctx, pathKey{}, verbline.PathOf(conn).String())
			},
			Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Path", r.Context().Value(pathKey{}).(string))
				_, _ = io.WriteString(w, page)
			}),
		}
		defer s.Close()
		go func() { _ = s.Serve(l) }()
		fmt.Println("port", portOf(l))
		guest.Line()
	})
	client := guest.Role(t, "client", func() {
		client, address := &http.Client{Transport: &http.Transport{DialContext: verbline.DialContext}}, guest.Line()
		defer client.CloseIdleConnections()
		first, second := get(client, address), get(client, address)
		node, err := verbline.Default()
		check(t, err)
		fmt.Println("paths", first, second, node.Stats().Fallbacks)
	})

	peer := guest.Peer(t)
	port := peer.Start(t, server).Await(t, "port")
	for host, want := range map[*guest.Host]string{guest.Local(t): "rdma rdma", peer: "shm shm"} {
		// A dial gives a fast path 3 s, which a guest that its host starves can miss.
		var got string
		for try := 0; try == 0 || try < 3 && strings.Contains(got, string(verbline.ReasonTimeout)); try++ {
			p := host.Start(t, client)
			p.Send(t, "guest2:"+port)
			got = p.Await(t, "paths")
			t.Logf("a client on %v used %s", host.Addr, got)
			p.Finish(t)
		}
		if !strings.HasPrefix(got, want) {
			t.Errorf("want %s", want)
		}
	}
	plain := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	if got := get(plain, at(peer.Addr, port)); got != "tcp" {
		t.Errorf("a plain client used %s", got)
	}
}
