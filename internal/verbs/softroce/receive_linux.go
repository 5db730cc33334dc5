package softroce

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	recvMessages = 16
	recvBytes    = 64 << 10 // for each message, since the kernel joins packets
	quoteBytes   = 512      // holds a whole CM message
)

// A recvBatch holds the result of one recvmmsg.
type recvBatch struct {
	count    int
	headers  [recvMessages]mmsghdr
	messages [recvMessages]message
}

func (b *recvBatch) init(size int) {
	data := make([]byte, recvMessages*size)
	for i := range b.messages {
		m := &b.messages[i]
		m.attach(&b.headers[i])
		m.iov.Base = &data[i*size]
		m.iov.SetLen(size)
	}
}

func (b *recvBatch) receive(fd, flags uintptr) unix.Errno {
	for i := range b.headers {
		b.headers[i].Namelen = unix.SizeofSockaddrInet6
		b.headers[i].SetControllen(int(unsafe.Sizeof(b.messages[i].control)))
	}
	n, errno := mmsg(unix.SYS_RECVMMSG, fd, b.headers[:], flags)
	b.count = max(n, 0)
	return errno
}

// at returns a message, and the first word of its control message if it has one.
func (b *recvBatch) at(i int) (from netip.AddrPort, data []byte, option uint32) {
	h, m := &b.headers[i], &b.messages[i]
	addr := netip.AddrFrom4([4]byte(m.name[4:]))
	if binary.NativeEndian.Uint16(m.name[:]) == unix.AF_INET6 {
		addr = netip.AddrFrom16([16]byte(m.name[8:]))
	}
	if h.Controllen > 0 {
		option = binary.NativeEndian.Uint32(m.control[0].data[:])
	}
	return netip.AddrPortFrom(addr, binary.BigEndian.Uint16(m.name[2:])), unsafe.Slice(m.iov.Base, m.iov.Len)[:h.length], option
}

// A reader reads a socket's packets and its queue of errors.
type reader struct {
	packets, errors recvBatch
	datagrams       []Datagram // of the last read, valid until the next
}

func newReader() *reader {
	r := new(reader)
	r.packets.init(recvBytes)
	r.errors.init(quoteBytes)
	return r
}

// read is the argument of RawConn.Read. It holds errors back until the socket
// has been empty after them, so that a peer's last packets come before its end.
func (r *reader) read(fd uintptr) (done bool) {
	r.datagrams = r.datagrams[:0]
	switch errno := r.packets.receive(fd, 0); {
	case errno == 0:
		r.addPackets()
	case errno != unix.EAGAIN: // only says that an error is queued
	case r.errors.count > 0:
		r.addBounces()
	default:
		return r.errors.receive(fd, unix.MSG_ERRQUEUE) == 0
	}
	return true
}

// addPackets splits the packets that the kernel has joined. The option is their size, from UDP_GRO.
func (r *reader) addPackets() {
	for i := range r.packets.count {
		from, data, size := r.packets.at(i)
		for id := uint16(0); id == 0 || len(data) > 0; id++ {
			n := len(data)
			if size > 0 {
				n = min(n, int(size))
			}
			r.datagrams = append(r.datagrams, Datagram{From: from, ID: id, Data: data[:n]})
			data = data[n:]
		}
	}
}

// addBounces keeps ICMP's "port unreachable". Other errors may pass, and are
// left to the retry counts.
func (r *reader) addBounces() {
	for i := range r.errors.count {
		if to, quote, errno := r.errors.at(i); unix.Errno(errno) == unix.ECONNREFUSED {
			r.datagrams = append(r.datagrams, Datagram{From: to, Data: quote, Bounced: true})
		}
	}
	r.errors.count = 0
}
