// The part of libibverbs' binary interface that the driver uses. Each struct
// vl_X lays out struct ibv_X with the same field names; fields that start with
// "skip" stand for those not used. TestKernelABI holds them against the real header.
#ifndef VERBLINE_ABI_H
#define VERBLINE_ABI_H

#include <stddef.h>
#include <stdint.h>

// The caller allocates these, so they are complete.

struct vl_device_attr {
	uint64_t skip1[12];
	uint32_t skip2[4];
	int max_qp_wr;
	int skip3[4];
	int max_cqe;
	int skip4[2];
	int max_qp_rd_atom;
	int skip5[2];
	int max_qp_init_rd_atom;
	int skip6;
	int atomic_cap;
	int skip7[16];
};

struct vl_port_attr {
	int state;
	int skip1;
	int active_mtu;
	int skip2[2];
	uint32_t max_msg_sz;
	uint32_t skip3[10];
};

struct vl_async_event {
	union { void *object; int port_num; } element;
	int event_type;
};

struct vl_wc {
	uint64_t wr_id;
	uint32_t status;
	uint32_t skip1;
	uint32_t vendor_err;
	uint32_t byte_len;
	uint32_t imm_data;
	uint32_t qp_num;
	uint32_t skip2;
	uint32_t wc_flags;
	uint32_t skip3[2];
};

struct vl_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct vl_send_wr {
	uint64_t wr_id;
	struct vl_send_wr *next;
	struct vl_sge *sg_list;
	int num_sge;
	uint32_t opcode;
	uint32_t send_flags;
	uint32_t imm_data;
	union { struct { uint64_t remote_addr; uint32_t rkey; } rdma; struct { uint64_t remote_addr, compare_add, swap; uint32_t rkey; } atomic; } wr;
	uint64_t skip2[7];
};

struct vl_recv_wr {
	uint64_t wr_id;
	struct vl_recv_wr *next;
	struct vl_sge *sg_list;
	int num_sge;
};

struct vl_qp_cap {
	uint32_t max_send_wr;
	uint32_t max_recv_wr;
	uint32_t max_send_sge;
	uint32_t max_recv_sge;
	uint32_t max_inline_data;
};

struct vl_qp_init_attr {
	void *skip1;
	struct vl_cq *send_cq;
	struct vl_cq *recv_cq;
	void *skip2;
	struct vl_qp_cap cap;
	int qp_type;
	int skip3;
};

struct vl_global_route {
	uint64_t dgid[2];
	uint32_t flow_label;
	uint8_t sgid_index;
	uint8_t hop_limit;
	uint8_t traffic_class;
};

struct vl_ah_attr {
	struct vl_global_route grh;
	uint16_t dlid;
	uint8_t sl;
	uint8_t src_path_bits;
	uint8_t static_rate;
	uint8_t is_global;
	uint8_t port_num;
};

struct vl_qp_attr {
	uint32_t qp_state;
	uint32_t skip1;
	uint32_t path_mtu;
	uint32_t skip2[2];
	uint32_t rq_psn;
	uint32_t sq_psn;
	uint32_t dest_qp_num;
	uint32_t qp_access_flags;
	struct vl_qp_cap skip3;
	struct vl_ah_attr ah_attr;
	struct vl_ah_attr skip4;
	uint16_t pkey_index;
	uint8_t skip5[4];
	uint8_t max_rd_atomic;
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t timeout;
	uint8_t retry_cnt;
	uint8_t rnr_retry;
	uint8_t skip6[7];
};

struct vl_ece {
	uint32_t vendor_id;
	uint32_t options;
	uint32_t comp_mask;
};

// The library allocates these, so they end at the last field used.

struct vl_device {
	void *skip1[2];
	int skip2[2];
	char name[64];
};

struct vl_comp_channel {
	void *skip1;
	int fd;
};

struct vl_mr {
	void *skip1[4];
	uint32_t skip2;
	uint32_t lkey;
	uint32_t rkey;
};

struct vl_cq {
	struct vl_context *context;
	void *skip1;
	uintptr_t cq_context;
	uint32_t skip2;
	int cqe;
};

struct vl_qp {
	struct vl_context *context;
	void *skip1[5];
	uint32_t skip2;
	uint32_t qp_num;
};

// The data path is not exported: programs call the provider through this table.
struct vl_context_ops {
	void *skip1[11];
	int (*poll_cq)(struct vl_cq *, int, struct vl_wc *);
	int (*req_notify_cq)(struct vl_cq *, int);
	void *skip2[12];
	int (*post_send)(struct vl_qp *, struct vl_send_wr *, struct vl_send_wr **);
	int (*post_recv)(struct vl_qp *, struct vl_recv_wr *, struct vl_recv_wr **);
	void *skip3[5];
};

struct vl_context {
	void *skip1;
	struct vl_context_ops ops;
	int skip2;
	int async_fd;
	int num_comp_vectors;
};

struct vl_pd;

// Each VL_X is IBV_X.
enum {
	VL_QPT_RC = 2,
	VL_ACCESS_RELAXED_ORDERING = 1 << 20,
	VL_PORT_ACTIVE = 4,
	VL_WC_SUCCESS = 0,
	VL_WC_WITH_IMM = 2,
	VL_WR_ATOMIC_CMP_AND_SWP = 5,
	VL_WR_ATOMIC_FETCH_AND_ADD = 6,
	VL_EVENT_CQ_ERR = 0,
	VL_EVENT_QP_FATAL = 1,
	VL_EVENT_PATH_MIG_ERR = 7,
	VL_EVENT_PORT_ACTIVE = 9,
	VL_EVENT_SM_CHANGE = 13,
	VL_EVENT_QP_LAST_WQE_REACHED = 16,
	VL_EVENT_CLIENT_REREGISTER = 17,
	VL_EVENT_GID_CHANGE = 18,
};

#endif
