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
)

// maxFiles is how many descriptors go in a packet. Linux allows 253.
const maxFiles = 128

// A door is a connection between the leader and one guest.
type door struct {
	Invitation
	conn *net.UnixConn
}

// checkUser asks the kernel who is at the other end: an abstract name has no
// permissions.
func (d door) checkUser() error {
	raw, err := d.conn.SyscallConn()
	if err != nil {
		return err
	}
	var cred *unix.Ucred
	failed := raw.Control(func(fd uintptr) { cred, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err := errors.Join(failed, err); err != nil {
		return err
	}
	if !slices.Contains(d.Users, cred.Uid) {
		return fmt.Errorf("the peer runs as user %d, who is not in VERBLINE_SHM_USERS", cred.Uid)
	}
	return nil
}

func (d door) send(ctx context.Context, kind packetKind, fds ...int) error {
	defer d.bind(ctx)()
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	_, _, err := d.conn.WriteMsgUnix(d.packet(kind), rights, nil)
	return explain(ctx, err)
}

// receive returns the sender's rank and exactly files descriptors, which the
// caller then owns.
func (d door) receive(ctx context.Context, kind packetKind, files int) (rank int, fds []int, err error) {
	defer d.bind(ctx)()
	b, oob := make([]byte, 2*packetBytes), make([]byte, unix.CmsgSpace(4*maxFiles))
	n, oobn, flags, _, err := d.conn.ReadMsgUnix(b, oob)
	if err != nil {
		return 0, nil, explain(ctx, err)
	}
	messages, _ := unix.ParseSocketControlMessage(oob[:oobn])
	for _, message := range messages {
		more, _ := unix.ParseUnixRights(&message)
		fds = append(fds, more...)
	}
	rank, err = d.parse(b[:n], kind)
	switch {
	case err != nil:
	case flags&unix.MSG_CTRUNC != 0:
		err = explain(ctx, unix.EMFILE)
	case len(fds) != files:
		err = fmt.Errorf("the peer sent %d descriptors in place of %d", len(fds), files)
	default:
		return rank, fds, nil
	}
	closeAll(fds)
	return 0, nil, err
}

// bind makes the end of ctx end the door's calls, until it is undone.
func (d door) bind(ctx context.Context) (undo func() bool) {
	return context.AfterFunc(ctx, func() { _ = d.conn.SetDeadline(time.Unix(1, 0)) })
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
