package main

import (
	"bufio"
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/testkit/child"
	"github.com/verbline/verbline/internal/testkit/exampletest"
)

func TestMain(m *testing.M) {
	child.Main(m, func() {
		os.Setenv("LISTEN_PID", strconv.Itoa(os.Getpid())) // systemd does this between fork and exec
		main()
	})
}

func TestServesTheCallerThatStartedItAndThenTheFastPath(t *testing.T) {
	exampletest.EachPath(t, func(t *testing.T, path verbline.Path) {
		must := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		host := exampletest.NewHost(path)
		socket, err := net.Listen("tcp", host.AnyPort())
		must(err)
		defer socket.Close()
		file, err := socket.(*net.TCPListener).File()
		must(err)
		defer file.Close()
		first, err := net.Dial("tcp", socket.Addr().String())
		must(err)
		defer first.Close()
		_, err = fmt.Fprint(first, "GET / HTTP/1.0\r\n\r\n")
		must(err)

		cmd := host.Command(t)
		cmd.Env = append(cmd.Env, "LISTEN_FDS=1", "VERBLINE_PATHS="+path.String()+",tcp")
		cmd.ExtraFiles = []*os.File{file}
		server := exampletest.Serve(t, cmd)
		if status, err := bufio.NewReader(first).ReadString('\n'); !strings.Contains(status, "200 OK") {
			t.Fatalf("the first caller got %q, %v", status, err)
		}

		dialer := &verbline.Dialer{Node: exampletest.NewHost(path).Node(t)}
		if body, got, err := exampletest.Get(t.Context(), dialer, "http://"+server.Addr); body != "activated\n" || got != path {
			t.Fatalf("got %q over %s, %v", body, got, err)
		}
	})
}
