package group

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/mesh"
)

const (
	// answerTimeout bounds each wait for an answer from a rank that may be stopped:
	// for the list of missing ranks, and for the other end to hang up.
	answerTimeout = 2 * time.Second
	// writeTimeout cuts off a rank whose socket stays full. After Join, all
	// that it can be owed fits in a socket's buffer.
	writeTimeout = 30 * time.Second
)

// controlConns are the TCP connections between rank 0 and every other rank, as one of
// them sees it. They carry the joining and, unless one mesh holds the whole
// group, barriers and the news of departures.
type controlConns struct {
	rank, size int
	events     chan event
	closing    chan struct{}
	readers    sync.WaitGroup

	mu      sync.Mutex
	conns   map[int]*net.TCPConn
	refusal error // why rank 0 last turned a process away
}

// An event is a frame from a rank, or the end of its connection.
type event struct {
	frame
	from int
	end  error
}

func newControlConns(rank, size int) *controlConns {
	return &controlConns{
		rank: rank, size: size,
		events:  make(chan event, 4), // a reader gets past a last frame or two, and then hangs up too
		closing: make(chan struct{}), conns: map[int]*net.TCPConn{},
	}
}

// add takes over the connection to a rank, unless there is one already.
func (c *controlConns) add(rank int, conn net.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.conns[rank] != nil {
		return false
	}
	c.conns[rank] = conn.(*net.TCPConn)
	return true
}

// read starts reading the connection that add took, once its greeting is over.
func (c *controlConns) read(rank int, conn net.Conn) {
	c.readers.Go(func() {
		defer conn.Close()
		r := bufio.NewReaderSize(conn, 256)
		for e := (event{from: rank}); e.end == nil; {
			e.frame, e.end = readFrame(r, c.size)
			if errors.Is(e.end, io.EOF) || errors.Is(e.end, io.ErrUnexpectedEOF) || errors.Is(e.end, syscall.ECONNRESET) {
				e.end = mesh.ErrDied
			}
			select {
			case c.events <- e:
			case <-c.closing:
			}
		}
	})
}

// tell sends f from rank 0 to all the others, or from another rank to rank 0.
// A failure shows as the end of that connection.
func (c *controlConns) tell(f frame) {
	b := f.encode()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.conns {
		_ = conn.SetWriteDeadline(time.Now().Add(writeTimeout))
		if _, err := conn.Write(b); errors.Is(err, os.ErrDeadlineExceeded) {
			conn.Close()
		}
	}
}

// close waits for the other ends to hang up: closing with their bytes unread
// would reset the connection, and could drop our last frames.
func (c *controlConns) close() {
	close(c.closing)
	c.mu.Lock()
	for _, conn := range c.conns {
		_ = conn.CloseWrite()
		_ = conn.SetReadDeadline(time.Now().Add(answerTimeout))
	}
	c.mu.Unlock()
	c.readers.Wait()
}

// exchange is one round of joining: every rank gives a part of 1 to maxPart
// bytes, and gets them all.
func (c *controlConns) exchange(ctx context.Context, part []byte) ([][]byte, error) {
	if c.rank == 0 {
		return c.gather(ctx, part)
	}
	c.tell(frame{kind: frameShare, body: part})
	var late <-chan time.Time
	for done := ctx.Done(); ; {
		select {
		case <-done: // only rank 0 knows who is missing
			c.tell(frame{kind: frameGiveUp})
			done, late = nil, time.After(answerTimeout)
		case <-late:
			return nil, &RankError{0, fmt.Errorf("stopped answering: %w", ctx.Err())}
		case e := <-c.events:
			switch {
			case e.end != nil:
				return nil, &RankError{0, e.end}
			case e.kind == frameFailed:
				return nil, e.failure()
			case e.kind == frameTable:
				return decodeTable(e.body, c.size)
			case e.kind == frameMissing:
				parts, err := decodeTable(e.body, c.size)
				if err != nil {
					return nil, err
				}
				return nil, missing(ctx, parts, nil)
			}
		}
	}
}

func (c *controlConns) gather(ctx context.Context, part []byte) ([][]byte, error) {
	parts := make([][]byte, c.size)
	parts[0] = part
	for awaited := c.size - 1; awaited > 0; {
		var e event
		select {
		case e = <-c.events:
		case <-ctx.Done():
			e.kind = frameGiveUp
		}
		switch {
		case e.end != nil:
			return nil, &RankError{e.from, e.end}
		case e.kind == frameFailed:
			return nil, e.failure()
		case e.kind == frameGiveUp:
			c.mu.Lock()
			defer c.mu.Unlock()
			return nil, missing(ctx, parts, c.refusal)
		case e.kind != frameShare:
		case parts[e.from] != nil || len(e.body) == 0 || len(e.body) > maxPart:
			return nil, &RankError{e.from, fmt.Errorf("sent a part that is repeated or malformed: %w", syscall.EPROTO)}
		default:
			parts[e.from] = e.body
			awaited--
		}
	}
	c.tell(frame{kind: frameTable, body: encodeTable(parts)})
	return parts, nil
}

func missing(ctx context.Context, parts [][]byte, refusal error) *MissingError {
	e := &MissingError{Err: ctx.Err()}
	if e.Err == nil {
		e.Err = fmt.Errorf("another rank gave up: %w", context.DeadlineExceeded)
	}
	if refusal != nil {
		e.Err = fmt.Errorf("%w; one process was turned away: %s", e.Err, refusal.Error())
	}
	for rank, part := range parts {
		if len(part) == 0 {
			e.Ranks = append(e.Ranks, rank)
		}
	}
	return e
}

func (f frame) failure() error { return &RankError{f.rank, errors.New(printable(f.body))} }

// fail tells the others why this rank's Join has failed, so that theirs do too.
func (c *controlConns) fail(err error) {
	if e, ok := errors.AsType[*MissingError](err); ok && c.rank == 0 {
		parts := slices.Repeat([][]byte{{1}}, c.size)
		for _, rank := range e.Ranks {
			parts[rank] = nil
		}
		c.tell(frame{kind: frameMissing, body: encodeTable(parts)})
		return
	}
	rank := c.rank
	if e, ok := errors.AsType[*RankError](err); ok {
		rank, err = e.Rank, e.Err
	}
	c.tell(frame{kind: frameFailed, rank: rank, body: []byte(printable([]byte(err.Error())))})
}
