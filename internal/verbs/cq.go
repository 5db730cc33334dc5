package verbs

import "fmt"

// A CompChannel delivers the notifications of any number of CQs.
type CompChannel interface {
	// Watch calls notified for each armed CQ that gets a new entry, with the event
	// acknowledged, and parks in between without holding a thread. The CQ may have
	// been closed meanwhile. Watch returns nil once notified returns false, and
	// os.ErrClosed after Interrupt. One goroutine calls it at a time.
	Watch(notified func(CQ) bool) error
	// Interrupt ends the current Watch and all later ones.
	Interrupt()
	Close() error
}

// A CQ is a completion queue.
type CQ interface {
	// Size is the number of entries that the queue is certain to hold.
	Size() int
	// Resize changes the size, or fails with an error that matches
	// errors.ErrUnsupported, as it does wherever a failure could ruin the queue. The
	// queue may be in use meanwhile.
	Resize(size int) error
	// Poll moves waiting entries to into, in one call of the device, without
	// blocking or allocating.
	Poll(into []Completion) (int, error)
	// Arm asks for one notification, for an entry added afterwards.
	Arm() error
	Close() error
}

// A Completion reports the end of a work request. It has no opcode, since a
// failed one would not: ID must say what the request was.
type Completion struct {
	ID     uint64
	QP     uint32
	Length uint32 // of a successful receive
	Status Status
	Vendor uint32
	// HasImmediate marks a successful receive that came with a value. After a
	// WRITE WITH IMMEDIATE, Length is that of the WRITE.
	Immediate    uint32
	HasImmediate bool
}

// Status is the outcome of a work request, numbered as ibv_wc_status.
type Status uint32

// The outcomes that a reliable connection can have.
const (
	Success              Status = 0
	LocalLengthError     Status = 1
	LocalQPError         Status = 2
	LocalProtectionError Status = 4
	Flushed              Status = 5
	BadResponse          Status = 7
	LocalAccessError     Status = 8
	RemoteInvalidRequest Status = 9
	RemoteAccessError    Status = 10
	RemoteOperationError Status = 11
	RetryExceeded        Status = 12
	RNRRetryExceeded     Status = 13
	RemoteAborted        Status = 16
	FatalError           Status = 19
	ResponseTimeout      Status = 20
	GeneralError         Status = 21
)

var statusWords = [...]string{
	Success:              "success",
	LocalLengthError:     "local length error",
	LocalQPError:         "local queue pair error",
	LocalProtectionError: "local protection error",
	Flushed:              "request flushed",
	BadResponse:          "bad response",
	LocalAccessError:     "local access error",
	RemoteInvalidRequest: "remote invalid request",
	RemoteAccessError:    "remote access error",
	RemoteOperationError: "remote operation error",
	RetryExceeded:        "transport retry count exceeded",
	RNRRetryExceeded:     "receiver-not-ready retry count exceeded",
	RemoteAborted:        "remote aborted",
	FatalError:           "fatal error",
	ResponseTimeout:      "response timeout",
	GeneralError:         "general error",
}

func (s Status) String() string {
	if uint(s) < uint(len(statusWords)) && statusWords[s] != "" {
		return statusWords[s]
	}
	return fmt.Sprintf("completion status %d", uint32(s))
}
