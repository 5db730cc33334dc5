package call_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
)

// The tests run on pipes in a bubble, where a wait that cannot end fails at once.
// The suite in internal/channel makes calls on every path.
type rig struct {
	*testing.T
	node   *verbline.Node
	server call.Server
}

func bubble(t *testing.T, body func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		node, err := verbline.Open(verbline.Config{Paths: []verbline.Path{verbline.PathTCP}})
		r := &rig{T: t, node: node}
		r.check(err)
		defer node.Close()
		body(r)
	})
}

func (r *rig) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) want(what string, err, want error) {
	r.Helper()
	if !errors.Is(err, want) {
		r.Errorf("%s: got %v, want %v", what, err, want)
	}
}

const maxMessage = 4 << 20

func (r *rig) channels() (near, far *verbline.Channel) {
	a, b := net.Pipe()
	made := background(func() (err error) {
		far, err = r.node.NewChannel(r.Context(), b, verbline.ChannelConfig{MaxMessageSize: maxMessage})
		return err
	})
	near, err := r.node.NewChannel(r.Context(), a, verbline.ChannelConfig{})
	r.check(errors.Join(err, <-made))
	r.Cleanup(func() { _, _ = near.Close(), far.Close() }) // or the collector would, outside the bubble
	return near, far
}

