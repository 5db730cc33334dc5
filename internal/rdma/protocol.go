package rdma

import (
	"errors"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// ErrOtherProtocol is how Protocol.CheckRequest passes a request on.
var ErrOtherProtocol = errors.New("the peer does not speak Verbline's protocol")

// A Protocol is one way of carrying a stream over an Endpoint. Its methods do not
// block, and its values are comparable.
type Protocol interface {
	// NewSession returns the protocol's state for a new endpoint, and what it
	// needs of the queue pair. The endpoint has no device yet.
	NewSession(*Endpoint) (Session, Needs)
	// CheckRequest looks at a request's private data before anything is
	// allocated. ErrOtherProtocol offers the request to the listener's next
	// protocol, and any other error refuses it.
	CheckRequest(private []byte) error
	// Refusal returns the private data of a rejection, which may be nil.
	// report.Refused stands for a full backlog.
	Refusal(report.Reason) []byte
	// ExplainRefusal reads the private data of a rejection, or returns nil.
	ExplainRefusal(private []byte) *report.Unavailable
}

// Needs is what a protocol asks of its endpoint.
type Needs struct {
	// Sends and Receives are the queue depths, which the device may lower.
	Sends, Receives int
	// ReceiveSize is the size of each receive buffer, which may be 0.
	ReceiveSize int
	// Reads says that both ends must allow RDMA READ. Without it, neither does.
	Reads bool
	// DialerSendsFirst keeps a listener's endpoint silent, and away from Accept,
	// until a message arrives. Otherwise the ESTABLISHED event is enough, except
	// on iWARP, whose listener may never send first.
	DialerSendsFirst bool
	// ListenerKnowsProbes says that the peer is a Verbline program, which can be
	// sent a probe without taking it for a connection.
	ListenerKnowsProbes bool
	// EndlessRNRRetry makes both queue pairs retry for as long as the other has
	// no receive posted, whatever the Config and the peer ask for. It is for
	// protocols in which some messages need no credit.
	EndlessRNRRetry bool
	// Auxiliary marks a further endpoint of a connection. It is not charged as a
	// connection. No goroutine waits on it, so its completions are dispatched as they come.
	Auxiliary bool
}

// A Session is a protocol's state on one endpoint, and the link that users get.
// It embeds its *Endpoint, which supplies Wait, Wake, Reset and Free.
//
// Set-up calls Prepare, then on the dialer Greeting and Agree, and on the
// listener Agree and Greeting. The endpoint is locked during every call below
// except Prepare, and those calls must not block.
type Session interface {
	link.Link

	// Prepare allocates the session's memory, once the device is known. It
	// returns the memory whose first bytes are the receive buffers.
	Prepare() (receives *Memory, err error)
	// Greeting returns this side's private data.
	Greeting() []byte
	// Agree takes the peer's private data. It returns the MTU of the peer's
	// port, or 0 if the protocol does not carry it.
	Agree(private []byte) (mtu int, err error)

	// Received handles a receive that completed, whose buffer is valid until it
	// returns. An error ends the connection with EPROTO. Messages that arrived
	// before a fault are still passed on after it.
	Received(buffer []byte, done *verbs.Completion) error
	// Sent says that the send request with this sequence number, and all before
	// it, have completed. See SendQueue.Pop.
	Sent(sequence uint32)
	// Progress posts whatever is due. It follows each batch of completions, each
	// Tick and the end of set-up, so it must check Endpoint.Ready.
	Progress()
	// Tick comes at least once a second. probe says that the peer has been
	// silent for so long that a keepalive is due, and second that about a second
	// has passed since it was last set.
	Tick(probe, second bool)
	// Finished says that the queue pair is destroyed or reset, and that Endpoint.Err is
	// set. It reports whether either side had closed in order.
	Finished() (orderly bool)
}
