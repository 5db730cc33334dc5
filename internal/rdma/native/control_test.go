package native

import (
	"bytes"
	"context"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
)

func TestControlMessages(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		a, b := w.Pair()
		ctx := t.Context()
		Write(t, a, Pattern()[:baseWindow]) // the stream is full, and nobody reads it
		const count = 200
		sent := Start(func() (err error) {
			for i := 0; i < count && err == nil; i++ {
				err = a.Fabric().SendControl(ctx, Pattern()[i:][:i%(link.MaxControl+1)])
			}
			return err
		})
		Pass(0)
		Check(t, Read(b, Pattern()[:baseWindow])) // nor do control messages that nobody takes hold up the stream
		Write(t, a, Pattern()[:baseWindow])
		var message [link.MaxControl]byte
		for i := range count {
			n, err := b.Fabric().ReceiveControl(ctx, &message)
			if Check(t, err); !bytes.Equal(message[:n], Pattern()[i:][:i%(link.MaxControl+1)]) {
				t.Fatalf("message %d arrived changed", i)
			}
		}
		Check(t, sent())
		WantError(t, a.Fabric().SendControl(ctx, Pattern()[:link.MaxControl+1]), nil, "exceeds")

		brief, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, err := b.Fabric().ReceiveControl(brief, &message)
		WantError(t, err, context.DeadlineExceeded)

		receive := func(e End) func() error {
			return Start(func() error {
				_, err := e.Fabric().ReceiveControl(ctx, new([link.MaxControl]byte))
				return err
			})
		}
		first, second := receive(a), receive(a)
		Check(t, a.Fabric().SendControl(ctx, []byte("last")))
		Pass(0)
		Check(t, a.Close())
		WantError(t, first(), net.ErrClosed)
		WantError(t, second(), net.ErrClosed)
		Check(t, receive(b)())
		WantError(t, receive(b)(), io.EOF)
		WantError(t, b.Fabric().SendControl(ctx, nil), syscall.EPIPE)
	})
}