func background(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

// serve returns the client's Channel, and the result of Serve.
func (r *rig) serve(handler call.Handler) (*verbline.Channel, <-chan error) {
	near, far := r.channels()
	return near, background(func() error { return r.server.Serve(far, handler) })
}

func (r *rig) connect(handler call.Handler) (*call.Client, <-chan error) {
	ch, served := r.serve(handler)
	client, err := call.NewClient(r.Context(), ch)
	r.check(err)
	return client, served
}

func (r *rig) start(ctx context.Context, client *call.Client, request string) <-chan error {
	defer synctest.Wait()
	return background(func() error {
		_, err := client.Call(ctx, []byte(request), nil)
		return err
	})
}

func (r *rig) echo(client *call.Client, times int) {
	r.Helper()
	for range times {
		if got, err := client.Call(r.Context(), []byte("echo"), nil); err != nil || string(got) != "echo" {
			r.Fatalf("got %q, %v", got, err)
		}
	}
}

var errMissing = &call.Error{Code: 404, Message: "missing"}

// obey does what the request says, and echoes any other.
func obey(ctx context.Context, request, _ []byte) ([]byte, error) {
	switch string(request) {
	case "wait":
		<-ctx.Done()
		return nil, ctx.Err()
	case "sleep":
		time.Sleep(time.Hour)
	case "fail":
		return nil, fmt.Errorf("key \x1b[31m: %w", errMissing)
	case "time out":
		return nil, fmt.Errorf("backend: %w", context.DeadlineExceeded)
	case "panic":
		panic("secret")
	case "exit":
		runtime.Goexit()
	case "large":
		return make([]byte, maxMessage), nil
	}
	return request, nil
}

// eachMode runs body on a new connection, and on one where enough quick calls have
// made the server run them on its reading goroutine.
func eachMode(t *testing.T, body func(r *rig, warmUp func(*call.Client))) {
	for _, calls := range []int{0, 300} {
		t.Run(fmt.Sprint("after ", calls), func(t *testing.T) {
			bubble(t, func(r *rig) { body(r, func(c *call.Client) { r.echo(c, calls) }) })
		})
	}
}

func TestManyCallersGetTheirOwnReplies(t *testing.T) {
	bubble(t, func(r *rig) {
		var running, most atomic.Int32
		r.server.MaxCalls = 5
		client, served := r.connect(func(_ context.Context, request, buf []byte) ([]byte, error) {
			if n := running.Add(1); n >= 5 {
				most.Or(n)
			}
			defer running.Add(-1)
			time.Sleep(time.Duration(len(request)) * time.Millisecond)
			return append(buf, request...), nil
		})
		var callers sync.WaitGroup
		for i := range 40 {
			callers.Go(func() {
				for j := range 10 {
					want := bytes.Repeat([]byte{byte(i), byte(j)}, 1+i*j)
					buf := bytes.Clone(want)
					if got, err := client.Call(r.Context(), buf, buf); err != nil || !bytes.Equal(got, want) {
						r.Errorf("got %x, %v", got, err)
					}
				}
			})
		}
		callers.Wait()
		if most.Load() != 5 {
			r.Errorf("the handlers at once were %d, want 5", most.Load())
		}
		r.check(errors.Join(client.Close(), <-served))
	})
}

func TestSlowHandlerDelaysNoOtherCall(t *testing.T) {
	eachMode(t, func(r *rig, warmUp func(*call.Client)) {
		client, _ := r.connect(obey)
		warmUp(client)
		began := time.Now()
		slow := r.start(r.Context(), client, "sleep")
		if r.echo(client, 3); time.Since(began) > 2*time.Millisecond {
			r.Errorf("the quick calls took %v of the bubble's time", time.Since(began))
		}
		r.check(<-slow)
	})
}

func TestDeadlineAndCancellationReachTheHandler(t *testing.T) {
	eachMode(t, func(r *rig, warmUp func(*call.Client)) {
		r.server.MaxCalls = 1 // the cancellation gets through although every slot is taken
		contexts := make(chan context.Context, 1)
		client, served := r.connect(func(ctx context.Context, request, buf []byte) ([]byte, error) {
			if string(request) == "wait" {
				derived, cancel := context.WithCancel(ctx)
				defer cancel()
				contexts <- ctx
				ctx = derived
			}
			return obey(ctx, request, buf)
		})
		warmUp(client)
		ctx, cancel := context.WithTimeout(r.Context(), time.Minute)
		result := r.start(ctx, client, "wait")
		theirs := <-contexts
		want, _ := ctx.Deadline()
		if got, ok := theirs.Deadline(); !ok || !got.Equal(want) || theirs.Err() != nil {
			r.Errorf("the handler's deadline is %v, want %v", got, want)
		}
		queued := r.start(ctx, client, "echo")
		cancel()
		<-theirs.Done()
		r.want("the call", <-result, context.Canceled)
		r.want("a call that waited for a slot", <-queued, context.Canceled)
		r.want("the handler's context", theirs.Err(), context.Canceled)
		r.echo(client, 1)

		ctx, cancel = context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		r.want("a call past its deadline", <-r.start(ctx, client, "wait"), context.DeadlineExceeded)
		<-contexts

		result = r.start(r.Context(), client, "wait")
		r.check(client.Close())
		r.want("a call at Close", <-result, net.ErrClosed)
		r.check(<-served)
	})
}

func TestLateReplyLeavesTheBufferAlone(t *testing.T) {
	bubble(t, func(r *rig) {
		client, _ := r.connect(obey)
		ctx, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		buf := make([]byte, 10)
		_, err := client.Call(ctx, []byte("sleep"), buf)
		r.want("the call", err, context.DeadlineExceeded)
		if time.Sleep(2 * time.Hour); !bytes.Equal(buf, make([]byte, 10)) {
			r.Errorf("the buffer holds %q", buf)
		}
	})
}

func TestFailuresCostOnlyTheirCall(t *testing.T) {
	eachMode(t, func(r *rig, warmUp func(*call.Client)) {
		var log strings.Builder
		r.server.Logger = slog.New(slog.NewTextHandler(&log, nil))
		client, _ := r.connect(obey)
		for request, want := range map[string]string{
			"fail": "key \ufffd[31m: missing", "time out": "backend", "panic": "panicked", "exit": "panicked", "large": "MaxMessageSize",
		} {
			warmUp(client)
			err := <-r.start(r.Context(), client, request)
			if _, remote := errors.AsType[*call.Error](err); !remote || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") ||
				errors.Is(err, errMissing) != (request == "fail") || errors.Is(err, context.DeadlineExceeded) != (request == "time out") {
				r.Errorf("%s gives %v", request, err)
			}
			r.echo(client, 1)
		}
		_, err := client.Call(r.Context(), make([]byte, maxMessage), nil)
		r.want("a large request", err, verbline.ErrMessageTooLarge)
		if r.echo(client, 1); !strings.Contains(log.String(), "secret") || !strings.Contains(log.String(), "obey") {
			r.Errorf("the log has %q", log.String())
		}
	})
}

func TestShutdownAnswersTheCallsInProgress(t *testing.T) {
	eachMode(t, func(r *rig, warmUp func(*call.Client)) {
		client, served := r.connect(obey)
		idle, _ := r.connect(obey)
		warmUp(client)
		slow := r.start(r.Context(), client, "sleep")
		shutdown := background(func() error { return r.server.Shutdown(r.Context()) })
		synctest.Wait()
		r.want("a new call", <-r.start(r.Context(), client, "echo"), call.ErrShutdown)
		r.check(errors.Join(<-slow, <-shutdown))
		r.want("Serve", <-served, call.ErrShutdown)
		r.want("a later call", <-r.start(r.Context(), idle, "echo"), call.ErrShutdown)
		_, served = r.serve(obey)
		r.want("a later Serve", <-served, call.ErrShutdown)
	})
}

func TestShutdownThatRunsOutOfTimeCancels(t *testing.T) {
	bubble(t, func(r *rig) {
		client, served := r.connect(obey)
		result := r.start(r.Context(), client, "wait")
		ctx, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		r.want("Shutdown", r.server.Shutdown(ctx), context.DeadlineExceeded)
		if err := <-result; err == nil || errors.Is(err, call.ErrShutdown) {
			r.Errorf("a call whose handler ran gives %v", err)
		}
		r.want("Serve", <-served, call.ErrShutdown)
	})
}

// message builds what docs/wire/call.md describes.
func message(kind, slot byte, rest string) []byte {
	return append([]byte{kind, 0, slot, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}, rest...)
}

const helloOfTwo = "\x01\x00\x00\x00\x02\x00\x00\x00VLCALL\x00\x01"

func TestGoldenServer(t *testing.T) {
	bubble(t, func(r *rig) {
		r.server.MaxCalls = 2
		ch, _ := r.serve(obey)
		expect := func(want string) {
			if got, err := ch.Recv(r.Context(), nil); string(got) != want {
				r.Errorf("got %q, %v\nwant %q", got, err, want)
			}
		}
		expect(helloOfTwo)
		r.check(ch.Send(r.Context(), message(2, 1, "hi")))
		expect(string(message(4, 1, "hi")))
		r.check(ch.Send(r.Context(), message(2, 0, "fail")))
		expect("\x05\x00\x00\x00\x94\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00key \x1b[31m: missing")
		r.check(ch.Send(r.Context(), []byte("\x02\x00\x00\x00\x00\x00\x00\x00\x09\x00\x00\x00\x00\x00\x00\x00wait")))
		expect("\x05\x00\x00\x00\x00\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00context deadline exceeded")
		r.check(errors.Join(ch.Send(r.Context(), message(2, 0, "wait")), ch.Send(r.Context(), message(3, 0, ""))))
		expect("\x05\x00\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00\x00\x00\x00\x00context canceled")
		r.check(r.server.Shutdown(r.Context()))
		expect(string(message(6, 0, "")))
	})
}

func TestBadClientCostsOnlyItsConnection(t *testing.T) {
	for name, messages := range map[string][][]byte{
		"short":        {{2}},
		"unknown kind": {message(9, 0, "")},
		"no such slot": {message(2, 2, "")},
		"slot in use":  {message(2, 0, "wait"), message(2, 0, "wait")},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *rig) {
				r.server.MaxCalls = 2
				good, _ := r.connect(obey)
				ch, served := r.serve(obey)
				for _, m := range messages {
					r.check(ch.Send(r.Context(), m))
				}
				r.want("Serve", <-served, syscall.EPROTO)
				r.echo(good, 1)
			})
		})
	}
}

