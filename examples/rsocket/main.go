// Command rsocket is a file server on one port for three kinds of client:
// unmodified programs that get RDMA from rdma-core's preload library, programs
// that use Verbline, and plain TCP clients.
//
//	rsocket 192.0.2.7:8080 /srv/files
//	LD_PRELOAD=/usr/lib/x86_64-linux-gnu/rsocket/librspreload.so curl -O http://192.0.2.7:8080/disk.img
package main

import (
	"context"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/verbline/verbline"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: rsocket ADDR FOLDER")
	}
	config := verbline.ListenConfig{Protocols: []verbline.Protocol{verbline.ProtocolVerbline, verbline.ProtocolRsocket}}
	ln, err := config.Listen(context.Background(), "tcp", os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	log.Println("listening on", ln.Addr())
	server := &http.Server{
		Handler:           http.FileServer(http.Dir(os.Args[2])),
		ReadHeaderTimeout: time.Minute,
		ConnState: func(conn net.Conn, state http.ConnState) {
			if state == http.StateNew {
				log.Println(conn.RemoteAddr(), "connected over", verbline.PathOf(conn))
			}
		},
	}
	log.Fatal(server.Serve(ln))
}
