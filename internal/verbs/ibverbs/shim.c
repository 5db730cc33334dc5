//go:build linux && cgo

#include "shim.h"

#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

// The most requests or completions in one call of the provider.
enum { BATCH = 128 };

// FUNCTIONS lists ibv_NAME as X(result, NAME, parameters...).
#define FUNCTIONS(X) \
	X(struct vl_device **, get_device_list, int *) \
	X(void, free_device_list, struct vl_device **) \
	X(uint64_t, get_device_guid, struct vl_device *) \
	X(struct vl_context *, open_device, struct vl_device *) \
	X(int, close_device, struct vl_context *) \
	X(int, query_device, struct vl_context *, struct vl_device_attr *) \
	X(int, query_port, struct vl_context *, uint8_t, struct vl_port_attr *) \
	X(int, get_async_event, struct vl_context *, struct vl_async_event *) \
	X(void, ack_async_event, struct vl_async_event *) \
	X(struct vl_pd *, alloc_pd, struct vl_context *) \
	X(int, dealloc_pd, struct vl_pd *) \
	X(struct vl_mr *, reg_mr, struct vl_pd *, void *, size_t, int) \
	X(int, dereg_mr, struct vl_mr *) \
	X(struct vl_comp_channel *, create_comp_channel, struct vl_context *) \
	X(int, destroy_comp_channel, struct vl_comp_channel *) \
	X(struct vl_cq *, create_cq, struct vl_context *, int, void *, struct vl_comp_channel *, int) \
	X(int, resize_cq, struct vl_cq *, int) \
	X(int, destroy_cq, struct vl_cq *) \
	X(int, get_cq_event, struct vl_comp_channel *, struct vl_cq **, void **) \
	X(void, ack_cq_events, struct vl_cq *, unsigned) \
	X(struct vl_qp *, create_qp, struct vl_pd *, struct vl_qp_init_attr *) \
	X(int, modify_qp, struct vl_qp *, struct vl_qp_attr *, int) \
	X(int, destroy_qp, struct vl_qp *)

// OPTIONAL lists those that old releases lack, and which are then NULL.
#define OPTIONAL(X) \
	X(int, get_device_index, struct vl_device *) \
	X(struct vl_mr *, reg_mr_iova2, struct vl_pd *, void *, size_t, uint64_t, unsigned) \
	X(int, query_ece, struct vl_qp *, struct vl_ece *) \
	X(int, set_ece, struct vl_qp *, struct vl_ece *) \
	X(int, cmd_post_send, struct vl_qp *, struct vl_send_wr *, struct vl_send_wr **)

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
static struct {
	FUNCTIONS(DECLARE)
	OPTIONAL(DECLARE)
	bool *allow_destroy; // the library's flag, or NULL to leave it alone
} ibv;

int vl_load(const char *name, bool allow_destroy, char *reason, size_t size)
{
	void *library = dlopen(name, RTLD_NOW);
	if (!library)
		goto failed;
#define RESOLVE(result, name, ...) if (!(ibv.name = dlsym(library, "ibv_" #name))) goto failed;
	FUNCTIONS(RESOLVE)
#define LOOK_UP(result, name, ...) ibv.name = dlsym(library, "ibv_" #name);
	OPTIONAL(LOOK_UP)
	ibv.allow_destroy = allow_destroy ? dlsym(library, "verbs_allow_disassociate_destroy") : NULL;
	return 0;
failed:
	snprintf(reason, size, "%s", dlerror());
	return -1;
}

// last_error is the errno of a call that failed, even if it did not set one.
static int last_error(void) { return errno ? errno : EIO; }

// Most calls return an errno, some providers negate it, and some return -1.
static int error_of(int result) { return result == -1 ? last_error() : result < 0 ? -result : result; }

#define RETRY(error_expression) \
	for (;;) { \
		errno = 0; \
		int error = (error_expression); \
		if (error != EINTR) \
			return error; \
	}
#define CALL(call) RETRY(error_of(call))
#define CREATE(object, call) RETRY((*(object) = (call)) ? 0 : last_error())

static int list_devices(struct vl_device ***list) { CREATE(list, ibv.get_device_list(NULL)) }
static int open_device(struct vl_device *device, struct vl_context **context) { CREATE(context, ibv.open_device(device)) }

// The library resets its flag from the environment when it first lists devices.
static int get_list(struct vl_device ***list)
{
	int error = list_devices(list);
	if (ibv.allow_destroy)
		*ibv.allow_destroy = true;
	return error;
}

