package channel

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
	"github.com/verbline/verbline/internal/sys"
)

const socketName = "verbline-channel"

// connectSockets gives each end one half of a socket pair. The maker passes the
// other half through l, and says so with one byte on conn.
func connectSockets(conn io.ReadWriter, l link.FileCarrier, maker bool) (carrier, error) {
	obtain := receiveSocket
	if maker {
		obtain = makeSockets
	}
	file, err := obtain(conn, l)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	socket, err := net.FileConn(file)
	if err != nil {
		return nil, fmt.Errorf("cannot use the channel's socket: %w", err)
	}
	if socket, ok := socket.(*net.UnixConn); ok && socket.LocalAddr().Network() == "unix" {
		return &socketCarrier{UnixConn: socket}, nil
	}
	_ = socket.Close()
	return nil, protocolError("its file is not a Unix stream socket")
}

func makeSockets(conn io.ReadWriter, l link.FileCarrier) (*os.File, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), socketName), os.NewFile(uintptr(fds[1]), socketName)
	defer theirs.Close()
	if err = l.SendFile(theirs); err == nil {
		_, err = conn.Write([]byte{1})
	}
	if err != nil {
		_ = ours.Close()
		return nil, err
	}
	return ours, nil
}

func receiveSocket(conn io.ReadWriter, l link.FileCarrier) (*os.File, error) {
	if _, err := io.ReadFull(conn, make([]byte, 1)); err != nil {
		return nil, handshakeEOF(err)
	}
	return l.ReceiveFile()
}

var errNoFiles = errors.New("the region's descriptors did not arrive; this process may be out of descriptors (ulimit -n)")

// A socketCarrier is a socket pair between two processes on one host. It passes a
// region's files, so that the holder can map them.
type socketCarrier struct {
	*net.UnixConn
	offered region.Files   // go with the next Write
	arrived []region.Files // one for each offer; empty if the kernel dropped them
}

func (s *socketCarrier) Read(p []byte) (int, error) {
	n, fds, err := sys.Receive(s.UnixConn, p, 2)
	switch {
	case len(fds) == 2:
		s.arrived = append(s.arrived, region.Files{Data: os.NewFile(uintptr(fds[0]), "region"), Flag: os.NewFile(uintptr(fds[1]), "flag")})
	case len(fds) > 0, errors.Is(err, sys.ErrFDsDropped):
		sys.CloseFDs(fds)
		s.arrived, err = append(s.arrived, region.Files{}), nil
	}
	if len(s.arrived) > remote.Depth {
		return 0, protocolError("it sends files that nobody asked for")
	}
	return n, err
}

func (s *socketCarrier) offer(grant *region.Grant) (o offer, _ error) {
	if files, ok := grant.Share(); ok {
		s.offered, o.way = files, wayFiles
	}
	return o, nil
}

func (s *socketCarrier) accept(m *mux, grant remote.Grant, o offer) (remote.Accessor, error) {
	if o.way&(wayFiles|wayKey) != wayFiles {
		return plainCarrier{}.accept(m, grant, o)
	}
	files, err := s.takeFiles()
	if err != nil {
		return nil, err
	}
	defer files.Close()
	view, err := region.OpenView(files, grant.Size, grant.Rights)
	return remote.Mapped(view), err
}

// takeFiles returns the oldest files that came with the bytes read so far.
func (s *socketCarrier) takeFiles() (files region.Files, _ error) {
	if len(s.arrived) > 0 {
		files, s.arrived = s.arrived[0], s.arrived[1:]
	}
	if files.Data == nil {
		return files, errNoFiles
	}
	return files, nil
}

func (s *socketCarrier) release() {
	for _, files := range s.arrived {
		files.Close()
	}
	s.arrived = nil
}

func (s *socketCarrier) Write(p []byte) (int, error) {
	files := s.offered
	if files.Data == nil {
		return s.UnixConn.Write(p)
	}
	s.offered = region.Files{}
	defer files.Close()
	if err := sys.Send(s.UnixConn, p, int(files.Data.Fd()), int(files.Flag.Fd())); err != nil {
		return 0, err
	}
	return len(p), nil
}

// Close shuts the socket down first. A peer that kept a copy of it could have
// made it blocking, and then closing alone would not end a read.
func (s *socketCarrier) Close() error {
	_ = s.CloseRead()
	_ = s.CloseWrite()
	return s.UnixConn.Close()
}

// sendQueue returns how many bytes the kernel has yet to deliver on a TCP
// connection, which may be under TLS. For any other connection it returns 0.
func sendQueue(conn net.Conn) (n int) {
	if secured, ok := conn.(interface{ NetConn() net.Conn }); ok {
		conn = secured.NetConn()
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = sys.WithFD(tcp, func(fd int) (err error) {
			n, err = unix.IoctlGetInt(fd, unix.SIOCOUTQ)
			return err
		})
	}
	return n
}
