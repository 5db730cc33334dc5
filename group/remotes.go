package group

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbline/verbline"
	"github.com/verbline/verbline/internal/mesh"
)

// keptBuffer is the largest receive buffer that a connection holds on to.
const keptBuffer = 4 << 20

// remotes reaches the ranks outside the mesh. Each sender dials its own
// connection, so two ranks that start at once have nothing to agree on.
type remotes struct {
	group       *Group
	credentials credentials
	dialer      verbline.Dialer
	fabric      *fabric
	ranks       []*remote // nil for this rank and those in the mesh

	life    context.Context
	stop    context.CancelFunc
	workers sync.WaitGroup

	probing atomic.Bool // probeRanks has begun to dial

	mu          sync.Mutex // also covers each remote's plain fields
	undelivered []error
}

type remote struct {
	rank  int
	addrs addresses
	route atomic.Pointer[route]

	life context.Context // ends, with the cause, when the rank is lost
	lose context.CancelCauseFunc

	inbound  int  // open connections from it
	reported bool // its end is on its way to Recv
	silence  silence
}

// A route is a connection to a rank, or an attempt at one.
type route struct {
	settled chan struct{} // closed once the fields are set
	channel *verbline.Channel
	path    verbline.Path
	err     error
}

func newRemotes(g *Group, b credentials, dialer verbline.Dialer, fabric *fabric, addrs []addresses, listeners []net.Listener) *remotes {
	rs := &remotes{group: g, credentials: b, dialer: dialer, fabric: fabric, ranks: make([]*remote, g.size)}
	rs.life, rs.stop = context.WithCancel(context.Background())
	for rank := range addrs {
		if rank != g.rank && g.peers[rank] < 0 {
			r := &remote{rank: rank, addrs: addrs[rank]}
			r.life, r.lose = context.WithCancelCause(rs.life)
			rs.ranks[rank] = r
		}
	}
	for _, listener := range listeners {
		serve(rs.life, listener, &rs.workers, 2*g.size+64, rs.receive)
	}
	return rs
}

func (rs *remotes) path(rank int) (path verbline.Path, ok bool) {
	if rt := rs.ranks[rank].route.Load(); rt != nil {
		select {
		case <-rt.settled:
			return rt.path, rt.err == nil
		default:
		}
	}
	return path, false
}

func (rs *remotes) send(ctx context.Context, to int, msg []byte) error {
	r := rs.ranks[to]
	channel, err := rs.connect(ctx, r)
	if err == nil {
		if err = channel.Send(ctx, msg); err == nil {
			return nil
		}
		// A write cannot tell a rank that left from one that died, but run can.
		select {
		case <-r.life.Done():
		case <-ctx.Done():
		case <-time.After(answerTimeout):
		}
	}
	if ended := rs.group.ended(ctx); ended != nil {
		return ended
	}
	if cause := context.Cause(r.life); cause != nil {
		err = cause
	}
	return &RankError{to, err}
}

