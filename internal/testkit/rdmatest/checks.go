package rdmatest

import (
	"bytes"
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/testkit/conntest"
)

// Check ends the test on an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError checks that err matches target and has each of words in its text.
func WantError(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if err == nil || target != nil && !errors.Is(err, target) {
		t.Fatalf("got error %v, want %v", err, target)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("error %q lacks %q", err, word)
		}
	}
}

// WantReason is WantError for the reason of a failed dial or listener.
func WantReason(t testing.TB, err error, reason report.Reason, words ...string) {
	t.Helper()
	WantError(t, err, nil, words...)
	if got := report.ReasonOf(err); got != reason {
		t.Errorf("error %q has reason %s, want %s", err, got, reason)
	}
}

// Write writes all of p.
func Write(t testing.TB, c net.Conn, p []byte) {
	t.Helper()
	_, err := c.Write(p)
	Check(t, err)
}

// Read reads len(want) bytes and compares them.
func Read(c net.Conn, want []byte) error {
	got := make([]byte, len(want))
	if _, err := io.ReadFull(c, got); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return errors.New("the bytes arrived changed")
	}
	return nil
}

// ReadError returns the error of the next Read.
func ReadError(c net.Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

// Start runs f beside the test, and returns a function that waits for it.
func Start(f func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return sync.OnceValue(func() error { return <-done })
}

// StartWrite is Start for one Write.
func StartWrite(c net.Conn, p []byte) (wait func() error) {
	return Start(func() error {
		_, err := c.Write(p)
		return err
	})
}

// Pattern returns 8 MiB of test data.
var Pattern = sync.OnceValue(func() []byte { return conntest.Pattern(1, 8<<20) })

// Transfer moves and checks n bytes.
func Transfer(t testing.TB, from, to net.Conn, n int) {
	t.Helper()
	written := StartWrite(from, Pattern()[:n])
	Check(t, Read(to, Pattern()[:n]))
	Check(t, written())
}

// Exchange moves a few bytes each way.
func Exchange(t testing.TB, a, b net.Conn) {
	t.Helper()
	Transfer(t, a, b, 100)
	Transfer(t, b, a, 100)
}
