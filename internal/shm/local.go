//go:build linux

package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/report"
)

// checkLocal reports whether TCP to an address would end on this host. IPVS
// puts every Service address on a dummy interface, so those do not count.
// Addresses move between hosts, so the answer is never kept.
func checkLocal(addr netip.Addr) error {
	if addr.IsLoopback() {
		return nil
	}
	owners, err := interfacesWith(addr)
	if err != nil {
		return err
	}
	for _, index := range owners {
		if ok, err := upAndReal(index); ok || err != nil {
			return err
		}
	}
	return unavailable(report.NotLocal, "%v is not on an interface of this host that is up and not a dummy", addr)
}

func interfacesWith(addr netip.Addr) (indexes []uint32, _ error) {
	family := unix.AF_INET6
	if addr.Is4() {
		family = unix.AF_INET
	}
	dump, err := syscall.NetlinkRIB(unix.RTM_GETADDR, family)
	if err != nil {
		return nil, os.NewSyscallError("netlink", err)
	}
	messages, err := syscall.ParseNetlinkMessage(dump)
	if err != nil {
		return nil, os.NewSyscallError("netlink", err)
	}
	for _, m := range messages {
		if m.Header.Type != unix.RTM_NEWADDR || len(m.Data) < unix.SizeofIfAddrmsg {
			continue
		}
		// On a point-to-point link, IFA_ADDRESS is the other end's.
		own := attribute(m.Data[unix.SizeofIfAddrmsg:], unix.IFA_LOCAL)
		if own == nil {
			own = attribute(m.Data[unix.SizeofIfAddrmsg:], unix.IFA_ADDRESS)
		}
		if index := binary.NativeEndian.Uint32(m.Data[4:]); bytes.Equal(own, addr.AsSlice()) && inZone(addr.Zone(), index) {
			indexes = append(indexes, index)
		}
	}
	return indexes, nil
}

func inZone(zone string, index uint32) bool {
	if zone == "" {
		return true
	}
	_, named := resolveZone(zone)
	return named == index
}

// upAndReal asks about one interface: a host of containers has too many to list.
func upAndReal(index uint32) (bool, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return false, os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	const start = unix.SizeofNlMsghdr + unix.SizeofIfInfomsg
	request, _ := binary.Append(nil, binary.NativeEndian, struct {
		unix.NlMsghdr
		Family, Type  uint16
		Index         uint32
		Flags, Change uint32
	}{NlMsghdr: unix.NlMsghdr{Len: start, Type: unix.RTM_GETLINK, Flags: unix.NLM_F_REQUEST}, Index: index})
	if err := unix.Sendto(fd, request, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return false, os.NewSyscallError("netlink", err)
	}
	reply := make([]byte, 32<<10)
	n, _, err := unix.Recvfrom(fd, reply, unix.MSG_DONTWAIT) // the kernel answers within the send
	if err != nil {
		return false, os.NewSyscallError("netlink", err)
	}
	if n < start || binary.NativeEndian.Uint16(reply[4:]) != unix.RTM_NEWLINK {
		return false, nil // the interface has gone
	}
	kind := attribute(attribute(reply[start:n], unix.IFLA_LINKINFO), unix.IFLA_INFO_KIND)
	flags := binary.NativeEndian.Uint32(reply[unix.SizeofNlMsghdr+8:])
	return flags&unix.IFF_UP != 0 && string(kind) != "dummy\x00", nil
}

// attribute returns the value of one netlink attribute in a list, or nil.
func attribute(list []byte, want uint16) []byte {
	for len(list) >= unix.SizeofRtAttr {
		size := int(binary.NativeEndian.Uint16(list))
		if size < unix.SizeofRtAttr || size > len(list) {
			break
		}
		if binary.NativeEndian.Uint16(list[2:])&^unix.NLA_F_NESTED == want {
			return list[unix.SizeofRtAttr:size]
		}
		list = list[min((size+3)&^3, len(list)):]
	}
	return nil
}

// checkClaim tests that an address is on some interface of this host. Servers
// decide by a connection's addresses, so they must be ones that TCP could show.
func checkClaim(addr netip.Addr) error {
	if addr.IsLoopback() {
		return nil
	}
	owners, err := interfacesWith(addr)
	if err == nil && len(owners) == 0 {
		err = &report.Unavailable{Reason: report.NotLocal, Err: errors.New(addr.String() + " is not an address of this host")}
	}
	return err
}

// resolveZone returns the name and the index of the interface that a zone gives by either.
func resolveZone(zone string) (name string, index uint32) {
	found, err := net.InterfaceByName(zone)
	if number, notNumber := strconv.Atoi(zone); err != nil && notNumber == nil {
		found, err = net.InterfaceByIndex(number)
	}
	if err != nil {
		return zone, 0
	}
	return found.Name, uint32(found.Index)
}

// withZone gives a link-local address the zone, and any other none, as TCP shows them.
func withZone(at netip.AddrPort, zone string) netip.AddrPort {
	if !at.Addr().IsLinkLocalUnicast() {
		zone = ""
	}
	return netip.AddrPortFrom(at.Addr().WithZone(zone), at.Port())
}

// zoneOf returns the zone of a link-local IPv6 address of this host, or "". A version
// 1 dialer gives no index, and gets the first interface that has the address.
func zoneOf(addr netip.Addr, index uint32) string {
	if !addr.Is6() || !addr.IsLinkLocalUnicast() {
		return ""
	}
	if index == 0 {
		if owners, _ := interfacesWith(addr); len(owners) > 0 {
			index = owners[0]
		}
	}
	name, _ := resolveZone(strconv.Itoa(int(index)))
	return name
}
