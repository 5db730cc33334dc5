//go:build linux

// Agent runs in guest 2 and starts the processes that the tests in guest 1 ask
// for. It exits once the file named by its argument exists.
package main

import (
	"log"
	"net"
	"os"
	"time"

	"github.com/verbline/verbline/internal/testkit/guest/remote"
)

func main() {
	// It runs anything for anyone, which is safe only on the guests' own network.
	if len(os.Args) != 2 || os.Getenv("VERBLINE_TEST_GUEST") != "2" {
		log.Fatal("agent: only scripts/test-kernel starts this program, inside a guest")
	}
	listener, err := net.Listen("tcp", remote.Address)
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				log.Fatal(err)
			}
			go remote.Serve(conn)
		}
	}()
	for range time.Tick(500 * time.Millisecond) {
		if _, err := os.Stat(os.Args[1]); err == nil {
			return
		}
	}
}
