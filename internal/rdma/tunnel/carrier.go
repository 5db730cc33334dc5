package tunnel

import (
	"bufio"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/verbline/verbline/internal/verbs/softroce"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
	"github.com/verbline/verbline/internal/wait"
)

const (
	lengthSize = 2
	readBuffer = 128 << 10
	// maxQueued bounds the bytes that wait for the socket. The device's window is
	// smaller, so only its retransmissions into a stalled socket are dropped.
	maxQueued = 8 << 20
)

// A carrier moves a software device's packets over a stream, each after its
// length. It implements softroce.Carrier.
type carrier struct {
	socket  net.Conn
	from    netip.AddrPort // of every packet that arrives
	batch   []byte         // under the device's lock
	pending wait.Signal
	broken  chan struct{} // closed when Serve has returned

	mu     sync.Mutex
	queued []byte
}

func (c *carrier) Route(netip.Addr) (int, error) { return wire.MaxMTU, nil }

func (c *carrier) Reserve(_ netip.Addr, _ uint8, size int) ([]byte, uint16) {
	c.batch = binary.LittleEndian.AppendUint16(c.batch, uint16(size))
	start := len(c.batch)
	c.batch = slices.Grow(c.batch, size)[:start+size]
	return c.batch[start:], 0
}

func (c *carrier) Flush() (failed int) {
	if len(c.batch) == 0 {
		return 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case len(c.queued) == 0:
		c.queued, c.batch = c.batch, c.queued
	case len(c.queued) < maxQueued:
		c.queued = append(c.queued, c.batch...)
	default:
		failed = 1
	}
	c.batch = c.batch[:0]
	c.pending.Notify()
	return failed
}

// write sends what Flush has queued, until the stream breaks.
func (c *carrier) write() {
	var sending []byte
	for {
		select {
		case <-c.pending:
		case <-c.broken:
			return
		}
		c.mu.Lock()
		sending, c.queued = c.queued, sending[:0]
		c.mu.Unlock()
		if _, err := c.socket.Write(sending); err != nil {
			return // Serve meets the failure too, after what has arrived
		}
	}
}

func (c *carrier) Serve(deliver func([]softroce.Datagram)) {
	defer close(c.broken)
	in := bufio.NewReaderSize(c.socket, readBuffer)
	var batch []softroce.Datagram
	for need := lengthSize; ; {
		if _, err := in.Peek(need); err != nil {
			return
		}
		data, _ := in.Peek(in.Buffered())
		rest := data
		for batch, need = batch[:0], lengthSize; len(rest) >= need; need = lengthSize {
			if need += int(binary.LittleEndian.Uint16(rest)); len(rest) < need {
				break
			}
			batch, rest = append(batch, softroce.Datagram{From: c.from, Data: rest[lengthSize:need]}), rest[need:]
		}
		deliver(batch)
		_, _ = in.Discard(len(data) - len(rest)) // they are buffered
	}
}

func (c *carrier) Close() { _ = c.socket.Close() }

// admit answers the dialer's hello, which lets it send its first packet.
func (c *carrier) admit() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queued = append(c.queued, admitted)
	c.pending.Notify()
}
