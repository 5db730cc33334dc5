package ibverbs

import (
	"encoding/binary"
	"math/bits"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs"
)

// The kernel's interface to its connection manager, version 4. Each struct is
// named after one in rdma/rdma_user_cm.h, and its tags name the fields there.
// TestKernelABI holds them against that header.

type command uint32

const (
	cmdCreateID     command = 0
	cmdDestroyID    command = 1
	cmdResolveRoute command = 4
	cmdConnect      command = 6
	cmdListen       command = 7
	cmdAccept       command = 8
	cmdReject       command = 9
	cmdDisconnect   command = 10
	cmdInitQPAttr   command = 11
	cmdGetEvent     command = 12
	cmdSetOption    command = 14
	cmdNotify       command = 15
	cmdMigrateID    command = 18
	cmdQuery        command = 19
	cmdBind         command = 20
	cmdResolveAddr  command = 21
)

const (
	portSpaceTCP     = 0x0106
	optionTOS        = 0
	optionFamilyOnly = 2
	optionAckTimeout = 3
)

type header struct {
	command command `c:"cmd"`
	in      uint16  `c:"in"`
	out     uint16  `c:"out"`
}

type createID struct {
	uid       uint64 `c:"uid"`
	response  uint64 `c:"response"`
	portSpace uint16 `c:"ps"`
	_         [6]byte
}

// request is every command that takes an id and one number, and has a response.
type request struct {
	response uint64 `c:"response"`
	id       uint32 `c:"id"`
	argument uint32
}

// plainRequest is every command that takes an id and at most one number, and has no response.
type plainRequest struct {
	id       uint32 `c:"id"`
	argument uint32
}

type bind struct {
	id   uint32 `c:"id"`
	size uint16 `c:"addr_size"`
	_    uint16
	addr sockaddr `c:"addr"`
}

type resolveAddr struct {
	id         uint32 `c:"id"`
	timeout    uint32 `c:"timeout_ms"`
	localSize  uint16 `c:"src_size"`
	remoteSize uint16 `c:"dst_size"`
	_          uint32
	local      sockaddr `c:"src_addr"`
	remote     sockaddr `c:"dst_addr"`
}

type queryAddrResp struct {
	guid   [8]byte `c:"node_guid"`
	port   uint8   `c:"port_num"`
	_      [7]byte
	local  sockaddr `c:"src_addr"`
	remote sockaddr `c:"dst_addr"`
	index  int32    `c:"ibdev_index"` // left alone by old kernels
	_      uint32
}

type connParam struct {
	qp                 uint32 `c:"qp_num"`
	_                  uint32
	private            [256]byte `c:"private_data"`
	privateSize        uint8     `c:"private_data_len"`
	_                  uint8
	responderResources uint8 `c:"responder_resources"`
	initiatorDepth     uint8 `c:"initiator_depth"`
	flowControl        uint8 `c:"flow_control"`
	retryCount         uint8 `c:"retry_count"`
	rnrRetryCount      uint8 `c:"rnr_retry_count"`
	valid              uint8 `c:"valid"`
}

// ece is a verbs.ECE. Kernels that do not know it leave it out.
type ece struct {
	Vendor  uint32 `c:"vendor_id"`
	Options uint32 `c:"attr_mod"`
}

type connect struct {
	param connParam `c:"conn_param"`
	id    uint32    `c:"id"`
	_     uint32
	ece   ece `c:"ece"`
}

type accept struct {
	uid   uint64    `c:"uid"`
	param connParam `c:"conn_param"`
	id    uint32    `c:"id"`
	_     uint32
	ece   ece `c:"ece"`
}

type reject struct {
	id          uint32 `c:"id"`
	privateSize uint8  `c:"private_data_len"`
	_           [3]byte
	private     [256]byte `c:"private_data"`
}

type setOption struct {
	value uint64 `c:"optval"`
	id    uint32 `c:"id"`
	_     uint32 // level 0, the id
	name  uint32 `c:"optname"`
	size  uint32 `c:"optlen"`
}

type eventResp struct {
	uid    uint64       `c:"uid"`
	id     uint32       `c:"id"`
	event  verbs.CMType `c:"event"`
	status int32        `c:"status"`
	param  connParam    `c:"param.conn"`
	_      [36]byte
	ece    ece `c:"ece"`
}

// qpAttr is ib_uverbs_qp_attr.
type qpAttr struct {
	mask               verbs.AttrMask `c:"qp_attr_mask"`
	_                  [2]uint32
	pathMTU            uint32 `c:"path_mtu"`
	_                  [2]uint32
	recvPSN            uint32       `c:"rq_psn"`
	sendPSN            uint32       `c:"sq_psn"`
	peerQP             uint32       `c:"dest_qp_num"`
	access             verbs.Access `c:"qp_access_flags"`
	gid                [16]byte     `c:"ah_attr.grh.dgid"`
	flowLabel          uint32       `c:"ah_attr.grh.flow_label"`
	sourceGIDIndex     uint8        `c:"ah_attr.grh.sgid_index"`
	hopLimit           uint8        `c:"ah_attr.grh.hop_limit"`
	trafficClass       uint8        `c:"ah_attr.grh.traffic_class"`
	_                  uint8
	lid                uint16 `c:"ah_attr.dlid"`
	serviceLevel       uint8  `c:"ah_attr.sl"`
	sourcePathBits     uint8  `c:"ah_attr.src_path_bits"`
	staticRate         uint8  `c:"ah_attr.static_rate"`
	global             uint8  `c:"ah_attr.is_global"`
	pathPort           uint8  `c:"ah_attr.port_num"`
	_                  [53]byte
	pkeyIndex          uint16 `c:"pkey_index"`
	_                  [4]byte
	initiatorDepth     uint8 `c:"max_rd_atomic"`
	responderResources uint8 `c:"max_dest_rd_atomic"`
	rnrTimer           uint8 `c:"min_rnr_timer"`
	port               uint8 `c:"port_num"`
	ackTimeout         uint8 `c:"timeout"`
	retryCount         uint8 `c:"retry_cnt"`
	rnrRetryCount      uint8 `c:"rnr_retry"`
	_                  [7]byte
}

