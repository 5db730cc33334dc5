package bench

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/call"
)

// A request opens each connection. The server answers with one verdict.
type request struct {
	Magic [8]byte
	API   uint32 // an index into APIs
	Size  uint32
}

// The magic of a request says what the client wants.
const (
	requestMagic = "vlbench1" // a measurement
	echoMagic    = "vlecho01" // see AskEcho
)

const (
	verdictReady byte = iota + 1
	verdictUnknown
	verdictBusy
)

const (
	// greetingTimeout bounds the wait for a request, and for its verdict.
	greetingTimeout = 30 * time.Second
	// memoryBudget bounds the buffers of all of a listener's clients. Each
	// counts for two messages and clientOverhead.
	memoryBudget   = 1 << 30
	clientOverhead = 16 << 10
)

// Serve is the far end of every measurement that reaches ln. It closes ln and
// all connections when ctx ends, and then returns nil.
func Serve(ctx context.Context, node *verbline.Node, ln net.Listener) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer ln.Close()
	context.AfterFunc(ctx, func() { _ = ln.Close() })

	s := &server{node: node}
	for {
		conn, err := ln.Accept()
		if err != nil {
			if ctx.Err() != nil {
				return nil
			}
			return err
		}
		clients.Go(func() {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			_ = s.serve(ctx, conn) // the client sees the connection end, and reports it
		})
	}
}

type server struct {
	node   *verbline.Node
	memory atomic.Int64
}

func (s *server) serve(ctx context.Context, conn net.Conn) error {
	var req request
	if err := conn.SetDeadline(time.Now().Add(greetingTimeout)); err != nil {
		return err
	}
	if err := binary.Read(conn, binary.LittleEndian, &req); err != nil {
		return err
	}
	verdict := verdictUnknown
	magic := string(req.Magic[:])
	if (magic == requestMagic || magic == echoMagic) && req.API < uint32(len(APIs())) && req.Size > 0 && req.Size <= MaxSize {
		cost := 2*int64(req.Size) + clientOverhead
		if APIs()[req.API] == Loan {
			cost *= 4 // a pool of four messages, and on rdma a copy of the peer's
		}
		defer s.memory.Add(-cost)
		if verdict = verdictReady; s.memory.Add(cost) > memoryBudget {
			verdict = verdictBusy
		}
	}
	if _, err := conn.Write([]byte{verdict}); err != nil || verdict != verdictReady {
		return err
	}
	if err := conn.SetDeadline(time.Time{}); err != nil {
		return err
	}

	api, size := APIs()[req.API], int(req.Size)
	if magic == echoMagic {
		return echo(ctx, s.node, conn, api, size)
	}
	if api == Stream {
		return respond(streamCarrier{conn}, size)
	}
	ch, err := newChannel(ctx, s.node, conn, size)
	if err != nil {
		return err
	}
	defer ch.Close()
	switch api {
	case Remote:
		return offerRegion(ctx, s.node, ch, size)
	case Lease:
		return readLeases(ctx, ch, size)
	case Call:
		return echoCalls(ch)
	case Loan:
		return respond(&loanCarrier{ctx, ch, size}, min(size, endsSize))
	}
	return respond(&channelCarrier{ctx, ch}, size)
}

// newChannel insists on direct mode on the fast paths, so that no row shows
// emulation under their names.
func newChannel(ctx context.Context, node *verbline.Node, conn net.Conn, size int) (*verbline.Channel, error) {
	_, fast := conn.(*verbline.Conn)
	return node.NewChannel(ctx, conn, verbline.ChannelConfig{MaxMessageSize: max(size+call.HeaderSize, 1024), RequireDirect: fast})
}

// greet is the client's side of the request.
func greet(conn net.Conn, magic string, api, size int) error {
	if err := conn.SetDeadline(time.Now().Add(greetingTimeout)); err != nil {
		return err
	}
	if err := binary.Write(conn, binary.LittleEndian, request{[8]byte([]byte(magic)), uint32(api), uint32(size)}); err != nil {
		return err
	}
	var verdict [1]byte
	_, err := io.ReadFull(conn, verdict[:])
	switch verdict[0] {
	case verdictReady:
		return conn.SetDeadline(time.Time{})
	case verdictBusy:
		return errors.New("the server's memory is taken by other clients; try later, or a smaller size")
	}
	return errors.Join(errors.New("the peer is not 'verbline bench --listen' of this release"), err)
}
