package sys

import (
	"errors"
	"io"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// MaxFDs is the most descriptors that one message may carry. Linux allows 253.
const MaxFDs = 128

// ErrFDsDropped says that a message arrived, but the kernel dropped some of its
// descriptors: this process is out of them, or the peer sent too many.
var ErrFDsDropped = os.NewSyscallError("recvmsg", unix.EMFILE)

// TrySend sends p and copies of fds on a Unix socket, without waiting.
func TrySend(socket int, p []byte, fds ...int) (int, error) {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	n, err := unix.SendmsgN(socket, p, rights, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	return n, os.NewSyscallError("sendmsg", err)
}

// Send sends all of p, with copies of fds, and waits until the socket's deadline for room.
func Send(socket syscall.Conn, p []byte, fds ...int) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	if ended := raw.Write(func(fd uintptr) bool {
		for err = nil; err == nil && len(p) > 0; {
			var n int
			if n, err = TrySend(int(fd), p, fds...); err == nil {
				p, fds = p[n:], nil
			}
		}
		return !errors.Is(err, unix.EAGAIN)
	}); ended != nil {
		return ended
	}
	return err
}

// TryReceive reads into p from a Unix socket, without waiting, and returns up to
// maxFDs descriptors that came along. The caller owns those. It allocates only if
// there are any. Its errors are a bare errno, io.EOF, and ErrFDsDropped, which
// comes with the bytes but without any descriptor.
func TryReceive(socket int, p []byte, maxFDs int) (n int, fds []int, err error) {
	var control struct {
		header unix.Cmsghdr
		fds    [MaxFDs]int32
	}
	vector := unix.Iovec{Base: &p[0]}
	vector.SetLen(len(p))
	message := unix.Msghdr{Iov: &vector, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&control))}
	message.SetControllen(unix.CmsgLen(4 * min(maxFDs, MaxFDs)))
	size, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, uintptr(socket), uintptr(unsafe.Pointer(&message)), unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if errno != 0 {
		return 0, nil, errno
	}
	if control.header.Level == unix.SOL_SOCKET && control.header.Type == unix.SCM_RIGHTS {
		for _, fd := range control.fds[:(int(control.header.Len)-unix.CmsgLen(0))/4] {
			fds = append(fds, int(fd))
		}
	}
	switch {
	case size == 0:
		err = io.EOF
	case message.Flags&unix.MSG_CTRUNC != 0:
		err = ErrFDsDropped
	default:
		return int(size), fds, nil
	}
	CloseFDs(fds)
	return int(size), nil, err
}

// Receive is TryReceive, but waits until the socket's deadline for a message.
func Receive(socket syscall.Conn, p []byte, maxFDs int) (n int, fds []int, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, nil, err
	}
	if ended := raw.Read(func(fd uintptr) bool {
		n, fds, err = TryReceive(int(fd), p, maxFDs)
		return !errors.Is(err, unix.EAGAIN)
	}); ended != nil {
		return 0, nil, ended
	}
	return n, fds, err
}

// CloseFDs closes descriptors.
func CloseFDs(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// Peer returns who was at the other end of a Unix socket when it connected or listened.
func Peer(socket int) (Credentials, error) {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return Credentials{}, os.NewSyscallError("getsockopt", err)
	}
	return Credentials{PID: peer.Pid, UID: peer.Uid, GID: peer.Gid}, nil
}
