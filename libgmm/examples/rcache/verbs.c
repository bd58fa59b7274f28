// SPDX-License-Identifier: MIT
/* ibv_reg_mr() as the cache's resource. A message is an RDMA write on a loopback queue pair. */
#include <err.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdlib.h>

#include "transport.h"

#define PORT 1

static char received[MESSAGE_SIZE];
static struct ibv_mr *received_mr;
static struct ibv_qp *qp;

static int register_region(void *pd, struct gmm_registration *registration)
{
	registration->cookie =
		ibv_reg_mr(pd, registration->addr, registration->bytes, (int)registration->access);
	return registration->cookie ? 0 : -errno;
}

static void deregister_region(void *pd, const struct gmm_registration *registration)
{
	ibv_dereg_mr(registration->cookie);
}

static void *made(void *object, const char *action)
{
	if (!object)
		err(EXIT_FAILURE, "cannot %s", action);
	return object;
}

static void check(int error, const char *action)
{
	errno = error;
	if (error)
		err(EXIT_FAILURE, "cannot %s", action);
}

static struct ibv_context *open_device(const char *name)
{
	struct ibv_device **list = ibv_get_device_list(NULL), **device = list;
	struct ibv_context *context;

	while (device && *device && name && strcmp(ibv_get_device_name(*device), name) != 0)
		device++;
	if (!device || !*device)
		errx(EXIT_FAILURE, "there is no RDMA device%s%s; see \"rdma link\"",
		     name ? " " : "", name ?: "");
	context = made(ibv_open_device(*device), "open the device");
	ibv_free_device_list(list);
	return context;
}

/* On RoCE a later entry is an IP address, and the first only a link-local one. */
static uint8_t last_gid(const struct ibv_port_attr *port, union ibv_gid *gid)
{
	for (int i = port->gid_tbl_len < 256 ? port->gid_tbl_len : 256; i--;)
		if (!ibv_query_gid(qp->context, PORT, i, gid) && gid->global.interface_id)
			return i;
	errx(EXIT_FAILURE, "the device's port has no address");
}

static void connect_to_itself(void)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = PORT,
		.qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.dest_qp_num = qp->qp_num,
		.path_mtu = IBV_MTU_1024,
		.ah_attr = { .is_global = 1, .grh.hop_limit = 1, .port_num = PORT },
		.timeout = 20,
		.retry_cnt = 7
	};
	struct ibv_port_attr port;

	check(ibv_query_port(qp->context, PORT, &port), "query the port");
	attr.ah_attr.dlid = port.lid;
	attr.ah_attr.grh.sgid_index = last_gid(&port, &attr.ah_attr.grh.dgid);
	check(ibv_modify_qp(qp, &attr,
			    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
	      "initialise the queue pair");
	attr.qp_state = IBV_QPS_RTR;
	check(ibv_modify_qp(qp, &attr,
			    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
				    IBV_QP_MIN_RNR_TIMER),
	      "make the queue pair ready to receive");
	attr.qp_state = IBV_QPS_RTS;
	check(ibv_modify_qp(qp, &attr,
			    IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				    IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
	      "make the queue pair ready to send");
}

void transport_open(const char *device, struct gmm_rcache_opts *opts)
{
	struct ibv_context *context = open_device(device);
	struct ibv_pd *pd = made(ibv_alloc_pd(context), "allocate a protection domain");
	struct ibv_cq *cq = made(ibv_create_cq(context, 8, NULL, NULL, 0), "create a queue");
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .cap = { 4, 1, 1, 1 }, .qp_type = IBV_QPT_RC
	};

	qp = made(ibv_create_qp(pd, &init), "create a queue pair");
	connect_to_itself();
	received_mr = made(ibv_reg_mr(pd, received, MESSAGE_SIZE,
				      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE),
			   "register the receiver's buffer");
	opts->reg = register_region;
	opts->dereg = deregister_region;
	opts->arg = pd;
}

const char *transport_send(const char *message, const struct gmm_registration *registration)
{
	const struct ibv_mr *mr = registration->cookie;
	struct ibv_sge sge = { (uintptr_t)message, MESSAGE_SIZE, mr->lkey };
	struct ibv_send_wr *bad, wr = { .sg_list = &sge,
					.num_sge = 1,
					.opcode = IBV_WR_RDMA_WRITE,
					.send_flags = IBV_SEND_SIGNALED,
					.wr.rdma = { (uintptr_t)received, received_mr->rkey } };
	struct ibv_wc wc = { .status = IBV_WC_GENERAL_ERR };

	check(ibv_post_send(qp, &wr, &bad), "post a write");
	while (!ibv_poll_cq(qp->send_cq, 1, &wc))
		sched_yield();
	if (wc.status != IBV_WC_SUCCESS)
		errx(EXIT_FAILURE, "the write failed: %s", ibv_wc_status_str(wc.status));
	return received;
}
