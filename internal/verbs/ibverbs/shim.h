// What Go calls. A function that returns int gives 0 or a positive errno,
// unless it says otherwise, and has already retried EINTR.
#ifndef VERBLINE_SHIM_H
#define VERBLINE_SHIM_H

#include <stdbool.h>

#include "abi.h"

// These lay out verbs.SendRequest, verbs.RecvRequest and verbs.Completion, so
// that a batch crosses without a copy. Go aligns nothing beyond a word.
#if UINTPTR_MAX == UINT32_MAX
#pragma pack(4)
#endif
typedef struct {
	uint64_t id, addr;
	uint32_t length, lkey, opcode, flags;
	uint64_t remote_addr, compare_add, swap;
	uint32_t rkey, immediate;
	uint8_t unhurried;
} vl_send;

typedef struct {
	uint64_t id, addr;
	uint32_t length, lkey;
} vl_recv;

typedef struct {
	uint64_t id;
	uint32_t qp, length, status, vendor, immediate;
	uint8_t has_immediate;
} vl_completion;
#pragma pack()

typedef struct { int count, error; } vl_batch;
typedef struct { uintptr_t cq; uint32_t kind, qp; int port, error; } vl_event;
typedef struct { char name[64]; uint8_t guid[8]; int index; } vl_identity;

// vl_load opens the library. On failure it returns -1 and says why in reason.
// With allow_destroy, the library will free the objects of a removed device.
int vl_load(const char *name, bool allow_destroy, char *reason, size_t size);

// vl_list describes up to size devices that have a provider, and counts all.
vl_batch vl_list(vl_identity *into, int size);
int vl_open(const char *name, struct vl_context **context);
int vl_close(struct vl_context *context);
int vl_query_device(struct vl_context *context, struct vl_device_attr *attr);
int vl_query_port(struct vl_context *context, uint8_t port, struct vl_port_attr *attr);
int vl_alloc_pd(struct vl_context *context, struct vl_pd **pd);
int vl_dealloc_pd(struct vl_pd *pd);
int vl_reg_mr(struct vl_pd *pd, uintptr_t addr, size_t length, int access, struct vl_mr **mr);
int vl_dereg_mr(struct vl_mr *mr);
int vl_create_channel(struct vl_context *context, struct vl_comp_channel **channel);
int vl_destroy_channel(struct vl_comp_channel *channel);
int vl_create_cq(struct vl_context *context, int size, uintptr_t key, struct vl_comp_channel *channel, int vector, struct vl_cq **cq);
int vl_resize_cq(struct vl_cq *cq, int size);
int vl_destroy_cq(struct vl_cq *cq);
int vl_create_qp(struct vl_pd *pd, struct vl_qp_init_attr *attr, struct vl_qp **qp);
int vl_modify_qp(struct vl_qp *qp, struct vl_qp_attr *attr, int mask);
int vl_destroy_qp(struct vl_qp *qp);

// These do nothing where the library or the adapter has no ECE.
struct vl_ece vl_query_ece(struct vl_qp *qp);
int vl_set_ece(struct vl_qp *qp, struct vl_ece ece);

// vl_start_write has a new child of the calling thread write message, which must
// stay in place until vl_finish_write has returned the result of that write.
struct vl_write;
int vl_start_write(int fd, uintptr_t message, size_t size, struct vl_write **job);
int vl_finish_write(struct vl_write *job);

// These fetch and acknowledge one event. The cq of an event is the CQ's key.
vl_event vl_next_async(struct vl_context *context);
vl_event vl_next_notification(uintptr_t channel);

// The data path takes handles as integers, which cgo does not inspect.
vl_batch vl_post_send(uintptr_t qp, const vl_send *requests, int count);
vl_batch vl_post_recv(uintptr_t qp, const vl_recv *requests, int count);
vl_batch vl_poll(uintptr_t cq, vl_completion *into, int size);
int vl_arm(uintptr_t cq);

#endif
