package bench

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"sync"
	"time"
)

// exitTimeout is how long a child may take to end before it is killed.
const exitTimeout = 10 * time.Second

// A Child is a process that answers JSON requests on its standard streams, by
// way of Answer. It ends when its input does, so it outlives no parent, however
// that dies.
type Child struct {
	encoder *json.Encoder
	decoder *json.Decoder
	kill    func()
	stop    func() (lastWords string)
}

// answer is a Child's reply.
type answer struct {
	Value any
	Error string `json:",omitempty"`
}

// StartChild starts cmd, whose standard streams must be unset.
func StartChild(cmd *exec.Cmd) (*Child, error) {
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	var stderr bytes.Buffer
	cmd.Stderr, cmd.WaitDelay = &stderr, time.Second
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	kill := func() { _ = cmd.Process.Kill() }
	return &Child{json.NewEncoder(stdin), json.NewDecoder(stdout), kill, sync.OnceValue(func() string {
		_ = stdin.Close()
		defer time.AfterFunc(exitTimeout, kill).Stop()
		_ = cmd.Wait()
		return strings.TrimSpace(cmd.ProcessState.String() + "\n" + stderr.String())
	})}, nil
}

// ChildAt stands for a process elsewhere that runs Answer on conn.
func ChildAt(conn io.ReadWriteCloser) *Child {
	hangUp := func() { _ = conn.Close() }
	return &Child{json.NewEncoder(conn), json.NewDecoder(conn), hangUp, func() string {
		hangUp()
		return "connection lost"
	}}
}

// Ask sends a request and decodes the answer into reply, which is a pointer or
// nil. If ctx ends first, the child is killed.
func (c *Child) Ask(ctx context.Context, request, reply any) error {
	return c.askUntil(ctx, context.Background(), request, reply)
}

// askUntil is like Ask. If wanted ends first, the child cancels the request's
// context and lives on.
func (c *Child) askUntil(ctx, wanted context.Context, request, reply any) error {
	defer context.AfterFunc(ctx, c.kill)()
	a := answer{Value: reply}
	err := c.encoder.Encode(request)
	if err == nil {
		withdrawn := make(chan error, 1)
		stop := context.AfterFunc(wanted, func() { withdrawn <- c.encoder.Encode(nil) })
		if err = c.decoder.Decode(&a); !stop() {
			<-withdrawn
		}
	}
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil:
		return fmt.Errorf("the other process has ended: %s", c.stop())
	case a.Error != "":
		return errors.New(a.Error)
	}
	return nil
}

// Stop ends the child and waits for it.
func (c *Child) Stop() { c.stop() }

// Answer is the child's side: it passes each request from in to handle, and
// writes the result to out. A JSON null ends the context of the latest request.
// The end of in ends every request's context, at once, and then Answer.
// The caller must exit soon after, as a read of in may be pending.
func Answer[Request any](ctx context.Context, in io.Reader, out io.Writer, handle func(context.Context, Request) (any, error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	requests := make(chan func() (any, error), 1)
	go func() {
		defer cancel()
		withdraw := func() {}
		for decoder := json.NewDecoder(in); ; {
			var request *Request
			if decoder.Decode(&request) != nil {
				return
			}
			if request == nil {
				withdraw()
				continue
			}
			// What a request has started may run on, so its context outlives the answer.
			wanted, stop := context.WithCancel(ctx)
			withdraw = stop
			requests <- func() (any, error) { return handle(wanted, *request) }
		}
	}()
	for {
		select {
		case <-ctx.Done():
			return nil
		case run := <-requests:
			value, err := run()
			a := answer{Value: value}
			if err != nil {
				a = answer{Error: err.Error()}
			}
			if err := json.NewEncoder(out).Encode(a); err != nil {
				return err
			}
		}
	}
}
