package mesh

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/sys"
)

// A handshakeConn is a connection between the leader and one follower.
type handshakeConn struct {
	Invitation
	conn *net.UnixConn
}

// checkUser asks the kernel who is at the other end: an abstract name has no
// permissions.
func (h handshakeConn) checkUser() error {
	return sys.WithFD(h.conn, func(fd int) error {
		peer, err := sys.Peer(fd)
		if err == nil && !slices.Contains(h.Users, peer.UID) {
			err = fmt.Errorf("the peer runs as user %d, who is not in VERBLINE_SHM_USERS", peer.UID)
		}
		return err
	})
}

func (h handshakeConn) send(ctx context.Context, kind packetKind, fds ...int) error {
	defer h.bind(ctx)()
	return explain(ctx, sys.Send(h.conn, h.packet(kind), fds...))
}

// receive returns the sender's rank and exactly files descriptors, which the
// caller then owns.
func (h handshakeConn) receive(ctx context.Context, kind packetKind, files int) (rank int, fds []int, err error) {
	defer h.bind(ctx)()
	b := make([]byte, 2*packetBytes)
	n, fds, err := sys.Receive(h.conn, b, sys.MaxFDs)
	if err != nil {
		return 0, nil, explain(ctx, err)
	}
	if rank, err = h.parse(b[:n], kind); err == nil && len(fds) != files {
		err = fmt.Errorf("the peer sent %d descriptors in place of %d", len(fds), files)
	}
	if err != nil {
		sys.CloseFDs(fds)
		return 0, nil, err
	}
	return rank, fds, nil
}

// bind makes the connection's calls fail when ctx ends, until undo is called.
func (h handshakeConn) bind(ctx context.Context) (undo func() bool) {
	return context.AfterFunc(ctx, func() { _ = h.conn.SetDeadline(time.Unix(1, 0)) })
}

func explain(ctx context.Context, err error) error {
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return ctx.Err()
	case errors.Is(err, io.EOF), errors.Is(err, unix.EPIPE), errors.Is(err, unix.ECONNRESET):
		return ErrAbandoned
	case errors.Is(err, unix.EMFILE), errors.Is(err, unix.ETOOMANYREFS):
		return fmt.Errorf("%w; a rank needs up to three descriptors for each rank on its host, so raise ulimit -n", err)
	}
	return err
}
