// Command valkey talks to a Valkey server over RDMA, with go-redis and with
// valkey-go. Each client differs from its plain form by its dialer, and uses TCP
// where the server or this host has no RDMA.
//
//	valkey 192.0.2.7:6379
package main

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strings"

	"github.com/redis/go-redis/v9"
	"github.com/valkey-io/valkey-go"

	"github.com/verbline/verbline"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: valkey ADDR")
	}
	if err := run(context.Background(), os.Stdout, os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func goRedisOptions(dialer *verbline.Dialer, addr string) *redis.Options {
	return &redis.Options{Addr: addr, Dialer: dialer.DialContext}
}

func valkeyGoOptions(dialer *verbline.Dialer, addr string) valkey.ClientOption {
	return valkey.ClientOption{
		InitAddress: []string{addr},
		DialCtxFn: func(ctx context.Context, addr string, _ *net.Dialer, _ *tls.Config) (net.Conn, error) {
			return dialer.DialContext(ctx, "tcp", addr)
		},
	}
}

// run has each client ask the server how it sees the connection.
func run(ctx context.Context, out io.Writer, addr string) error {
	dialer := &verbline.Dialer{Protocol: verbline.ProtocolValkey}

	first := redis.NewClient(goRedisOptions(dialer, addr))
	defer first.Close()
	info, err := first.Do(ctx, "CLIENT", "INFO").Text()
	if err != nil {
		return err
	}
	fmt.Fprint(out, "go-redis: ", info)

	second, err := valkey.NewClient(valkeyGoOptions(dialer, addr))
	if err != nil {
		return err
	}
	defer second.Close()
	if info, err = second.Do(ctx, second.B().ClientInfo().Build()).ToString(); err != nil {
		return err
	}
	fmt.Fprint(out, "valkey-go: ", strings.TrimPrefix(info, "txt:"))

	node, err := verbline.Default()
	if err != nil {
		return err
	}
	for _, stats := range node.Stats().Paths {
		if stats.Dials > 0 {
			fmt.Fprintf(out, "%d connections over %v\n", stats.Dials, stats.Path)
		}
	}
	return nil
}
