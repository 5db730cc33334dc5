package call_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"net"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
)

func Example() {
	ctx := context.Background()
	listener, err := verbline.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()

	var server call.Server
	defer func() { _ = server.Shutdown(ctx) }()
	serve := func(conn net.Conn) {
		ch, err := verbline.NewChannel(ctx, conn, verbline.ChannelConfig{})
		if err != nil {
			return
		}
		_ = server.Serve(ch, func(_ context.Context, request, buf []byte) ([]byte, error) {
			return append(buf, bytes.ToUpper(request)...), nil
		})
	}
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go serve(conn)
		}
	}()

	conn, err := verbline.Dial("tcp", listener.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	ch, err := verbline.NewChannel(ctx, conn, verbline.ChannelConfig{})
	if err != nil {
		log.Fatal(err)
	}
	client, err := call.NewClient(ctx, ch)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	reply, err := client.Call(ctx, []byte("hello"), nil)
	fmt.Println(string(reply), err)
	// Output: HELLO <nil>
}
