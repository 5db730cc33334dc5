package channel

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/link"
	"github.com/verbline/verbline/internal/region"
	"github.com/verbline/verbline/internal/remote"
	"github.com/verbline/verbline/internal/sys"
)

const socketName = "verbline-channel"

// connectSockets gives each end one half of a socket pair. The maker passes the
// other half through l, and says so with one byte on conn.
func connectSockets(conn io.ReadWriter, l link.FileCarrier, maker bool) (fileCarrier, error) {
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
	offered []*os.File   // go with the next Write
	arrived [][]*os.File // those of each frame; empty if the kernel dropped them
}

func (s *socketCarrier) Read(p []byte) (int, error) {
	n, fds, err := sys.Receive(s.UnixConn, p, 2)
	if len(fds) > 0 || errors.Is(err, sys.ErrFDsDropped) {
		var files []*os.File
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), socketName))
		}
		s.arrived, err = append(s.arrived, files), nil
	}
	if len(s.arrived) > remote.Depth {
		return 0, protocolError("it sends files that nobody asked for")
	}
	return n, err
}

func (s *socketCarrier) offer(grant *region.Grant) (o offer, _ error) {
	if files, ok := grant.Share(); ok {
		s.offered, o.way = []*os.File{files.Data, files.Flag}, wayFiles
	}
	return o, nil
}

func (s *socketCarrier) accept(m *mux, grant remote.Grant, o offer) (remote.Accessor, error) {
	if o.way&(wayFiles|wayKey) != wayFiles {
		return plainCarrier{}.accept(m, grant, o)
	}
	files, err := s.takeFiles(2)
	if err != nil {
		return nil, err
	}
	defer closeFiles(files)
	view, err := region.OpenView(region.Files{Data: files[0], Flag: files[1]}, grant.Size, grant.Rights)
	return remote.Mapped(view), err
}

func (s *socketCarrier) addFiles(files []*os.File) { s.offered = files }

func (s *socketCarrier) takeFiles(count int) (files []*os.File, _ error) {
	if len(s.arrived) > 0 {
		files, s.arrived = s.arrived[0], s.arrived[1:]
	}
	if len(files) != count {
		closeFiles(files)
		return nil, errNoFiles
	}
	return files, nil
}

func (s *socketCarrier) release() {
	for _, files := range s.arrived {
		closeFiles(files)
	}
	s.arrived = nil
}

func (s *socketCarrier) Write(p []byte) (int, error) {
	files := s.offered
	if files == nil {
		return s.UnixConn.Write(p)
	}
	s.offered = nil
	defer closeFiles(files)
	var fds []int
	for _, f := range files {
		// File.Fd would make a socket blocking. The descriptor lasts until closeFiles.
		_ = sys.WithFD(f, func(fd int) error { fds = append(fds, fd); return nil })
	}
	if err := sys.Send(s.UnixConn, p, fds...); err != nil {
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

// silentRetransmits is how often TCP must have sent a segment again, unanswered,
// before the peer counts as silent. One loss is no sign of that.
const silentRetransmits = 2

// probeTCP reports what the kernel has yet to deliver on a TCP connection, which
// may be under TLS. For any other connection it reports nothing.
func probeTCP(conn net.Conn) (d link.Delivery) {
	if secured, ok := conn.(interface{ NetConn() net.Conn }); ok {
		conn = secured.NetConn()
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = sys.WithFD(tcp, func(fd int) error {
			d.Pending, _ = unix.IoctlGetInt(fd, unix.SIOCOUTQ)
			info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			if err == nil && info.Retransmits >= silentRetransmits {
				d.Silence = time.Duration(info.Last_ack_recv) * time.Millisecond
			}
			return err
		})
	}
	return d
}
