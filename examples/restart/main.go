//go:build linux

// Command restart is a web server that is replaced without a pause: start the
// new one on the same address, and then send SIGTERM to the old.
//
//	restart 127.0.0.1:8080 blue &
//	restart 127.0.0.1:8080 green &
//	kill %1
//
// SO_REUSEPORT lets both hold the TCP port, and share the clients on this host.
// An RDMA port has one owner at a time, so the new listener takes that over by
// itself once the old one has closed.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: restart ADDR NAME")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	ln, err := listen(ctx, nil, os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	log.Println("listening on", ln.Addr())
	if err := serve(ctx, ln, os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

// listen shares addr with any other server of this user. A nil node is the default one.
func listen(ctx context.Context, node *verbline.Node, addr string) (net.Listener, error) {
	reusePort := func(_, _ string, c syscall.RawConn) error {
		var err error
		failed := c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		return errors.Join(failed, err)
	}
	config := verbline.ListenConfig{Node: node, Net: &net.ListenConfig{Control: reusePort}}
	return config.Listen(ctx, "tcp", addr)
}

// serve answers with name until ctx ends, and then finishes the requests that have begun.
func serve(ctx context.Context, ln net.Listener, name string) error {
	hello := func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, name) }
	server := &http.Server{Handler: http.HandlerFunc(hello), ReadHeaderTimeout: time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(ln) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		return server.Shutdown(ctx)
	}
}