// knownAttrs leaves out an alternate path, which is never used, and bits of
// the kernel's own that old kernels let through and then refuse.
const knownAttrs = verbs.AttrState | verbs.AttrAccess | verbs.AttrPKeyIndex | verbs.AttrPort | verbs.AttrPath |
	verbs.AttrPathMTU | verbs.AttrAckTimeout | verbs.AttrRetryCount | verbs.AttrRNRRetryCount | verbs.AttrRecvPSN |
	verbs.AttrInitiatorDepth | verbs.AttrRNRTimer | verbs.AttrSendPSN | verbs.AttrResponderResources | verbs.AttrPeerQP

func (a *qpAttr) decode(state verbs.QPState) verbs.QPAttr {
	return verbs.QPAttr{
		Mask: a.mask & knownAttrs, State: state, Access: a.access, PKeyIndex: a.pkeyIndex, Port: a.port,
		PathMTU: mtuBytes(a.pathMTU), PeerQP: a.peerQP,
		RecvPSN: a.recvPSN & 0xffffff, SendPSN: a.sendPSN & 0xffffff,
		AckTimeout: a.ackTimeout, RetryCount: a.retryCount, RNRRetryCount: a.rnrRetryCount, RNRTimer: a.rnrTimer,
		InitiatorDepth: a.initiatorDepth, ResponderResources: a.responderResources,
		Path: verbs.Path{
			GID: a.gid, FlowLabel: a.flowLabel, SourceGIDIndex: a.sourceGIDIndex, HopLimit: a.hopLimit,
			TrafficClass: a.trafficClass, LID: a.lid, ServiceLevel: a.serviceLevel, SourcePathBits: a.sourcePathBits,
			StaticRate: a.staticRate, Global: a.global != 0, Port: a.pathPort,
		},
	}
}

// mtuBytes decodes an MTU: 1 is 256 bytes and 5 is 4096. Omni-Path adds 6 and 7,
// and its driver treats both as 8192. Any other code gives 0.
func mtuBytes(code uint32) int {
	if code < 1 || code > 7 {
		return 0
	}
	return 128 << min(code, 6)
}

func mtuCode(bytes int) uint32 { return uint32(bits.Len(uint(bytes) >> 8)) }

func encodeParams(p verbs.ConnParams) connParam {
	param := connParam{
		qp: p.QP, responderResources: p.ResponderResources, initiatorDepth: p.InitiatorDepth,
		retryCount: p.RetryCount, rnrRetryCount: p.RNRRetryCount, flowControl: 1, valid: 1,
	}
	param.privateSize = uint8(copy(param.private[:], p.Private))
	return param
}

func (p *connParam) decode() verbs.ConnParams {
	return verbs.ConnParams{
		QP: p.qp, ResponderResources: p.responderResources, InitiatorDepth: p.initiatorDepth,
		RetryCount: p.retryCount, RNRRetryCount: p.rnrRetryCount, Private: append([]byte(nil), p.private[:p.privateSize]...),
	}
}

// A sockaddr is a sockaddr_storage.
type sockaddr [128]byte

// set returns the size of the address, which is 0 for the zero value.
func (s *sockaddr) set(addr netip.AddrPort) (size uint16, err error) {
	ip := addr.Addr().Unmap()
	if !ip.IsValid() {
		return 0, nil
	}
	binary.BigEndian.PutUint16(s[2:], addr.Port())
	if ip.Is4() {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET)
		copy(s[4:], ip.AsSlice())
		return unix.SizeofSockaddrInet4, nil
	}
	binary.NativeEndian.PutUint16(s[:], unix.AF_INET6)
	copy(s[8:], ip.AsSlice())
	if zone := ip.Zone(); zone != "" {
		scope, err := strconv.ParseUint(zone, 10, 32)
		if err != nil {
			ifi, err := net.InterfaceByName(zone)
			if err != nil {
				return 0, err
			}
			scope = uint64(ifi.Index)
		}
		binary.NativeEndian.PutUint32(s[24:], uint32(scope))
	}
	return unix.SizeofSockaddrInet6, nil
}

func (s *sockaddr) get() netip.AddrPort {
	port := binary.BigEndian.Uint16(s[2:])
	switch binary.NativeEndian.Uint16(s[:]) {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[4:])), port)
	case unix.AF_INET6:
		ip := netip.AddrFrom16([16]byte(s[8:])).Unmap()
		if scope := int(binary.NativeEndian.Uint32(s[24:])); scope != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.Itoa(scope))
			if ifi, err := net.InterfaceByIndex(scope); err == nil {
				ip = ip.WithZone(ifi.Name)
			}
		}
		return netip.AddrPortFrom(ip, port)
	}
	return netip.AddrPort{}
}
