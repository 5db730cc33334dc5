// A stand-in for libibverbs, for behaviour that Soft-RoCE does not have. It
// lists one device, whose name tells the test what the library has seen.
#include <stdbool.h>
#include <string.h>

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

#define SUCCEEDS(name) int64_t ibv_##name(void) { return 0; }
SUCCEEDS(free_device_list) SUCCEEDS(get_device_guid) SUCCEEDS(open_device) SUCCEEDS(close_device)
SUCCEEDS(query_device) SUCCEEDS(query_port) SUCCEEDS(get_async_event) SUCCEEDS(ack_async_event)
SUCCEEDS(alloc_pd) SUCCEEDS(dealloc_pd) SUCCEEDS(reg_mr) SUCCEEDS(dereg_mr)
SUCCEEDS(create_comp_channel) SUCCEEDS(destroy_comp_channel) SUCCEEDS(create_cq) SUCCEEDS(resize_cq)
SUCCEEDS(destroy_cq) SUCCEEDS(get_cq_event) SUCCEEDS(ack_cq_events)
SUCCEEDS(create_qp) SUCCEEDS(modify_qp) SUCCEEDS(destroy_qp)
