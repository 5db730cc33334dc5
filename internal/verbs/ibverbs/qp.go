//go:build linux && cgo

package ibverbs

/*
#cgo noescape vl_post_send
#cgo nocallback vl_post_send
#cgo noescape vl_post_recv
#cgo nocallback vl_post_recv
#include "shim.h"
*/
import "C"

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/verbs"
)

// Batches cross to C as they are, so the build fails if a size differs.
// TestKernelABI checks each field.
var (
	_ [C.sizeof_vl_send]byte       = [unsafe.Sizeof(verbs.SendRequest{})]byte{}
	_ [C.sizeof_vl_recv]byte       = [unsafe.Sizeof(verbs.RecvRequest{})]byte{}
	_ [C.sizeof_vl_completion]byte = [unsafe.Sizeof(verbs.Completion{})]byte{}
)

type qp struct {
	device *device
	cq     *cq
	handle *C.struct_vl_qp
	number uint32
	inline int
}

func (p *pd) CreateQP(config verbs.QPConfig) (verbs.QP, error) {
	queue, ok := config.CQ.(*cq)
	if !ok || queue.device != p.device || min(config.SendDepth, config.RecvDepth, config.Inline) < 0 ||
		max(config.SendDepth, config.RecvDepth) > p.device.limits.MaxQPRequests {
		return nil, os.NewSyscallError("ibv_create_qp", unix.EINVAL)
	}
	attr := C.struct_vl_qp_init_attr{
		send_cq: queue.handle,
		recv_cq: queue.handle,
		qp_type: C.VL_QPT_RC,
		cap: C.struct_vl_qp_cap{
			max_send_wr:     C.uint32_t(config.SendDepth),
			max_recv_wr:     C.uint32_t(config.RecvDepth),
			max_send_sge:    1,
			max_recv_sge:    1,
			max_inline_data: C.uint32_t(config.Inline),
		},
	}
	var handle *C.struct_vl_qp
	if err := p.device.control("ibv_create_qp", func() C.int { return C.vl_create_qp(p.handle, &attr, &handle) }); err != nil {
		return nil, err
	}
	return &qp{p.device, queue, handle, uint32(handle.qp_num), int(attr.cap.max_inline_data)}, nil
}

func (q *qp) Number() uint32 { return q.number }
func (q *qp) Inline() int    { return q.inline }

func (q *qp) ECE() verbs.ECE {
	own := C.vl_query_ece(q.handle)
	return verbs.ECE{Vendor: uint32(own.vendor_id), Options: uint32(own.options)}
}

// SetECE turns every option off for a peer that has none, or another vendor's.
func (q *qp) SetECE(peer verbs.ECE) error {
	ece := C.struct_vl_ece{vendor_id: C.uint32_t(q.ECE().Vendor)}
	if uint32(ece.vendor_id) == peer.Vendor {
		ece.options = C.uint32_t(peer.Options)
	}
	return failure("ibv_set_ece", C.vl_set_ece(q.handle, ece))
}

func (q *qp) Modify(a *verbs.QPAttr) error {
	attr := C.struct_vl_qp_attr{
		qp_state:           C.uint32_t(a.State),
		path_mtu:           C.uint32_t(mtuCode(a.PathMTU)),
		rq_psn:             C.uint32_t(a.RecvPSN),
		sq_psn:             C.uint32_t(a.SendPSN),
		dest_qp_num:        C.uint32_t(a.PeerQP),
		qp_access_flags:    C.uint32_t(a.Access),
		pkey_index:         C.uint16_t(a.PKeyIndex),
		max_rd_atomic:      C.uint8_t(a.InitiatorDepth),
		max_dest_rd_atomic: C.uint8_t(a.ResponderResources),
		min_rnr_timer:      C.uint8_t(a.RNRTimer),
		port_num:           C.uint8_t(a.Port),
		timeout:            C.uint8_t(a.AckTimeout),
		retry_cnt:          C.uint8_t(a.RetryCount),
		rnr_retry:          C.uint8_t(a.RNRRetryCount),
		ah_attr: C.struct_vl_ah_attr{
			grh: C.struct_vl_global_route{
				flow_label:    C.uint32_t(a.Path.FlowLabel),
				sgid_index:    C.uint8_t(a.Path.SourceGIDIndex),
				hop_limit:     C.uint8_t(a.Path.HopLimit),
				traffic_class: C.uint8_t(a.Path.TrafficClass),
			},
			dlid:          C.uint16_t(a.Path.LID),
			sl:            C.uint8_t(a.Path.ServiceLevel),
			src_path_bits: C.uint8_t(a.Path.SourcePathBits),
			static_rate:   C.uint8_t(a.Path.StaticRate),
			port_num:      C.uint8_t(a.Path.Port),
		},
	}
	*(*[16]byte)(unsafe.Pointer(&attr.ah_attr.grh.dgid)) = a.Path.GID
	if a.Path.Global {
		attr.ah_attr.is_global = 1
	}
	return q.device.control("ibv_modify_qp", func() C.int { return C.vl_modify_qp(q.handle, &attr, C.int(a.Mask)) })
}

func (q *qp) address() C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(q.handle))) }

func (q *qp) PostSend(requests []verbs.SendRequest) (int, error) {
	result := C.vl_post_send(q.address(), (*C.vl_send)(unsafe.Pointer(unsafe.SliceData(requests))), C.int(len(requests)))
	return int(result.count), failure("ibv_post_send", result.error)
}

func (q *qp) PostRecv(requests []verbs.RecvRequest) (int, error) {
	result := C.vl_post_recv(q.address(), (*C.vl_recv)(unsafe.Pointer(unsafe.SliceData(requests))), C.int(len(requests)))
	return int(result.count), failure("ibv_post_recv", result.error)
}

func (q *qp) Close() error {
	return q.device.destroy("ibv_destroy_qp", func() C.int {
		if polling := q.cq.polling; polling != nil {
			polling.Lock()
			defer polling.Unlock()
		}
		return C.vl_destroy_qp(q.handle)
	})
}
