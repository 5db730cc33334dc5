// Command peer is the process that the compatibility tests run. They build it
// against each release and against this tree, so it may use only the public API
// of the oldest release. Files whose names end in _tree.go are the exception, since
// only this tree is built with them.
//
//	peer listen|dial SCRIPT NETWORK ADDRESS   run a script with another peer
//	peer rank PATH...                         be a rank, and expect these paths to the ranks
//	peer settings VARIABLE...                 print what values of the variables do
//	peer metrics                              print the metrics
//
// VERBLINE_PATHS names the one path that a script's connections must take.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/verbline/verbline"
)

const (
	// timeout bounds the whole process. Only a failing run reaches it.
	timeout = 90 * time.Second
	// peerTimeout is short, so that a script can stay idle for longer.
	peerTimeout = 4 * time.Second
)

// ctx is for every call. The process's timeout ends a call that hangs.
var ctx = context.Background()

func main() {
	log.SetFlags(0)
	log.SetPrefix(filepath.Base(os.Args[0]) + ": ")
	if len(os.Args) < 2 {
		log.Fatal("the tests in integration/compat run this program")
	}
	time.AfterFunc(timeout, func() { log.Fatal("timed out") })
	switch verb, args := os.Args[1], os.Args[2:]; verb {
	case "settings":
		printSettings(args)
	case "metrics":
		printMetrics()
	case "rank":
		beRank(args)
		fmt.Println("passed")
	default:
		runScript(verb == "listen", args[0], args[1], args[2])
		fmt.Println("passed")
	}
}

// An end is this process's side of a script.
type end struct {
	node    *verbline.Node
	path    verbline.Path
	connect func() (net.Conn, error)
}

// A step has two parts, which the two processes play on a new connection.
type step struct {
	name          string
	first, second func(*end, net.Conn)
}

// runScript plays each step twice, so that each process has each part. Then the
// dialer exits without closing.
func runScript(listens bool, script, network, address string) {
	node := get(verbline.Open(verbline.Config{PeerTimeout: peerTimeout}))
	e := &end{node: node, path: node.Config().Paths[0]}
	e.connect = func() (net.Conn, error) { return (&verbline.Dialer{Node: node}).Dial(network, address) }
	if listens {
		listener := get((&verbline.ListenConfig{Node: node}).Listen(ctx, network, address))
		fmt.Println("listening on", listener.Addr())
		e.connect = listener.Accept
	}
	prefix := log.Prefix()
	play := func(name string, part func(*end, net.Conn)) {
		log.SetPrefix(prefix + name + ": ")
		conn := get(e.connect())
		expect(verbline.PathOf(conn) == e.path, "the connection took %v, not %v", verbline.PathOf(conn), e.path)
		part(e, conn)
	}
	steps := map[string][]step{"streams": streamSteps, "channels": channelSteps, "remote": remoteSteps, "store": storeSteps}[script]
	expect(len(steps) > 0, "there is no script %q", script)
	for _, s := range steps {
		for _, first := range []bool{listens, !listens} {
			if first {
				play(s.name+", first part", s.first)
			} else {
				play(s.name+", second part", s.second)
			}
		}
	}
	if listens {
		play("the peer exits", seeExit)
	} else {
		play("exiting", exitWithoutClosing)
	}
}

// noise is the same in every process, and has no period that could hide a shift.
var noise = func() []byte {
	p := make([]byte, 8<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p)
	return p
}()

// data returns size bytes that depend on the seed.
func data(seed, size int) []byte { return noise[seed*4099%(1<<20):][:size] }

func expect(ok bool, format string, args ...any) {
	if !ok {
		log.Fatalf(format, args...)
	}
}

func expectBytes(got, want []byte) {
	expect(bytes.Equal(got, want), "got %d bytes that differ from the %d sent", len(got), len(want))
}

func expectError(err, want error) { expect(errors.Is(err, want), "got error %v, want %v", err, want) }

func must(err error) { expect(err == nil, "%v", err) }

func get[T any](value T, err error) T {
	must(err)
	return value
}
