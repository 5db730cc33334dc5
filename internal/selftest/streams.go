package selftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/verbline/verbline/internal/bench"
)

const (
	maxWrite     = 1 << 20
	maxRoundTrip = 16 << 10
	// echoBuffer is the most that the server reads of a stream at once.
	echoBuffer = 64 << 10
)

// roundTrips has one small request under way at a time. Now and then it pauses,
// so that both ends stop polling and depend on the adapter's interrupts.
func (t *trial) roundTrips(ctx context.Context) error {
	return t.withEcho(ctx, bench.Stream, echoBuffer, func(conn net.Conn) error {
		data, out, in := newSequence(), make([]byte, maxRoundTrip), make([]byte, maxRoundTrip)
		return t.repeat(func() error {
			request := data.fill(out[:data.size(maxRoundTrip)])
			if _, err := conn.Write(request); err != nil {
				return err
			}
			if _, err := io.ReadFull(conn, in[:len(request)]); err != nil {
				return err
			}
			if err := compare("a reply", 0, in[:len(request)], request); err != nil {
				return err
			}
			if t.checked(len(request)); t.count.Load()%64 == 0 {
				time.Sleep(3 * time.Millisecond)
			}
			return nil
		})
	})
}

// stream keeps both directions of a connection full.
func (t *trial) stream(ctx context.Context) error {
	return t.withEcho(ctx, bench.Stream, echoBuffer, func(conn net.Conn) error {
		return echoStream(conn, maxWrite, t.repeat, t.checked)
	})
}

// churn makes one connection after another, and ends each after a single write.
func (t *trial) churn(ctx context.Context) error {
	once := func(step func() error) error { return step() }
	return t.repeat(func() error {
		total := 0
		err := t.withEcho(ctx, bench.Stream, maxRoundTrip, func(conn net.Conn) error {
			return echoStream(conn, maxRoundTrip, once, func(n int) { total += n })
		})
		if err == nil {
			t.checked(total)
		}
		return err
	})
}

// echoStream makes a write of up to most bytes for each step of repeat, and then
// closes its direction. Meanwhile it checks the echo, which must end where the
// writes did, and tells checked of each read.
func echoStream(conn net.Conn, most int, repeat func(func() error) error, checked func(int)) error {
	data := newSequence()
	expected := data
	var sent, received int64
	send := func() error {
		sizes, out := newSequence(), make([]byte, most)
		err := repeat(func() error {
			n, err := conn.Write(data.fill(out[:sizes.size(most)]))
			sent += int64(n)
			return err
		})
		if err != nil {
			return err
		}
		return conn.(interface{ CloseWrite() error }).CloseWrite()
	}
	receive := func() error {
		sizes, in, want := newSequence(), make([]byte, most), make([]byte, most)
		for {
			n, err := conn.Read(in[:sizes.size(most)])
			if err := compare("the stream", received, in[:n], expected.fill(want[:n])); err != nil {
				return err
			}
			if received += int64(n); n > 0 {
				checked(n)
			}
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
		}
	}
	if err := duplex(send, receive, conn.Close); err != nil {
		return err
	}
	if received != sent {
		return fmt.Errorf("lost data: the stream ended after %d of %d bytes", received, sent)
	}
	return nil
}
