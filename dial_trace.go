package verbline

import (
	"context"
	"errors"
	"net/http/httptrace"
)

// traceFastPaths keeps an httptrace.ClientTrace in ctx truthful. A fast path ends
// package net's dial with errConnected, which the trace would report as a failure.
func traceFastPaths(ctx context.Context) context.Context {
	trace := httptrace.ContextClientTrace(ctx)
	if trace == nil || trace.ConnectDone == nil {
		return ctx
	}
	// WithClientTrace would call the caller's hooks as well as these, so these
	// start from an empty context.
	hooks := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{
		DNSStart: trace.DNSStart, DNSDone: trace.DNSDone, ConnectStart: trace.ConnectStart,
		ConnectDone: func(network, address string, err error) {
			if errors.Is(err, errConnected) {
				err = nil
			}
			trace.ConnectDone(network, address, err)
		},
	})
	return overlaidContext{ctx, hooks}
}

// An overlaidContext prefers the values of another context to its own.
type overlaidContext struct {
	context.Context
	overlay context.Context
}

func (c overlaidContext) Value(key any) any {
	if value := c.overlay.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}
