// Package channel carries messages and remote memory access on a connection.
//
// Messages are records in a link's byte stream: the path's own link in direct
// mode, and otherwise a framedLink on top of any net.Conn. Remote access is
// arranged beside that stream, by a mux, so that unread messages never hold it
// up. docs/wire/channel.md describes the bytes.
package channel

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/loan"
	"github.com/verbline/verbline/internal/stream"
)

// A record starts with a little-endian word: its kind in the low byte, and a
// length above. Each record is part of one Commit, so one Peek shows all of it.
const (
	recordPad   = iota // one zero byte, filling room too small for a record
	recordWhole        // a message
	recordBegin        // the length of a message in pieces; abandons an unfinished one
	recordPiece        // the next bytes of that message
	recordLoan         // with flagLoans: a message whose bytes lie in the buffer that the next word names

	headerSize = 8
)

func recordHeader(kind link.Framing, length int) uint64 { return kind.Prefix(length) }

// maxSpare is the largest buffer that a direction keeps between loans.
const maxSpare = 4 << 20

// ErrTooLarge is the error of a message above the agreed maximum.
var ErrTooLarge = errors.New("the message is too large")

func protocolError(format string, args ...any) error {
	return fmt.Errorf("the peer broke the channel protocol: %s: %w", fmt.Sprintf(format, args...), syscall.EPROTO)
}

// Messages is the stream of messages in both directions. The connection provides
// the locks, the waiting and the loans; Messages only writes and parses records.
type Messages struct {
	conn     *stream.Conn
	in       *stream.Receiver
	out      *stream.Sender
	maxSize  int // of a message
	onePiece int // the largest message that is not cut up
	fragment int
	mirror   *loan.Mirror // nil unless messages can come as references
	broke    func(error)  // is told of a record that breaks the rules

	outHeap, inHeap loan.Heap // for loans that are copied

	// Guarded by out.
	reserved []byte // the link's room, while it is lent
	outSpare []byte // lent when the link has too little room in one piece

	_ [64]byte // keeps a sender and a receiver off each other's cache line

	// Guarded by in.
	borrowed arrival // the message that is lent
	inSpare  []byte  // lent for a message that came in pieces
	total    int     // the length of the message that is arriving in pieces, or 0
	part     []byte  // what a cancelled call had received of it
	broken   error
}

func (m *Messages) init(conn *stream.Conn, maxSize int, cfg *Config) {
	m.broke = func(error) {}
	m.conn, m.in, m.out = conn, conn.Receiver(), conn.Sender()
	m.maxSize, m.fragment, m.onePiece = maxSize, cfg.MaxFragSize, min(cfg.EagerLimit, maxSize)
}

// MaxMessageSize returns the largest message that both ends accept.
func (m *Messages) MaxMessageSize() int { return m.maxSize }

// opError names the operation in an error of the connection. The end of the
// stream and the end of the caller's context stay bare.
func (m *Messages) opError(op string, err error) error {
	if err == nil || errors.Is(err, io.EOF) || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return m.conn.OpError(op, err)
}

// dropSpares frees the buffers of a closed channel, unless they are on loan.
func (m *Messages) dropSpares() {
	if m.in.Lock(context.Background()) == nil {
		m.inSpare, m.part = nil, nil
		m.in.Unlock()
	}
	if m.out.Lock(context.Background()) == nil {
		m.outSpare = nil
		m.out.Unlock()
	}
}

// trimSpare drops a buffer that is too large to keep between loans.
func trimSpare(spare *[]byte) {
	if cap(*spare) > maxSpare {
		*spare = nil
	}
}
