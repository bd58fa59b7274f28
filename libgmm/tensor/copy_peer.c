// SPDX-License-Identifier: MIT
/*
 * gmm_copy_peer(). Another context's storage is adopted for the length of the call, so the copy
 * holds it and changes its version as any operation on such an adoption does.
 */
#include <string.h>

#include "adopt/region.h"
#include "alloc/alloc.h"
#include "context/peers.h"
#include "storage/id.h"
#include "stream/stream.h"
#include "tensor/ops.h"
#include "tensor/tensor.h"

struct peer_operand {
	struct gmm *peer; /* a reference, or NULL if it is the stream's context's */
	struct storage *storage; /* held */
	struct device *gpu; /* NULL in host memory */
	gmm_id adopted;
};

static int hold_operand(struct gmm *gmm, gmm_id id, struct peer_operand *operand)
{
	const struct storage *slot = id_slot(id);
	struct gmm *owner;
	int ret;

	if (slot && id_is_foreign(gmm, id))
		for_each_peer(operand->peer, gmm)
			if (operand->peer == load_relaxed(&slot->gmm))
				break;
	owner = operand->peer ?: gmm;
	ret = storage_get(owner, id, &operand->storage);
	if (!ret && storage_memory(operand->storage) == MEMORY_DEVICE)
		operand->gpu = owner->device;
	return ret;
}

static bool is_on_peer(const struct gmm *gmm, const struct peer_operand *operand)
{
	return operand->gpu && strcmp(operand->gpu->name, gmm->device->name) != 0;
}

/* The other side of a copy with another GPU must be on the stream's. */
static int enable_access(struct gmm *gmm, const struct peer_operand *far,
			 const struct peer_operand *near)
{
	struct storage *owner = storage_owner(far->storage);

	if (!near->gpu || is_on_peer(gmm, near))
		return fail(
			-EXDEV,
			"%s is on %s, and neither tensor is on the stream's %s; use a stream of %s",
			name_of(far->peer, far->storage->id), far->gpu->name, gmm->device->name,
			far->gpu->name);
	/* Peer access to a mapping would include writes. The driver stages the copy instead. */
	if (owner->backing->owned && storage_is_readonly(owner))
		return 0;
	gmm->device->memory->enable_peer(gmm->device, far->gpu, far->storage->addr,
					 far->storage->size,
					 owner->backing->owned && far->gpu->granule);
	return 0;
}

static int prepare(struct gmm_stream *stream, struct peer_operand operands[2],
		   struct gmm_tensor tensors[2], struct op_request *request)
{
	struct gmm *gmm = stream->gmm;
	bool capturing;
	int ret = stream_state(stream, &capturing);

	if (!ret && capturing)
		return fail(-EBUSY, "a graph cannot use another context's ids");
	for (int i = 0; i < 2 && !ret; i++)
		ret = hold_operand(gmm, tensors[i].id, &operands[i]);
	for (int i = 0; i < 2 && !ret; i++) {
		const bool on_peer = is_on_peer(gmm, &operands[i]);

		if (on_peer) {
			ret = enable_access(gmm, &operands[i], &operands[!i]);
			request->peer = (struct peer_copy){ operands[0].gpu, operands[1].gpu };
		}
		if (!ret && operands[i].peer && operands[i].storage->size)
			ret = adopt_for_copy(gmm, operands[i].storage, on_peer,
					     &operands[i].adopted);
		tensors[i].id = operands[i].adopted ?: tensors[i].id;
	}
	return ret;
}

int gmm_copy_peer(struct gmm_stream *stream, const struct gmm_tensor *dst,
		  const struct gmm_tensor *src)
{
	struct gmm_tensor tensors[2];
	struct op_request request = { OP_COPY, tensors, 2, .must_run = true };
	struct peer_operand operands[2] = {};
	int ret = stream_check(stream);

	if (ret || !dst || !src)
		return ret ?: gmm_copy(stream, dst, src);
	tensors[0] = *dst;
	tensors[1] = *src;
	ret = prepare(stream, operands, tensors, &request);
	if (ret || gmm_tensor_count(dst) || !tensor_same_shape(dst, src))
		ret = tensor_op_queue(stream, &request, ret);

	for (int i = 0; i < 2; i++) {
		if (operands[i].adopted)
			alloc_free_after_copy(stream->gmm, operands[i].adopted);
		if (operands[i].storage)
			storage_put(operands[i].storage);
		peers_put(operands[i].peer);
	}
	return ret;
}