func TestClientThatDoesNotReadDelaysNoOther(t *testing.T) {
	bubble(t, func(r *rig) {
		r.server.MaxCalls = 8
		good, _ := r.connect(obey)
		ch, _ := r.serve(obey)
		for slot := range byte(8) {
			r.check(ch.Send(r.Context(), message(2, slot, strings.Repeat("x", 1<<20))))
		}
		synctest.Wait()
		r.echo(good, 20)
	})
}

func TestBadServer(t *testing.T) {
	for name, c := range map[string]struct {
		messages []string
		want     error
	}{
		"no hello":     {[]string{"hello"}, syscall.EPROTO},
		"no calls":     {nil, io.ErrUnexpectedEOF},
		"unasked":      {[]string{helloOfTwo, string(message(4, 1, ""))}, syscall.EPROTO},
		"no such slot": {[]string{helloOfTwo, string(message(4, 2, ""))}, syscall.EPROTO},
		"unknown kind": {[]string{helloOfTwo, string(message(9, 0, ""))}, syscall.EPROTO},
		"no answer":    {[]string{helloOfTwo}, io.ErrUnexpectedEOF},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *rig) {
				near, far := r.channels()
				for _, m := range c.messages {
					r.check(far.Send(r.Context(), []byte(m)))
				}
				r.check(far.Close())
				client, err := call.NewClient(r.Context(), near)
				if err == nil {
					_, err = client.Call(r.Context(), nil, nil)
				}
				r.want("the client", err, c.want)
			})
		})
	}
}
