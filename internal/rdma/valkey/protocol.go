// Package valkey is the stream protocol of Valkey's RDMA transport, as a client
// and as a server. docs/guides/valkey.md describes it.
//
// Each side announces one receive buffer at a time, in a SEND. There is no
// greeting, no credit and no closing message.
package valkey

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/immediate"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// maxQueries is how many of a client's queries may wait for their answers. It is Valkey's own limit.
const maxQueries = 1024

// Protocol is the protocol, as an rdma.Protocol.
type Protocol struct{}

// NewSession implements rdma.Protocol.
func (Protocol) NewSession(ep *rdma.Endpoint) (rdma.Session, rdma.Needs) {
	c := new(conn)
	return c, c.Init(ep, immediate.Format{Name: "valkey", ReceiveSize: messageSize}, c)
}

// CheckRequest implements rdma.Protocol. The connection manager pads the absent
// private data with zeros.
func (Protocol) CheckRequest(private []byte) error {
	if len(bytes.TrimLeft(private, "\x00")) > 0 {
		return rdma.ErrOtherProtocol
	}
	return nil
}

// Refusal implements rdma.Protocol. A rejection has no private data.
func (Protocol) Refusal(report.Reason) []byte { return nil }

// ExplainRefusal implements rdma.Protocol.
func (Protocol) ExplainRefusal([]byte) *report.Unavailable { return nil }

// A conn is one end of a connection. The dialer is the client.
type conn struct {
	immediate.Stream
	pacer   pacer    // of a client
	queries []uint16 // of a server: the selectors that it has yet to answer
}

// Greeting implements rdma.Session.
func (c *conn) Greeting() []byte { return nil }

// Agree implements rdma.Session.
func (c *conn) Agree(private []byte) (mtu int, _ error) {
	if (Protocol{}).CheckRequest(private) != nil {
		return 0, errors.New("the listener answered with private data, so it is not a Valkey server")
	}
	return 0, nil
}

// Received implements rdma.Session.
func (c *conn) Received(buffer []byte, done *verbs.Completion) error {
	c.CountReceive()
	if done.HasImmediate {
		// The value may also count plain WRITEs that came before this one.
		if done.Immediate < done.Length {
			return fmt.Errorf("it wrote %d bytes and counted %d", done.Length, done.Immediate)
		}
		return c.Arrived(done.Immediate)
	}
	m, err := parseMessage(buffer)
	switch {
	case err != nil:
		return err
	case m.opcode == registerXferMemory:
		return c.AddTarget(m.buffer, 1)
	case m.opcode == getServerFeature && c.Dialed():
		c.Notify(link.Send)
		return c.pacer.answered(m.selector)
	case m.opcode == getServerFeature && len(c.queries) == maxQueries:
		return fmt.Errorf("it sent more than %d queries without taking the answers", maxQueries)
	case m.opcode == getServerFeature:
		c.queries = append(c.queries, m.selector)
	case m.opcode == setClientFeature && c.Dialed():
		return errors.New("it sent SetClientFeature, which only a client may send")
	}
	return nil
}

// Credits implements immediate.Rules. A server cannot learn how many receives its
// client has, and relies on the device to retry.
func (c *conn) Credits() int {
	if !c.Dialed() {
		return window
	}
	return c.pacer.credits()
}

// SpendCredit implements immediate.Rules.
func (c *conn) SpendCredit() { c.pacer.sent++ }

// QueueControl implements immediate.Rules.
func (c *conn) QueueControl() bool {
	switch {
	case c.Filled() && c.MayPublish():
		// An announcement replaces the one before it, so that buffer must be full.
		// It need not have been read, since this one is the other of the two.
		c.send(message{opcode: registerXferMemory, buffer: c.Publish()})
	case len(c.queries) > 0:
		c.send(message{opcode: getServerFeature, selector: c.queries[0]})
		c.queries = append(c.queries[:0], c.queries[1:]...)
	case c.Dialed() && c.pacer.due():
		c.send(message{opcode: getServerFeature, selector: c.pacer.ask()})
	default:
		return false
	}
	return true
}

func (c *conn) send(m message) {
	c.pacer.sent++
	encoded := m.encode()
	c.Queue(verbs.SendRequest{Opcode: verbs.Send}, encoded[:], false)
}
