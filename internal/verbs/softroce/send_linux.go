package softroce

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/sys"
	"github.com/verbline/verbline/internal/verbs/softroce/wire"
)

const (
	maxDatagram = 65507
	maxSegments = 64
	// minSegment keeps acknowledgements and CM messages out of segmented
	// sends, which a capture on loopback shows as one packet. That holds for
	// the first loneRuns of a batch. Beyond those, joining them saves enough work.
	minSegment = 1024
	loneRuns   = 8

	// An ICMP error fails the socket's next call, whichever peer that is for.
	sendTries = 8

	sendMessages = 64
	sendBytes    = 128 << 10 // small enough that the receiver starts while we go on
)

// An mmsghdr is the kernel's struct of that name.
type mmsghdr struct {
	unix.Msghdr
	length uint32
}

// A message is what an mmsghdr points to.
type message struct {
	iov     unix.Iovec
	name    [unix.SizeofSockaddrInet6]byte
	control [4]intOption // or one extended error with its address
}

// An intOption is a control message that holds at most an int.
type intOption struct {
	unix.Cmsghdr
	data [4]byte
}

const optionSpace = int(unsafe.Sizeof(intOption{}))

func (m *message) attach(h *mmsghdr) {
	h.Name, h.Iov, h.Control = &m.name[0], &m.iov, (*byte)(unsafe.Pointer(&m.control))
	h.SetIovlen(1)
}

// option adds a control message, and returns its size bytes of data.
func (m *message) option(h *mmsghdr, level, name int32, size int) []byte {
	o := &m.control[int(h.Controllen)/optionSpace]
	o.Level, o.Type = level, name
	o.SetLen(unix.CmsgLen(size))
	h.SetControllen(int(h.Controllen) + optionSpace)
	return o.data[:size]
}

func mmsg(call, fd uintptr, headers []mmsghdr, flags uintptr) (int, unix.Errno) {
	for {
		n, _, errno := unix.Syscall6(call, fd, uintptr(unsafe.Pointer(&headers[0])), uintptr(len(headers)), flags, 0, 0)
		if errno != unix.EINTR {
			return int(n), errno
		}
	}
}

// A run is packets for one peer that leave as one message, for the kernel to
// cut up. All are of one size, but the last may be shorter.
type run struct {
	to            netip.Addr
	tos           uint8
	start, length int
	size, count   int
}

// A sendBatch gathers packets for one sendmmsg. The driver sends nothing once
// it is closing, so the descriptor outlives each use.
type sendBatch struct {
	fd       uintptr
	scope    uint32
	segments bool
	failed   int
	used     int
	runs     []run
	headers  [sendMessages]mmsghdr
	messages [sendMessages]message
	data     []byte
}

func (b *sendBatch) init(s *socket, fd int, segments bool) {
	b.fd, b.scope, b.segments = uintptr(fd), s.scope, segments
	b.runs, b.data = make([]run, 0, sendMessages), make([]byte, sendBytes)
	for i := range b.messages {
		b.messages[i].attach(&b.headers[i])
	}
}

func (r *run) takes(to netip.Addr, tos uint8, size int) bool {
	return r.to == to && r.tos == tos && size <= r.size &&
		r.length == r.count*r.size && r.count < maxSegments && r.length+size <= maxDatagram
}

func (b *sendBatch) reserve(to netip.Addr, tos uint8, size int) ([]byte, uint16) {
	if b.used+size > len(b.data) || len(b.runs) == sendMessages {
		b.send()
	}
	n := len(b.runs)
	if !b.segments || n == 0 || n <= loneRuns && b.runs[n-1].size < minSegment || !b.runs[n-1].takes(to, tos, size) {
		b.runs = append(b.runs, run{to: to, tos: tos, start: b.used, size: size})
	}
	r := &b.runs[len(b.runs)-1]
	r.length += size
	r.count++
	b.used += size
	return b.data[b.used-size : b.used], uint16(r.count - 1)
}

func (b *sendBatch) describe(r *run, h *mmsghdr, m *message) {
	m.iov.Base = &b.data[r.start]
	m.iov.SetLen(r.length)
	clear(m.name[:])
	binary.BigEndian.PutUint16(m.name[2:], wire.UDPPort)
	level, tosOption := int32(unix.SOL_IP), int32(unix.IP_TOS)
	if r.to.Is4() {
		binary.NativeEndian.PutUint16(m.name[:], unix.AF_INET)
		*(*[4]byte)(m.name[4:]) = r.to.As4()
		h.Namelen = unix.SizeofSockaddrInet4
	} else {
		binary.NativeEndian.PutUint16(m.name[:], unix.AF_INET6)
		*(*[16]byte)(m.name[8:]) = r.to.As16()
		binary.NativeEndian.PutUint32(m.name[24:], b.scope)
		h.Namelen = unix.SizeofSockaddrInet6
		level, tosOption = unix.SOL_IPV6, unix.IPV6_TCLASS
	}
	h.SetControllen(0)
	if r.tos != 0 {
		binary.NativeEndian.PutUint32(m.option(h, level, tosOption, 4), uint32(r.tos))
	}
	if r.count > 1 {
		binary.NativeEndian.PutUint16(m.option(h, unix.SOL_UDP, unix.UDP_SEGMENT, 2), uint16(r.size))
	}
}

// send never waits, so that one peer cannot hold up the others. What the
// kernel refuses is lost, as on a congested link, and the protocol recovers.
func (b *sendBatch) send() {
	sys.RaceRelease() // sendmmsg bypasses package syscall, which would do this
	for i := range b.runs {
		b.describe(&b.runs[i], &b.headers[i], &b.messages[i])
	}
	for i := 0; i < len(b.runs); {
		n, errno := mmsg(unix.SYS_SENDMMSG, b.fd, b.headers[i:len(b.runs)], 0)
		for try := 1; try < sendTries && errno != 0 && errno != unix.EAGAIN; try++ {
			n, errno = mmsg(unix.SYS_SENDMMSG, b.fd, b.headers[i:len(b.runs)], 0)
		}
		if errno != 0 {
			n = 1
			b.failed += b.runs[i].count
			if b.runs[i].count > 1 && (errno == unix.EIO || errno == unix.EINVAL) {
				b.segments = false // this route cannot segment
			}
		}
		i += n
	}
	b.runs, b.used = b.runs[:0], 0
}
