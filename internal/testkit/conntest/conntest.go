// Package conntest is the conformance suite that every path's net.Conn passes,
// TCP included.
package conntest

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/nettest"
)

// patience only turns a hang into a failure.
const patience = 2 * time.Minute

// Run checks the net.Conn contract. pair returns the two ends of a new
// connection, which Run closes.
func Run(t *testing.T, pair func(t *testing.T) (dialed, accepted net.Conn)) {
	run(t, pair, halfClose, CloseWrite)
}

// RunWithoutHalfClose is Run for a protocol that has no half-close, whose
// CloseWrite must fail and change nothing.
func RunWithoutHalfClose(t *testing.T, pair func(t *testing.T) (dialed, accepted net.Conn)) {
	run(t, pair, noHalfClose, net.Conn.Close)
}

// run takes the case that checks CloseWrite, and the call that ends a stream.
func run(t *testing.T, pair func(t *testing.T) (dialed, accepted net.Conn), closeWrite func(t *testing.T, a, b net.Conn), end func(net.Conn) error) {
	t.Run("nettest", func(t *testing.T) {
		nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
			a, b = pair(t)
			return a, b, func() { closeBoth(a, b) }, nil
		})
	})
	for _, test := range []struct {
		name string
		run  func(t *testing.T, a, b net.Conn)
	}{
		{"AcceptorWritesFirst", acceptorWritesFirst},
		{"SizesBothWays", sizesBothWays},
		{"HalfClose", closeWrite},
		{"WriteThenClose", writeThenClose},
		{"DeadlineExtends", deadlineExtends},
		{"StalledReader", func(t *testing.T, a, b net.Conn) { stalledReader(t, a, b, end) }},
		{"WritesStayWhole", writesStayWhole},
		{"CloseInterrupts", closeInterrupts},
		{"AfterClose", afterClose},
		{"WriteToClosedPeer", writeToClosedPeer},
	} {
		t.Run(test.name, func(t *testing.T) {
			a, b := pair(t)
			watchdog := time.AfterFunc(patience, func() { closeBoth(a, b) })
			defer closeBoth(a, b)
			test.run(t, a, b)
			if !watchdog.Stop() {
				t.Errorf("no end after %v", patience)
			}
		})
	}
}

func closeBoth(a, b net.Conn) {
	var wg sync.WaitGroup
	wg.Go(func() { _ = a.Close() })
	_ = b.Close()
	wg.Wait()
}

// Pattern returns n bytes that depend on seed alone. A shorter pattern is a
// prefix of a longer one.
func Pattern(seed byte, n int) []byte {
	p := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(p)
	return p
}

// CloseWrite half-closes a connection of any path.
func CloseWrite(c net.Conn) error {
	return c.(interface{ CloseWrite() error }).CloseWrite()
}

func send(t *testing.T, c net.Conn, p []byte) {
	t.Helper()
	if n, err := c.Write(p); n != len(p) || err != nil {
		t.Errorf("Write of %d bytes = %d, %v", len(p), n, err)
	}
}

func expect(t *testing.T, c net.Conn, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(c, got); err != nil {
		t.Errorf("read %d of %d bytes: %v", n, len(want), err)
	} else if !bytes.Equal(got, want) {
		t.Errorf("%d bytes arrived changed", len(want))
	}
}

func expectEOF(t *testing.T, c net.Conn) {
	t.Helper()
	for range 2 {
		if n, err := c.Read(make([]byte, 1)); n != 0 || err != io.EOF { //nolint:errorlint // it must be bare
			t.Errorf("Read at the end = %d, %v; want a bare io.EOF", n, err)
		}
	}
}

func expectError(t *testing.T, err error, op string, targets ...error) {
	t.Helper()
	opErr, ok := err.(*net.OpError) //nolint:errorlint // callers of package net assert the type
	if !ok || opErr.Op != op || opErr.Addr == nil {
		t.Errorf("got %#v; want a *net.OpError of %q with an address", err, op)
		return
	}
	for _, target := range targets {
		if errors.Is(err, target) && opErr.Timeout() == errors.Is(target, os.ErrDeadlineExceeded) {
			return
		}
	}
	t.Errorf("%s: got %v; want one of %v", op, err, targets)
}
