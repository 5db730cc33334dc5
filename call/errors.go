package call

import (
	"context"
	"errors"
	"strings"
	"unicode"
)

// ErrShutdown means that the server is shutting down. A call that fails with it
// never reached its handler, so it is safe to repeat elsewhere.
var ErrShutdown = errors.New("the server is shutting down")

// An Error is a handler's error, as the caller receives it. A handler may return
// or wrap one in order to set the Code.
type Error struct {
	Code    uint32 // the program's own, or 0
	Message string // up to 4096 bytes of the handler's error

	cause error // a context's error, if the handler's matched one
}

// Error returns the Message, with control characters replaced.
func (e *Error) Error() string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsGraphic(r) {
			return unicode.ReplacementChar
		}
		return r
	}, e.Message)
}

// Is reports whether target is an *Error with the same Code, other than 0. So an
// Error that both ends declare works with [errors.Is]. It also matches
// context.DeadlineExceeded or context.Canceled if the handler's error did.
func (e *Error) Is(target error) bool {
	if other, ok := target.(*Error); ok {
		return e.Code != 0 && other != nil && e.Code == other.Code
	}
	return e.cause != nil && target == e.cause
}

// encodeError returns the message that reports err, with at most room bytes of text.
func encodeError(slot int, err error, room int) (header, []byte) {
	h := header{kind: kindFailure, slot: slot}
	if coded, ok := errors.AsType[*Error](err); ok {
		h.code = coded.Code
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		h.value = causeDeadline
	case errors.Is(err, context.Canceled):
		h.value = causeCanceled
	}
	text := err.Error()
	return h, []byte(text[:min(len(text), maxText, room)])
}

func decodeError(h header, text []byte) error {
	e := &Error{Code: h.code, Message: string(text[:min(len(text), maxText)])}
	switch h.value {
	case causeDeadline:
		e.cause = context.DeadlineExceeded
	case causeCanceled:
		e.cause = context.Canceled
	case causeShutdown:
		return ErrShutdown
	}
	return e
}