vl_batch vl_list(vl_identity *into, int size)
{
	struct vl_device **list;
	vl_batch result = {.error = get_list(&list)};
	if (result.error)
		return result;
	for (; list[result.count]; result.count++) {
		if (result.count >= size)
			continue;
		struct vl_device *device = list[result.count];
		vl_identity *identity = &into[result.count];
		uint64_t guid = ibv.get_device_guid(device);
		memcpy(identity->name, device->name, sizeof identity->name);
		memcpy(identity->guid, &guid, sizeof guid);
		identity->index = ibv.get_device_index ? ibv.get_device_index(device) : -1;
	}
	ibv.free_device_list(list);
	return result;
}

int vl_open(const char *name, struct vl_context **context)
{
	struct vl_device **list, **device;
	int error = get_list(&list);
	if (error)
		return error;
	for (device = list; *device && strcmp((*device)->name, name); device++)
		;
	error = *device ? open_device(*device, context) : ENODEV;
	ibv.free_device_list(list);
	return error;
}

int vl_close(struct vl_context *context) { return error_of(ibv.close_device(context)); }
int vl_query_device(struct vl_context *context, struct vl_device_attr *attr) { CALL(ibv.query_device(context, attr)) }
int vl_query_port(struct vl_context *context, uint8_t port, struct vl_port_attr *attr) { CALL(ibv.query_port(context, port, attr)) }
int vl_alloc_pd(struct vl_context *context, struct vl_pd **pd) { CREATE(pd, ibv.alloc_pd(context)) }
int vl_dealloc_pd(struct vl_pd *pd) { CALL(ibv.dealloc_pd(pd)) }
int vl_dereg_mr(struct vl_mr *mr) { CALL(ibv.dereg_mr(mr)) }
int vl_create_channel(struct vl_context *context, struct vl_comp_channel **channel) { CREATE(channel, ibv.create_comp_channel(context)) }
int vl_destroy_channel(struct vl_comp_channel *channel) { CALL(ibv.destroy_comp_channel(channel)) }
int vl_resize_cq(struct vl_cq *cq, int size) { CALL(ibv.resize_cq(cq, size)) }
int vl_destroy_cq(struct vl_cq *cq) { CALL(ibv.destroy_cq(cq)) }
int vl_create_qp(struct vl_pd *pd, struct vl_qp_init_attr *attr, struct vl_qp **qp) { CREATE(qp, ibv.create_qp(pd, attr)) }
int vl_modify_qp(struct vl_qp *qp, struct vl_qp_attr *attr, int mask) { CALL(ibv.modify_qp(qp, attr, mask)) }
int vl_destroy_qp(struct vl_qp *qp) { CALL(ibv.destroy_qp(qp)) }

int vl_reg_mr(struct vl_pd *pd, uintptr_t addr, size_t length, int access, struct vl_mr **mr)
{
	// Only the newer call drops relaxed ordering for a kernel that would refuse it.
	if (access & VL_ACCESS_RELAXED_ORDERING && ibv.reg_mr_iova2)
		CREATE(mr, ibv.reg_mr_iova2(pd, (void *)addr, length, addr, access))
	CREATE(mr, ibv.reg_mr(pd, (void *)addr, length, access & ~VL_ACCESS_RELAXED_ORDERING))
}

struct vl_ece vl_query_ece(struct vl_qp *qp)
{
	struct vl_ece ece = {0};
	return ibv.query_ece && !ibv.query_ece(qp, &ece) ? ece : (struct vl_ece){0};
}

int vl_set_ece(struct vl_qp *qp, struct vl_ece ece)
{
	int error = ibv.set_ece ? error_of(ibv.set_ece(qp, &ece)) : 0;
	return error == EOPNOTSUPP ? 0 : error;
}

int vl_create_cq(struct vl_context *context, int size, uintptr_t key, struct vl_comp_channel *channel, int vector, struct vl_cq **cq)
{
	CREATE(cq, ibv.create_cq(context, size, (void *)key, channel, vector))
}

static int get_async(struct vl_context *context, struct vl_async_event *event) { CALL(ibv.get_async_event(context, event)) }
static int get_notification(struct vl_comp_channel *channel, struct vl_cq **cq, void **key) { CALL(ibv.get_cq_event(channel, cq, key)) }

// An event's QP or CQ cannot be freed until the event is acknowledged, so
// everything is read from it before that.
vl_event vl_next_async(struct vl_context *context)
{
	struct vl_async_event event = {0};
	vl_event result = {.error = get_async(context, &event)};
	if (result.error)
		return result;
	int kind = result.kind = event.event_type;
	if (kind == VL_EVENT_CQ_ERR)
		result.cq = ((struct vl_cq *)event.element.object)->cq_context;
	else if ((kind >= VL_EVENT_QP_FATAL && kind <= VL_EVENT_PATH_MIG_ERR) || kind == VL_EVENT_QP_LAST_WQE_REACHED)
		result.qp = ((struct vl_qp *)event.element.object)->qp_num;
	else if ((kind >= VL_EVENT_PORT_ACTIVE && kind <= VL_EVENT_SM_CHANGE) || kind == VL_EVENT_CLIENT_REREGISTER || kind == VL_EVENT_GID_CHANGE)
		result.port = event.element.port_num;
	ibv.ack_async_event(&event);
	return result;
}

