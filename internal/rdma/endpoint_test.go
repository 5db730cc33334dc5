package rdma_test

import (
	"bytes"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/native"
	"github.com/verbline/verbline/internal/report"
	. "github.com/verbline/verbline/internal/testkit/rdmatest"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/quota"
)

// tiny is a second protocol, as unlike the native one as can be. It has no
// private data, no READs and its own queue depths, and the listener may speak
// first. Each SEND is one byte of the stream, and RNR retries are its flow control.
type tiny struct{}

func (tiny) NewSession(ep *rdma.Endpoint) (rdma.Session, rdma.Needs) {
	return &tinyConn{Endpoint: ep}, rdma.Needs{Sends: 1, Receives: 5, ReceiveSize: 1}
}

func (tiny) CheckRequest(private []byte) error {
	if len(bytes.Trim(private, "\x00")) > 0 {
		return rdma.ErrOtherProtocol
	}
	return nil
}

func (tiny) Refusal(report.Reason) []byte              { return nil }
func (tiny) ExplainRefusal([]byte) *report.Unavailable { return nil }

type tinyConn struct {
	*rdma.Endpoint
	link.NoShortcuts
	memory *rdma.Memory // five receive buffers, and one to send from
	queue  rdma.SendQueue[struct{}]
	unread []byte
}

func (c *tinyConn) Prepare() (_ *rdma.Memory, err error) {
	c.queue.Init(c.Endpoint)
	c.memory, err = c.NewMemory(4096, 6, verbs.LocalWrite)
	return c.memory, err
}

func (*tinyConn) Greeting() []byte          { return nil }
func (*tinyConn) Agree([]byte) (int, error) { return 0, nil }
func (*tinyConn) Progress()                 {}
func (*tinyConn) Tick(_, _ bool)            {}
func (*tinyConn) Finished() bool            { return false }
func (*tinyConn) Bind(link.Owner)           {}
func (*tinyConn) Info() link.Info           { return link.Info{Device: "tiny"} }
func (*tinyConn) Close()                    {}
func (*tinyConn) CloseWrite() error         { return errors.ErrUnsupported }
func (*tinyConn) Delivery() link.Delivery   { return link.Delivery{Done: true} }

func (c *tinyConn) Received(buffer []byte, _ *verbs.Completion) error {
	if string(buffer) == "!" {
		return errors.New("it shouted")
	}
	c.unread = append(c.unread, buffer...)
	c.PostReceives(1)
	c.Notify(link.Recv)
	return nil
}

func (c *tinyConn) Sent(sequence uint32) {
	c.queue.Pop(sequence)
	c.Notify(link.Send)
}

func (c *tinyConn) Reserve(int) ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	if !c.Ready() || c.queue.Room() == 0 {
		return nil, c.Err()
	}
	return c.memory.Bytes[5:6], nil
}

func (c *tinyConn) Commit(n int, _ bool) error {
	c.Lock()
	defer c.Unlock()
	if n > 0 && c.Ready() {
		c.queue.Push(struct{}{}, verbs.SendRequest{Opcode: verbs.Send, Flags: verbs.Signaled, Local: c.memory.Buffer(5, 1)})
		c.PostSends()
	}
	return c.Fault()
}

func (c *tinyConn) Peek() ([]byte, error) {
	c.Lock()
	defer c.Unlock()
	if len(c.unread) == 0 {
		return nil, c.Err()
	}
	return c.unread, nil
}

func (c *tinyConn) Release(n int) {
	c.Lock()
	defer c.Unlock()
	c.unread = c.unread[n:]
}

func TestTwoProtocolsShareOneListener(t *testing.T) {
	EachProfile(t, func(t *testing.T, w *World) {
		w.Server.Protocols = []rdma.Protocol{native.Protocol{}, tiny{}}
		l := w.Server.ListenAnywhere(t)
		a, b := w.Client.MustDial(t, l.Addr()), Accept(t, l)
		w.Client.Protocols = []rdma.Protocol{tiny{}}
		c, first := w.Client.MustDial(t, l.Addr()), []byte{}
		if w.Options.Client.IWARP {
			first = []byte("x") // only a dialer may speak first there
			Write(t, c, first)
		}
		d := Accept(t, l)
		Check(t, Read(d, first))
		if b.Fabric() == nil || d.Link.Info().Device != "tiny" {
			t.Fatalf("the listener chose %T and %T", b.Link, d.Link)
		}
		Write(t, d, []byte("hello")) // five bytes fit without the RNR retries that iWARP lacks
		Check(t, Read(c, []byte("hello")))
		Exchange(t, a, b)
		if stats := w.Server.DeviceStats(); stats.QPs != 2 || stats.CQs > 2 || Use(w.Server.Quota, quota.Conn) != 2 {
			t.Errorf("the two do not share one pool of queues and one quota: %+v", stats)
		}

		Write(t, c, []byte("a!"))
		Check(t, Read(d, []byte("a")))
		WantError(t, ReadError(d), syscall.EPROTO, "it shouted", "soft0 port 1")
		WantError(t, ReadError(c), syscall.ECONNRESET)
		Exchange(t, a, b)

		_, err := w.Client.TryDial(t, w.Listener.Addr(), nil, 0) // that listener is native only
		WantReason(t, err, report.Incompatible)
	})
}

func TestEndpointNeedsNoHelpFromItsSession(t *testing.T) {
	Simulate(t, Options{}, func(t *testing.T, w *World) {
		w.Client.Protocols, w.Server.Protocols = []rdma.Protocol{tiny{}}, []rdma.Protocol{tiny{}}
		l := w.Server.ListenAnywhere(t)
		w.Client.MustDial(t, l.Addr())
		WantError(t, ReadError(Accept(t, l)), nil) // neither end sends keepalives
		if Pass(time.Second); w.Server.Driver.Live().QPs != 0 || Use(w.Server.Quota, quota.Conn) != 0 {
			t.Errorf("a silent connection leaves %+v", w.Server.Driver.Live())
		}
	})
}

func (c *tinyConn) Accepted() bool                { return true }
func (c *tinyConn) SetBuffer(link.Direction, int) {}
