// SPDX-License-Identifier: GPL-2.0
/* Peer access, and copies between contexts. Enabling it makes no difference to a kernel. */
#include "memory.h"
#include "work.h"

CUresult cuDeviceCanAccessPeer(int *canAccessPeer, CUdevice dev, CUdevice peerDev)
{
	return CALL(NEED_INIT, device_check(dev)	     ?:
				       device_check(peerDev) ?:
				       PUT(canAccessPeer, config.peer_access && dev != peerDev));
}

static CUresult enable(CUcontext context, CUcontext peer, unsigned int flags)
{
	if (flags || peer == context)
		return CUDA_ERROR_INVALID_VALUE;
	if (!config.peer_access)
		return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
	if (context->peers[peer->device] == peer->id)
		return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
	context->peers[peer->device] = peer->id;
	return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned int Flags)
{
	return CALL(NEED_CONTEXT,
		    context_check(peerContext) ?: enable(context_current(), peerContext, Flags));
}

/* Access for a context covers only cuMemAlloc()'s memory; a mapping has its own. */
static bool is_direct(CUdeviceptr address, size_t size, CUcontext owner, bool written)
{
	CUcontext context = context_current();

	if (region_at(address)->context)
		return owner == context || context->peers[owner->device] == owner->id;
	return memory_allows(address, size, context->device, written);
}

static CUresult check_owner(CUdeviceptr address, CUcontext context)
{
	const struct region *region = region_at(address);

	return context_check(context) ?:
		       region && region->block->device == context->device ?
		       CUDA_SUCCESS :
		       CUDA_ERROR_INVALID_VALUE;
}

static CUresult copy_peer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
			  CUcontext from_context, size_t size, CUstream stream)
{
	CUresult result = check_owner(to, to_context) ?: check_owner(from, from_context);

	if (result)
		return result;
	counters.peer_copies +=
		is_direct(to, size, to_context, true) && is_direct(from, size, from_context, false);
	return copy_on_device(to, from, size, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dstDevice, CUcontext dstContext, CUdeviceptr srcDevice,
			   CUcontext srcContext, size_t ByteCount, CUstream hStream)
{
	return CALL(NEED_CONTEXT,
		    copy_peer(dstDevice, dstContext, srcDevice, srcContext, ByteCount, hStream));
}