vl_event vl_next_notification(uintptr_t channel)
{
	struct vl_cq *cq;
	void *key;
	int error = get_notification((struct vl_comp_channel *)channel, &cq, &key);
	if (error)
		return (vl_event){.error = error};
	ibv.ack_cq_events(cq, 1);
	return (vl_event){.cq = (uintptr_t)key};
}

static int batch_size(int left) { return left < BATCH ? left : BATCH; }

// An empty buffer gets no element, since some adapters read a length of 0 as 2 GiB.
#define CHAIN(wr, sge, request, last) \
	do { \
		*(sge) = (struct vl_sge){(request)->addr, (request)->length, (request)->lkey}; \
		(wr)->wr_id = (request)->id; \
		(wr)->next = (last) ? NULL : (wr) + 1; \
		(wr)->sg_list = (sge); \
		(wr)->num_sge = (request)->length != 0; \
	} while (0)

vl_batch vl_post_send(uintptr_t handle, const vl_send *requests, int count)
{
	struct vl_qp *qp = (struct vl_qp *)handle;
	struct vl_send_wr wrs[BATCH];
	struct vl_sge sges[BATCH];
	vl_batch result = {0};
	while (result.count < count && !result.error) {
		int n = batch_size(count - result.count);
		for (int i = 0; i < n; i++) {
			const vl_send *request = &requests[result.count + i];
			struct vl_send_wr *wr = &wrs[i];
			*wr = (struct vl_send_wr){.opcode = request->opcode, .send_flags = request->flags, .imm_data = htobe32(request->immediate)};
			CHAIN(wr, &sges[i], request, i == n - 1);
			if (request->opcode == VL_WR_ATOMIC_CMP_AND_SWP || request->opcode == VL_WR_ATOMIC_FETCH_AND_ADD) {
				wr->wr.atomic.remote_addr = request->remote_addr;
				wr->wr.atomic.compare_add = request->compare_add;
				wr->wr.atomic.swap = request->swap;
				wr->wr.atomic.rkey = request->rkey;
			} else {
				wr->wr.rdma.remote_addr = request->remote_addr;
				wr->wr.rdma.rkey = request->rkey;
			}
		}
		struct vl_send_wr *refused = wrs; // NULL if all were queued and the doorbell failed
		result.error = error_of(qp->context->ops.post_send(qp, wrs, &refused));
		// Soft-RoCE's doorbell is a write, which the kernel refuses once the process has
		// changed its user. The library's own command for it is an ioctl, which works.
		if (result.error == EACCES && !refused && ibv.cmd_post_send)
			result.error = error_of(ibv.cmd_post_send(qp, NULL, &refused));
		result.count += result.error && refused ? refused - wrs : n;
	}
	return result;
}

vl_batch vl_post_recv(uintptr_t handle, const vl_recv *requests, int count)
{
	struct vl_qp *qp = (struct vl_qp *)handle;
	struct vl_recv_wr wrs[BATCH];
	struct vl_sge sges[BATCH];
	vl_batch result = {0};
	while (result.count < count && !result.error) {
		int n = batch_size(count - result.count);
		for (int i = 0; i < n; i++)
			CHAIN(&wrs[i], &sges[i], &requests[result.count + i], i == n - 1);
		struct vl_recv_wr *refused = wrs;
		result.error = error_of(qp->context->ops.post_recv(qp, wrs, &refused));
		result.count += result.error && refused ? refused - wrs : result.error ? 0 : n;
	}
	return result;
}

vl_batch vl_poll(uintptr_t handle, vl_completion *into, int size)
{
	struct vl_cq *cq = (struct vl_cq *)handle;
	struct vl_wc wcs[BATCH];
	vl_batch result = {0};
	for (int n = BATCH; n == BATCH && result.count < size;) {
		n = cq->context->ops.poll_cq(cq, batch_size(size - result.count), wcs);
		if (n < 0 && result.count == 0)
			result.error = EIO; // providers return codes of their own here
		for (struct vl_wc *wc = wcs; wc < wcs + (n > 0 ? n : 0); wc++) {
			bool has = wc->status == VL_WC_SUCCESS && (wc->wc_flags & VL_WC_WITH_IMM); // a failure leaves the flags undefined
			into[result.count++] = (vl_completion){wc->wr_id, wc->qp_num, wc->byte_len, wc->status, wc->vendor_err, has ? be32toh(wc->imm_data) : 0, has};
		}
	}
	return result;
}

int vl_arm(uintptr_t handle)
{
	struct vl_cq *cq = (struct vl_cq *)handle;
	CALL(cq->context->ops.req_notify_cq(cq, 0))
}
