package simnet

import (
	"math/bits"

	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/internal/verbs/softroce"
)

// Adapters model real adapters, as package ibverbs presents them. Each follows
// the source of Linux 6.12 (K, under drivers/infiniband) and of rdma-core 64
// (RC). None has been compared with the hardware. A limit that only the firmware
// knows keeps the software device's default, and READ depths stop at its 128.
var Adapters = map[string]Profile{
	// ConnectX on InfiniBand. The limits are the firmware's (K hw/mlx5/main.c,
	// mlx5_ib_query_device). Its queues are pinned: see queueBytes.
	"mlx5": {Driver: "mlx5_core", FixedTimer: true, InfiniBand: true},

	// Broadcom NetXtreme on RoCE. K hw/bnxt_re/qplib_fp.h has the inline limit and
	// qplib_sp.h the READ depth. Atomics depend on the PCIe root port (ib_verbs.c,
	// bnxt_re_query_device). RC providers/bnxt_re/verbs.c, bnxt_re_resize_cq, frees
	// the live ring if the kernel refuses, so the driver never resizes.
	"bnxt_re": {Driver: "bnxt_en", FixedTimer: true, MaxInline: 96, ResponderResources: 126, InitiatorDepth: 126, NoAtomics: true, NoResize: true, MTU: 1024},

	// Intel E810 in iWARP mode. K hw/irdma/user.h has the inline and CQ limits,
	// icrdma_hw.h the READ depths and defs.h the queue depth. irdma_query_device
	// claims no atomics. Its events lack a depth: see blankDepths.
	"irdma": {
		Driver: "ice", IWARP: true, MaxInline: 101, MaxCQEntries: 1<<20 - 2, MaxQPRequests: 4063,
		ResponderResources: 127, InitiatorDepth: 128, NoAtomics: true, NoResize: true, MTU: 1024,
	},

	// Alibaba eRDMA in iWARP mode. K hw/erdma/erdma_verbs.h has the limits, and the
	// driver has no resize_cq. Atomics depend on the firmware. Its events lack both
	// depths: see blankDepths.
	"erdma": {
		Driver: "erdma", IWARP: true, MaxInline: 96, MaxQPRequests: 8192,
		ResponderResources: 128, InitiatorDepth: 128, NoAtomics: true, NoResize: true, MTU: 1024,
	},

	// Omni-Path. K hw/hfi1/verbs.c has the limits, and rvt_create_qp in
	// sw/rdmavt/qp.c grants no inline data whatever is asked.
	"hfi1": {
		Driver: "hfi1", FixedTimer: true, InfiniBand: true, MaxInline: None, TrimInline: true, MaxCQEntries: 0x2fffff, MaxQPRequests: 0x3fff,
		ResponderResources: 16, InitiatorDepth: 128, NoResize: true,
	},
}

// blankDepths leaves out the READ depths that a driver does not report.
func blankDepths(driver string, event *verbs.CMEvent) {
	switch p := &event.Params; {
	case driver == "ice" && event.Type == verbs.ConnectRequest: // K hw/irdma/cm.c, irdma_send_cm_event
		p.ResponderResources = 0
	case driver == "erdma" && event.Type == verbs.Established: // K hw/erdma/erdma_cm.c, erdma_cm_upcall
		p.ResponderResources, p.InitiatorDepth = 0, 0
	}
}

// queueBytes returns what mlx5 pins for an object, after RC providers/mlx5/verbs.c:
// mlx5_calc_send_wqe, mlx5_calc_sq_size, mlx5_calc_rq_size and create_cq. It is
// apart from the product's own estimate so that tests can compare the two.
func queueBytes(driver string, o softroce.Object) int {
	const page = 4096
	ceil := func(n, unit int) int { return (n + unit - 1) &^ (unit - 1) }
	double := func(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }
	switch {
	case driver != "mlx5_core":
	case o.Kind == softroce.CQ:
		return ceil(double(o.Size+1)*64, page)
	case o.Kind == softroce.QP:
		const control, bindWindow, scatter, inlineHeader = 16, 48 + 64 + 64, 16, 4
		entry := ceil(control+bindWindow+max(scatter, ceil(inlineHeader+o.QP.Inline, 16)), 64)
		return ceil(double(o.QP.SendDepth*entry)+double(o.QP.RecvDepth)*scatter, page)
	}
	return 0
}
