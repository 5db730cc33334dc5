// A stand-in for libibverbs, with the habits of providers that need hardware. It
// lists one device, whose name says whether it would free a removed one's objects.
#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "../abi.h"

bool verbs_allow_disassociate_destroy;

static struct vl_device device;
static struct vl_device *list[] = {&device, NULL};

struct vl_device **ibv_get_device_list(int *count)
{
	static bool initialized;
	if (!initialized) // rdma-core reads the environment at its first call
		verbs_allow_disassociate_destroy = false;
	initialized = true;
	strcpy(device.name, verbs_allow_disassociate_destroy ? "frees" : "leaks");
	return list;
}

// A real provider would crash where this poll fails.
static atomic_bool ring_freed, destroying_qp;
static int poll_cq(struct vl_cq *cq, int count, struct vl_wc *into) { return ring_freed || destroying_qp ? -1 : 0; }

static struct vl_context context = {.ops.poll_cq = poll_cq};
static struct vl_comp_channel channel;
static struct vl_cq cq = {.context = &context};
static struct vl_qp qp = {.context = &context};
static struct vl_mr mr;

void *ibv_open_device(void) { return context.async_fd = eventfd(0, EFD_CLOEXEC), &context; }
int ibv_close_device(void) { return close(context.async_fd); }
void *ibv_create_comp_channel(void) { return channel.fd = eventfd(0, EFD_CLOEXEC), &channel; }
int ibv_destroy_comp_channel(void) { return close(channel.fd); }
int ibv_query_device(void *context, struct vl_device_attr *attr) { return attr->max_qp_wr = 1, 0; }
void *ibv_alloc_pd(void) { return &context; }
void *ibv_create_qp(void) { return &qp; }

// As bnxt_re, it reports twice the size, and frees the ring when a resize is refused.
void *ibv_create_cq(void *context, int size) { return cq.cqe = 2 * size, &cq; }
int ibv_resize_cq(void) { return ring_freed = true, ENOMEM; }

// As erdma, it takes no lock against polls.
int ibv_destroy_qp(void)
{
	destroying_qp = true;
	usleep(20000);
	destroying_qp = false;
	return 0;
}

// The key tells the test the access flags. Only the newer call knows optional ones.
void *ibv_reg_mr_iova2(void *pd, void *addr, size_t length, uint64_t iova, unsigned access) { return mr.rkey = access, &mr; }
void *ibv_reg_mr(void *pd, void *addr, size_t length, int access)
{
	return access & VL_ACCESS_RELAXED_ORDERING ? errno = EINVAL, NULL : ibv_reg_mr_iova2(pd, addr, length, 0, access);
}

// As mlx5, it refuses another vendor's options.
static struct vl_ece ece = {.vendor_id = 0x15b3, .options = 3};
int ibv_query_ece(void *qp, struct vl_ece *into) { return *into = ece, 0; }
int ibv_set_ece(void *qp, struct vl_ece *from) { return from->vendor_id == ece.vendor_id ? ece = *from, 0 : EINVAL; }

#define SUCCEEDS(name) int64_t ibv_##name(void) { return 0; }
SUCCEEDS(free_device_list) SUCCEEDS(get_device_guid) SUCCEEDS(query_port) SUCCEEDS(get_async_event)
SUCCEEDS(ack_async_event) SUCCEEDS(dealloc_pd) SUCCEEDS(dereg_mr) SUCCEEDS(destroy_cq)
SUCCEEDS(get_cq_event) SUCCEEDS(ack_cq_events) SUCCEEDS(modify_qp)
