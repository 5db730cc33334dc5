package rdma

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// specificity ranks faults, since one failure shows in several ways at once and in
// no fixed order.
type specificity int8

const (
	symptom  specificity = iota - 2 // a flush, which follows every failure
	indirect                        // the peer or the device says that it ended, but not why
	cause
)

// A fault is a reason for a connection to stop. It is never changed.
type fault struct {
	what, remedy string
	match        error // the errno that TCP would give, or a set-up error
	specificity  specificity
	final        bool           // no message that may still be in the completion queue matters
	outage       bool           // the path failed, and the connection may resume on another endpoint
	lossy        bool           // a low retry count may have caused it
	event        *verbs.CMEvent // the event that caused it, for a dial to explain
}

var (
	faultClosed      = &fault{what: "the connection is closed", match: net.ErrClosed, final: true}
	faultNotAccepted = &fault{
		what: "the listener closed before it accepted the connection", match: link.ErrNotAccepted,
	}
	faultAbandoned  = &fault{what: "the link was silent, or was left for a better one", match: syscall.ETIMEDOUT, final: true, outage: true}
	faultReset      = &fault{what: "the peer ended without closing", remedy: "it reset the connection, or its log says why", match: syscall.ECONNRESET}
	faultEnded      = &fault{what: "the stream was ended by CloseWrite", match: syscall.EPIPE}
	faultPeerClosed = &fault{what: "the peer has closed the connection", match: syscall.EPIPE}
)

func setupFault(err error) *fault { return &fault{what: err.Error(), match: err, final: true} }

func cmFault(event verbs.CMEvent) *fault {
	return &fault{
		what:        "the peer ended without closing",
		remedy:      "it exited, or its end failed and its log says why",
		match:       syscall.ECONNRESET,
		specificity: indirect,
		lossy:       true,
		outage:      true,
		event:       &event,
	}
}

func silenceFault(timeout time.Duration) *fault {
	return &fault{
		what:   fmt.Sprintf("the peer timed out: it answered no keepalive within %v", timeout),
		remedy: "check its host, the cables and the switches, or raise VERBLINE_PEER_TIMEOUT",
		match:  syscall.ETIMEDOUT,
		final:  true,
	}
}

func protocolFault(err error) *fault {
	return &fault{
		what:   "the peer broke the protocol: " + err.Error(),
		remedy: "look for memory corruption there, or a program that only imitates the protocol",
		match:  syscall.EPROTO,
	}
}

func driverFault(action string, err error) *fault {
	return &fault{
		what:        fmt.Sprintf("cannot %s: %v", action, err),
		remedy:      seeKernelLog,
		match:       syscall.ECONNABORTED,
		outage:      true,
		specificity: indirect,
	}
}

func queueFault(err error) *fault {
	return &fault{what: err.Error(), remedy: seeKernelLog, match: syscall.ECONNABORTED, outage: true}
}

func asyncFault(t verbs.AsyncType) *fault {
	return &fault{
		what:        fmt.Sprintf("the device stopped the queue pair (%v)", t),
		remedy:      "the peer may have used a revoked or wrong key; otherwise " + seeKernelLog,
		match:       syscall.ECONNRESET,
		specificity: indirect,
		outage:      t == verbs.QPFatal,
	}
}

func deviceFault(what string) *fault {
	return &fault{what: what, remedy: "dial again once the device is back", match: syscall.ENETDOWN, outage: true}
}

const seeKernelLog = "see the kernel's log for the device's fault"

func completionFault(status verbs.Status, vendor uint32) *fault {
	f := &fault{what: status.String(), remedy: seeKernelLog, match: syscall.ECONNABORTED}
	if vendor != 0 {
		f.what += fmt.Sprintf(" (vendor code %#x)", vendor)
	}
	f.outage = slices.Contains([]verbs.Status{verbs.Flushed, verbs.RetryExceeded, verbs.ResponseTimeout, verbs.FatalError, verbs.GeneralError}, status)
	switch status {
	case verbs.Flushed:
		f.what, f.match, f.specificity = "the queue pair stopped: "+f.what, syscall.ECONNRESET, symptom
		f.remedy = "the peer may have gone, or used a revoked or wrong key"
	case verbs.RetryExceeded, verbs.ResponseTimeout:
		f.match, f.lossy = syscall.ETIMEDOUT, true
		f.remedy = "check that the peer is up, and the cables, the MTU along the path and the switches' " +
			"flow control; or raise VERBLINE_ACK_TIMEOUT"
	case verbs.RNRRetryExceeded:
		f.match, f.remedy = syscall.ETIMEDOUT, "the peer had no receive posted; raise its VERBLINE_RNR_RETRY_COUNT"
	case verbs.RemoteAccessError:
		f.match = errors.Join(syscall.ECONNRESET, syscall.EACCES)
		f.remedy = "the peer's memory was revoked, or the key, range or rights are wrong"
	case verbs.RemoteInvalidRequest, verbs.RemoteOperationError, verbs.RemoteAborted:
		f.match, f.remedy = syscall.ECONNRESET, "the peer's device refused a request; see the logs there"
	case verbs.LocalLengthError:
		f.match, f.remedy = syscall.EPROTO, "the peer sent more than a frame holds"
	case verbs.LocalProtectionError:
		f.remedy = "keep memory registered until its operations are done"
	}
	return f
}

// A failure is a fault as users see it.
type failure struct {
	route   verbs.Route
	retries uint8
	*fault
}

func (ep *Endpoint) describe(f *fault) error { return &failure{ep.route, ep.retries, f} }

// Fault returns why the endpoint has stopped, or nil. Messages may still arrive.
func (ep *Endpoint) Fault() error {
	if ep.fault == nil {
		return nil
	}
	return ep.describe(ep.fault)
}

// Err is Fault, once the session has been given every message that arrived.
func (ep *Endpoint) Err() error { return ep.err }

// Disconnected reports whether Err is the peer's disconnection.
func (ep *Endpoint) Disconnected() bool {
	return ep.err != nil && ep.fault.event != nil && ep.fault.event.Type == verbs.Disconnected
}

// EndedError is the error of a write after this side's CloseWrite, or the peer's Close.
func (ep *Endpoint) EndedError(peerClosed bool) error {
	if peerClosed {
		return ep.describe(faultPeerClosed)
	}
	return ep.describe(faultEnded)
}

// SendError says why nothing more can be written, or returns nil, given whether
// the peer has closed and whether this side has ended its stream.
func (ep *Endpoint) SendError(peerClosed, ended bool) error {
	switch {
	case peerClosed:
		return ep.describe(faultPeerClosed)
	case ep.err == nil && ended:
		return ep.describe(faultEnded)
	}
	return ep.err
}

func (f *failure) Error() string {
	text := fmt.Sprintf("rdma to %v on %s port %d: %s", f.route.Remote, f.route.Device, f.route.Port, f.what)
	if f.remedy != "" {
		text += "; " + f.remedy
	}
	if f.lossy && f.retries < maxRetries {
		text += fmt.Sprintf("; the retry count is only %d: raise the dialer's VERBLINE_RETRY_COUNT", f.retries)
	}
	return text
}

func (f *failure) Unwrap() error { return f.match }

// Timeout is what net.OpError asks.
func (f *failure) Timeout() bool { return errors.Is(f.match, syscall.ETIMEDOUT) }

func (ep *Endpoint) event(kind report.Kind, err error) report.Event {
	event := report.Event{Kind: kind, Device: ep.route.Device, Port: ep.route.Port, Err: err}
	if ep.route.Remote.IsValid() {
		event.Addr = ep.route.Remote.String()
	}
	return event
}
