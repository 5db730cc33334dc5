// Package rsocket is the stream protocol of rdma-core's rsockets, which
// unmodified programs speak under librspreload.so. docs/guides/rsocket.md describes it.
//
// Every message is a WRITE WITH IMMEDIATE. A side publishes a receive buffer by
// writing its descriptor to a table in the peer's memory. Besides room in a
// buffer, a data message needs a credit.
package rsocket

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/rdma"
	"github.com/verbline/verbline/internal/rdma/immediate"
	"github.com/verbline/verbline/internal/report"
	"github.com/verbline/verbline/internal/verbs"
)

// Protocol is the protocol, as an rdma.Protocol.
type Protocol struct{}

// NewSession implements rdma.Protocol.
func (Protocol) NewSession(ep *rdma.Endpoint) (rdma.Session, rdma.Needs) {
	// The greetings carry the first buffers, which count as entry 0 of the tables.
	c := &conn{ownEntry: 1, peerEntry: 1}
	return c, c.Init(ep, immediate.Format{Name: "rsocket", TableSize: tableEntries * descriptorSize, Closes: true}, c)
}

// CheckRequest implements rdma.Protocol.
func (Protocol) CheckRequest(private []byte) error {
	_, err := parseGreeting(private)
	return err
}

// Refusal implements rdma.Protocol. A rejection has no private data.
func (Protocol) Refusal(report.Reason) []byte { return nil }

// ExplainRefusal implements rdma.Protocol.
func (Protocol) ExplainRefusal([]byte) *report.Unavailable { return nil }

// A conn is one end of a connection.
type conn struct {
	immediate.Stream
	peer                   greeting
	sending, receiving     credits
	ownEntry, peerEntry    uint32 // where in each table the next descriptor goes
	shutDown, disconnected bool   // this side has sent that message
}

// Greeting implements rdma.Session. This side's table is little-endian on every host.
func (c *conn) Greeting() []byte {
	_, receives, _ := c.Depths()
	_, table := c.Table()
	c.receiving = newCredits(uint16(receives - min(spareReceives, receives/2)))
	return greeting{credits: c.receiving.most, table: table, entries: tableEntries, buffer: c.Publish()}.encode()
}

// Agree implements rdma.Session.
func (c *conn) Agree(private []byte) (mtu int, err error) {
	if c.peer, err = parseGreeting(private); errors.Is(err, rdma.ErrOtherProtocol) {
		return 0, errors.New("the listener does not speak version 1 of the rsocket protocol")
	} else if err != nil {
		return 0, err
	}
	c.sending = newCredits(c.peer.credits)
	return 0, c.AddTarget(c.peer.buffer, tableEntries)
}

// Received implements rdma.Session.
func (c *conn) Received(_ []byte, done *verbs.Completion) error {
	c.CountReceive()
	switch value := done.Immediate; {
	case !done.HasImmediate:
		return errors.New("it made a SEND, which rsockets do not use")
	case value&typeMask == typeData:
		return c.receivedData(value, done.Length)
	case value&typeMask == typeCredit:
		return c.receivedCredit(uint16(value), done.Length)
	case value == controlShutdown || value == controlDisconnect:
		c.EndedByPeer(value == controlDisconnect)
	case value != controlKeepalive:
		return fmt.Errorf("it sent the unknown message %#08x", value)
	}
	return nil
}

func (c *conn) receivedData(count, written uint32) error {
	if count != written || count == 0 {
		return fmt.Errorf("it wrote %d bytes and counted %d", written, count)
	}
	if err := c.receiving.use(); err != nil {
		return err
	}
	return c.Arrived(count)
}

// receivedCredit reads the table only when a completion says that an entry has
// been written, and so never sees half of one.
func (c *conn) receivedCredit(limit uint16, written uint32) error {
	if written != 0 && written != descriptorSize {
		return fmt.Errorf("it wrote %d bytes with a credit, where a descriptor has %d", written, descriptorSize)
	}
	c.Notify(link.Send)
	if err := c.sending.raise(limit); err != nil || written == 0 {
		return err
	}
	table, _ := c.Table()
	buffer := parseDescriptor(table[c.ownEntry*descriptorSize:], binary.LittleEndian)
	c.ownEntry = (c.ownEntry + 1) % tableEntries
	return c.AddTarget(buffer, tableEntries)
}

// Credits implements immediate.Rules.
func (c *conn) Credits() int { return c.sending.usable() }

// SpendCredit implements immediate.Rules.
func (c *conn) SpendCredit() { c.sending.count++ }

// QueueControl implements immediate.Rules.
func (c *conn) QueueControl() bool {
	work := verbs.SendRequest{Opcode: verbs.WriteImmediate, RemoteAddr: c.peer.table.Addr, RKey: c.peer.table.RKey}
	switch ended, closing := c.Ending(); {
	case c.disconnected, c.shutDown && c.PeerEnded():
		// Once both streams have ended, rdma-core stops its queue pair, and would
		// not acknowledge another message.
		return false
	case closing:
		c.disconnected, work.Immediate = true, controlDisconnect
		c.Queue(work, nil, true)
	case ended && !c.shutDown:
		c.shutDown, work.Immediate = true, controlShutdown
		c.Queue(work, nil, true)
	case c.MayPublish():
		descriptor := encodeDescriptor(c.Publish(), c.peer.bigEndian)
		work.Immediate = typeCredit | uint32(c.receiving.renew())
		work.RemoteAddr += uint64(c.peerEntry) * descriptorSize
		c.peerEntry = (c.peerEntry + 1) % c.peer.entries
		c.Queue(work, descriptor[:], false)
	case c.receiving.due() && !c.PeerEnded():
		work.Immediate = typeCredit | uint32(c.receiving.renew())
		c.Queue(work, nil, false)
	default:
		return false
	}
	return true
}
