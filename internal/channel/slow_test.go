package channel

import (
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"
)

// A slowConn writes at 1 Mbit/s.
type slowConn struct{ net.Conn }

func (c slowConn) Write(p []byte) (int, error) {
	time.Sleep(time.Duration(len(p)) * 8 * time.Microsecond)
	return c.Conn.Write(p)
}

func TestCloseOutlastsLingerWhileBytesArrive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 1_000_000
		ours, theirs := net.Pipe()
		received := make(chan error)
		go func() {
			c, err := New(t.Context(), theirs, testConfig())
			if err == nil {
				var message []byte
				if message, err = c.Recv(t.Context(), nil); err == nil && len(message) == size {
					_, err = c.Recv(t.Context(), nil)
				}
				_ = c.Close()
			}
			received <- err
		}()
		cfg := testConfig()
		cfg.Linger = 5 * time.Second
		c, err := New(t.Context(), slowConn{ours}, cfg)
		if err != nil {
			t.Fatal(err)
		}
		start := time.Now()
		if err := errors.Join(c.Send(t.Context(), make([]byte, size)), c.Close()); err != nil || time.Since(start) < 8*time.Second {
			t.Errorf("after %v: %v", time.Since(start), err)
		}
		if err := <-received; !errors.Is(err, io.EOF) {
			t.Errorf("the peer's last error is %v", err)
		}
	})
}
