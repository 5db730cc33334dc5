package mesh

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/pool"
	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/units"
)

// A Meeting is where the ranks of one host find each other. All of them try to
// take one abstract socket name, and those who fail connect to the one who did.
// Reaching it is the proof that they can share memory.
type Meeting struct {
	invitation Invitation
	leader     int
	doorbell   *os.File
	wakeFD     int

	toLeader handshakeConn // set at a follower

	listener  *net.UnixListener // set at the leader
	cancel    context.CancelFunc
	admitting sync.WaitGroup
	mu        sync.Mutex
	followers map[int]follower // by rank
}

type follower struct {
	handshakeConn
	wakeFD int
}

// Meet finds the leader on this host, or becomes it. Once every rank's Meet has
// returned, those with the same Leader call Build. The caller closes the Meeting.
func Meet(ctx context.Context, invitation Invitation) (*Meeting, error) {
	doorbell, wakeFD, err := newDoorbell()
	if err != nil {
		return nil, err
	}
	m := &Meeting{invitation: invitation, leader: invitation.Rank, doorbell: doorbell, wakeFD: wakeFD}
	addr := &net.UnixAddr{Net: "unixpacket", Name: invitation.name()}
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		if err = m.lead(addr); errors.Is(err, unix.EADDRINUSE) {
			err = m.follow(ctx, addr)
		}
		// The leader may not be listening yet, or be swamped.
		if !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, unix.EAGAIN) || ctx.Err() != nil {
			break
		}
		time.Sleep(pause)
	}
	if err != nil {
		m.Close()
		return nil, err
	}
	return m, nil
}

// Leader returns the rank that took the name.
func (m *Meeting) Leader() int { return m.leader }

func (m *Meeting) follow(ctx context.Context, addr *net.UnixAddr) error {
	conn, err := net.DialUnix(addr.Net, nil, addr)
	if err != nil {
		return err
	}
	m.toLeader = handshakeConn{m.invitation, conn}
	if err := m.toLeader.checkUser(); err != nil {
		return err
	}
	if err := m.toLeader.send(ctx, packetHello, m.wakeFD); err != nil {
		return err
	}
	m.leader, _, err = m.toLeader.receive(ctx, packetWelcome, 0)
	return err
}

func (m *Meeting) lead(addr *net.UnixAddr) error {
	listener, err := net.ListenUnix(addr.Net, addr)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	m.listener, m.cancel, m.followers = listener, cancel, map[int]follower{}
	m.admitting.Go(func() {
		defer listener.Close() // so that nobody waits on a leader that cannot accept
		for {
			conn, err := listener.AcceptUnix()
			if err != nil {
				return
			}
			m.admitting.Go(func() {
				if !m.admit(ctx, handshakeConn{m.invitation, conn}) {
					conn.Close()
				}
			})
		}
	})
	return nil
}

// admit reports whether it has admitted a follower.
func (m *Meeting) admit(ctx context.Context, d handshakeConn) bool {
	if d.checkUser() != nil {
		return false
	}
	rank, fds, err := d.receive(ctx, packetHello, 1)
	if err != nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, taken := m.followers[rank]; taken || d.send(context.Background(), packetWelcome) != nil {
		sys.CloseFDs(fds)
		return false
	}
	m.followers[rank] = follower{d, fds[0]}
	return true
}

func (m *Meeting) stopAdmitting() {
	if m.listener != nil {
		m.listener.Close()
		m.cancel()
		m.admitting.Wait()
	}
}

// Build makes the mesh of ranks, which all give in the same order and with the
// same plan. A rank's place in that order is its number as a peer.
func (m *Meeting) Build(ctx context.Context, ranks []int, plan Plan) (*Mesh, error) {
	obtain := m.fetch
	if m.listener != nil {
		obtain = m.provide
	}
	segment, wakeFDs, err := obtain(ctx, ranks, int(plan.Total()))
	var doorbells *doorbells
	if err == nil {
		doorbells, err = newDoorbells(m.doorbell, wakeFDs)
	}
	var mesh *Mesh
	if err == nil {
		if mesh, err = newMesh(plan, slices.Index(ranks, m.invitation.Rank), segment, doorbells); err != nil {
			doorbells.hangUps.Close()
		}
	}
	if err != nil {
		sys.CloseFDs(wakeFDs)
		if segment != nil {
			_ = segment.Close()
		}
		return nil, err
	}
	m.doorbell = nil
	return mesh, nil
}

// provide makes the segment and hands it out. Its results are the caller's to
// close, even beside an error.
func (m *Meeting) provide(ctx context.Context, ranks []int, size int) (segment *pool.Segment, wakeFDs []int, err error) {
	m.stopAdmitting()
	for _, rank := range ranks {
		g, met := m.followers[rank]
		if rank == m.leader {
			g.wakeFD = m.wakeFD
		} else if !met {
			return nil, wakeFDs, fmt.Errorf("rank %d claims to share this host, but never came to its socket", rank)
		}
		fd, err := unix.FcntlInt(uintptr(g.wakeFD), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return nil, wakeFDs, explain(ctx, err)
		}
		wakeFDs = append(wakeFDs, fd)
	}
	segment, file, err := pool.Create("verbline-group", size, size)
	if err != nil {
		return nil, wakeFDs, fmt.Errorf("cannot make a shared segment of %s: %w", units.Bytes(int64(size)), err)
	}
	defer file.Close()
	// One follower at a time: descriptors in flight count against ulimit -n.
	for _, rank := range ranks {
		if g, ok := m.followers[rank]; ok && err == nil {
			err = g.serve(ctx, int(file.Fd()), wakeFDs)
		}
	}
	return segment, wakeFDs, err
}

func (g follower) serve(ctx context.Context, segment int, wakeFDs []int) error {
	if err := g.send(ctx, packetSegment, segment); err != nil {
		return err
	}
	for some := range slices.Chunk(wakeFDs, packetFDs) {
		if err := g.send(ctx, packetWakeFDs, some...); err != nil {
			return err
		}
	}
	_, _, err := g.receive(ctx, packetAttached, 0)
	return err
}

// fetch is the other end of provide.
func (m *Meeting) fetch(ctx context.Context, ranks []int, size int) (segment *pool.Segment, wakeFDs []int, err error) {
	_, fds, err := m.toLeader.receive(ctx, packetSegment, 1)
	if err != nil {
		return nil, nil, err
	}
	file := os.NewFile(uintptr(fds[0]), "segment")
	defer file.Close()
	if segment, err = pool.Attach(file, size); err != nil {
		return nil, nil, err
	}
	for len(wakeFDs) < len(ranks) {
		if _, fds, err = m.toLeader.receive(ctx, packetWakeFDs, min(packetFDs, len(ranks)-len(wakeFDs))); err != nil {
			return segment, wakeFDs, err
		}
		wakeFDs = append(wakeFDs, fds...)
	}
	return segment, wakeFDs, m.toLeader.send(ctx, packetAttached)
}

// Close ends the meeting, once. A mesh that it built lives on.
func (m *Meeting) Close() {
	m.stopAdmitting()
	for _, g := range m.followers {
		g.conn.Close()
		_ = unix.Close(g.wakeFD)
	}
	if m.toLeader.conn != nil {
		m.toLeader.conn.Close()
	}
	if m.doorbell != nil {
		m.doorbell.Close()
	}
	_ = unix.Close(m.wakeFD)
}
