package conntest

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"time"
)

func acceptorWritesFirst(t *testing.T, a, b net.Conn) {
	send(t, b, []byte("220 ready"))
	expect(t, a, []byte("220 ready"))
	if n, err := a.Read(nil); n != 0 || err != nil {
		t.Errorf("empty Read = %d, %v", n, err)
	}
	send(t, a, nil)
}

func sizesBothWays(t *testing.T, a, b net.Conn) {
	var sizes []int
	total := 0
	for power := 1; power <= 128<<10; power *= 2 {
		for _, size := range []int{power - 9, power - 8, power - 1, power, power + 1} {
			if size > 0 {
				sizes = append(sizes, size)
				total += size
			}
		}
	}
	data := Pattern(1, total)
	var wg sync.WaitGroup
	for _, c := range []net.Conn{a, b} {
		wg.Go(func() {
			rest := data
			for _, size := range sizes {
				send(t, c, rest[:size])
				rest = rest[size:]
			}
		})
		wg.Go(func() {
			rest := data
			for i := range sizes {
				size := sizes[len(sizes)-1-i]
				expect(t, c, rest[:size])
				rest = rest[size:]
			}
		})
	}
	wg.Wait()
}

func halfClose(t *testing.T, a, b net.Conn) {
	send(t, a, []byte("request"))
	if err := CloseWrite(a); err != nil {
		t.Fatal(err)
	}
	_, err := a.Write([]byte("more"))
	if runtime.GOOS != "windows" {
		expectError(t, err, "write", syscall.EPIPE)
	}
	expect(t, b, []byte("request"))
	expectEOF(t, b)
	send(t, b, []byte("reply"))
	if err := CloseWrite(b); err != nil {
		t.Fatal(err)
	}
	expect(t, a, []byte("reply"))
	expectEOF(t, a)
}

func noHalfClose(t *testing.T, a, b net.Conn) {
	for range 2 {
		expectError(t, CloseWrite(a), "close", errors.ErrUnsupported)
		send(t, a, []byte("still open"))
		expect(t, b, []byte("still open"))
	}
}

func writeThenClose(t *testing.T, a, b net.Conn) {
	data := Pattern(2, 1<<20)
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		send(t, a, data)
		if err := a.Close(); err != nil {
			t.Errorf("Close: %v", err)
		}
	})
	expect(t, b, data)
	expectEOF(t, b)
}

func deadlineExtends(t *testing.T, a, b net.Conn) {
	for _, left := range []time.Duration{-time.Hour, time.Millisecond, 20 * time.Millisecond} {
		_ = a.SetReadDeadline(time.Now().Add(left))
		_, err := a.Read(make([]byte, 1))
		expectError(t, err, "read", os.ErrDeadlineExceeded)
		send(t, b, []byte("late"))
		_, err = a.Read(make([]byte, 1))
		expectError(t, err, "read", os.ErrDeadlineExceeded)
		_ = a.SetReadDeadline(time.Now().Add(time.Hour))
		expect(t, a, []byte("late"))
	}
}

// fill writes block over and over until a deadline passes with nothing taken,
// and returns how many bytes were.
func fill(t *testing.T, c net.Conn, block []byte) (written int) {
	t.Helper()
	defer c.SetWriteDeadline(time.Time{}) //nolint:errcheck // a closed connection fails the next step
	for written < 256<<20 {
		_ = c.SetWriteDeadline(time.Now().Add(50 * time.Millisecond))
		n, err := c.Write(block[written%len(block):])
		if written += n; err == nil {
			continue
		}
		expectError(t, err, "write", os.ErrDeadlineExceeded)
		if n == 0 && written > 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
			return written
		}
	}
	t.Fatal("a writer never blocks behind a reader that does not read")
	return 0
}

// stalledReader checks that a Write cut short counts exactly what it sent.
func stalledReader(t *testing.T, a, b net.Conn, end func(net.Conn) error) {
	block := Pattern(3, 100_003)
	written := fill(t, a, block)
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() {
		send(t, a, []byte("end"))
		if err := end(a); err != nil {
			t.Error(err)
		}
	})
	for ; written > 0; written -= len(block) {
		expect(t, b, block[:min(written, len(block))])
	}
	expect(t, b, []byte("end"))
	expectEOF(t, b)
}

func writesStayWhole(t *testing.T, a, b net.Conn) {
	const writers, each, size = 4, 4, 70_001
	var wg sync.WaitGroup
	defer wg.Wait()
	for w := range byte(writers) {
		wg.Go(func() {
			for range each {
				send(t, a, bytes.Repeat([]byte{w}, size))
			}
		})
	}
	got := make([]byte, size)
	for range writers * each {
		if _, err := io.ReadFull(b, got); err != nil {
			t.Error(err)
			return
		}
		if bytes.Count(got, got[:1]) != size {
			t.Error("concurrent writes were mixed")
		}
	}
}

func closeInterrupts(t *testing.T, a, _ net.Conn) {
	var wg sync.WaitGroup
	for range 2 {
		wg.Go(func() {
			_, err := a.Read(make([]byte, 1))
			expectError(t, err, "read", net.ErrClosed)
		})
	}
	block := make([]byte, 64<<10)
	fill(t, a, block)
	started := make(chan struct{})
	wg.Go(func() {
		close(started)
		var err error
		for range 4096 {
			if _, err = a.Write(block); err != nil {
				break
			}
		}
		expectError(t, err, "write", net.ErrClosed)
	})
	<-started
	runtime.Gosched()
	_ = a.Close() // it may report that the peer has not taken everything
	wg.Wait()
}

func afterClose(t *testing.T, a, _ net.Conn) {
	if err := a.Close(); err != nil {
		t.Fatal(err)
	}
	_, err := a.Read(make([]byte, 1))
	expectError(t, err, "read", net.ErrClosed)
	_, err = a.Write([]byte{1})
	expectError(t, err, "write", net.ErrClosed)
	expectError(t, a.SetDeadline(time.Now()), "set", net.ErrClosed)
	expectError(t, CloseWrite(a), "close", net.ErrClosed)
	expectError(t, a.Close(), "close", net.ErrClosed)
	if a.LocalAddr() == nil || a.RemoteAddr() == nil {
		t.Error("a closed connection has lost its addresses")
	}
}

func writeToClosedPeer(t *testing.T, a, b net.Conn) {
	if err := b.Close(); err != nil {
		t.Fatal(err)
	}
	expectEOF(t, a)
	if runtime.GOOS == "linux" {
		send(t, a, []byte("the first write succeeds"))
	}
	block := make([]byte, 64<<10)
	for range 4096 {
		if _, err := a.Write(block); err != nil {
			if runtime.GOOS != "windows" {
				expectError(t, err, "write", syscall.EPIPE, syscall.ECONNRESET)
			}
			return
		}
	}
	t.Error("writes to a closed peer never fail")
}