// connect waits for the connection to r, and starts it if need be. The attempt
// belongs to the group, so it survives the caller's context.
func (rs *remotes) connect(ctx context.Context, r *remote) (*verbline.Channel, error) {
	rt := r.route.Load()
	if rt == nil {
		rs.mu.Lock()
		if rt = r.route.Load(); rt == nil && r.life.Err() == nil {
			rt = &route{settled: make(chan struct{})}
			r.route.Store(rt)
			rs.workers.Go(func() { rs.run(r, rt) })
		}
		rs.mu.Unlock()
	}
	if err := r.life.Err(); err != nil {
		return nil, err
	}
	select {
	case <-rt.settled:
		return rt.channel, rt.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// run dials r, and then holds the connection until either rank goes.
func (rs *remotes) run(r *remote, rt *route) {
	if rt.err = rs.dial(r, rt); rt.err != nil {
		r.route.Store(nil) // the next Send tries again
		close(rt.settled)
		return
	}
	close(rt.settled)
	if _, err := rt.channel.Recv(r.life, nil); r.life.Err() == nil {
		rs.lose(r.rank, causeOf(err))
	}
	err := rt.channel.Close()
	// A rank that has gone wants no more messages.
	if err != nil && errors.Is(context.Cause(r.life), context.Canceled) &&
		!errors.Is(err, syscall.EPIPE) && !errors.Is(err, syscall.ECONNRESET) {
		rs.mu.Lock()
		defer rs.mu.Unlock()
		rs.undelivered = append(rs.undelivered, &RankError{r.rank, err})
	}
}

func (rs *remotes) dial(r *remote, rt *route) error {
	began := time.Now()
	if conn := rs.fabric.dial(r.life, r.addrs.fabric); conn != nil && rs.open(r, rt, conn) == nil {
		rs.dialled(r, began, nil)
		return nil
	}
	conn, err := rs.dialer.DialContext(r.life, "tcp", r.addrs.own.String())
	rs.dialled(r, began, err)
	if err != nil {
		return err
	}
	return rs.open(r, rt, conn)
}

// open greets r on conn, and makes the route's channel of it.
func (rs *remotes) open(r *remote, rt *route, conn net.Conn) (err error) {
	rt.path = verbline.PathOf(conn)
	// The rank may be stopped for any length of time, so there is no timeout.
	stop := context.AfterFunc(r.life, func() { conn.Close() })
	err = rs.credentials.greet(conn, r.rank)
	stop()
	if err != nil {
		conn.Close()
		return fmt.Errorf("greeting %v: %w", conn.RemoteAddr(), err)
	}
	rt.channel, err = rs.dialer.Node.NewChannel(r.life, conn, verbline.ChannelConfig{})
	return err
}

// causeOf says what the end of a channel means for the rank behind it.
func causeOf(err error) error {
	switch {
	case err == nil:
		return fmt.Errorf("sent a message the wrong way: %w", syscall.EPROTO)
	case errors.Is(err, syscall.ECONNRESET):
		return mesh.ErrDied
	case errors.Is(err, io.EOF):
		return mesh.ErrLeft
	}
	return err
}

// receive serves a connection that another rank has dialled.
func (rs *remotes) receive(conn net.Conn) {
	var r *remote
	err := within(rs.life, conn, func() error {
		return rs.credentials.answer(conn, func(rank int) bool {
			rs.mu.Lock()
			defer rs.mu.Unlock()
			if rs.ranks[rank] != nil && !rs.ranks[rank].reported {
				r = rs.ranks[rank]
				r.inbound++
			}
			return r != nil
		})
	})
	if r == nil {
		return
	}
	var end error
	if err == nil {
		if channel, err := rs.dialer.Node.NewChannel(rs.life, conn, verbline.ChannelConfig{}); err == nil {
			end = rs.pump(r.rank, channel)
			defer channel.Close()
		}
	}
	rs.mu.Lock()
	defer rs.mu.Unlock()
	r.inbound--
	rs.settle(r, end)
}

// pump hands a rank's messages to Recv, one ahead of it at most, and returns
// the rank's end. A connection that carried nothing says nothing: its dialer
// may have given it up, and try again.
func (rs *remotes) pump(rank int, channel *verbline.Channel) error {
	back := make(chan []byte, 1)
	var buf []byte
	for used := false; ; used = true {
		msg, err := channel.Recv(rs.life, buf)
		if err != nil && used {
			return causeOf(err)
		} else if err != nil {
			return nil
		}
		rs.group.deliver(delivery{from: rank, msg: msg, back: back})
		select {
		case buf = <-back:
		case <-rs.life.Done():
			return nil
		}
		if cap(buf) > keptBuffer {
			buf = nil
		}
	}
}

// lose records that a rank has gone. The mesh notices its own peers.
func (rs *remotes) lose(rank int, cause error) {
	if r := rs.ranks[rank]; r != nil {
		rs.mu.Lock()
		defer rs.mu.Unlock()
		r.lose(cause)
		rs.settle(r, nil)
	}
}

// settle reports a lost rank to Recv, once no message from it can follow. The
// end of its own connection, if given, tells the cause more reliably. The caller holds mu.
func (rs *remotes) settle(r *remote, end error) {
	if end != nil {
		r.lose(end)
	} else {
		end = context.Cause(r.life)
	}
	if end != nil && r.inbound == 0 && !r.reported && rs.life.Err() == nil {
		r.reported = true
		rs.workers.Go(func() { rs.group.deliver(delivery{from: r.rank, end: end}) })
	}
}

func (rs *remotes) close() error {
	rs.mu.Lock()
	rs.stop()
	rs.mu.Unlock()
	rs.workers.Wait()
	return errors.Join(rs.undelivered...)
}
