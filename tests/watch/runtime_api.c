// SPDX-License-Identifier: GPL-2.0
#include <cuda_runtime_api.h>

#include "api.h"

static cudaStream_t stream;
static cudaGraphExec_t executable;

int api_open(void **device, size_t size)
{
	return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) ?:
									   cudaMalloc(device, size);
}

int api_register(void *host, size_t size)
{
	return cudaHostRegister(host, size, cudaHostRegisterDefault);
}

int api_unregister(void *host)
{
	return cudaHostUnregister(host);
}

int api_alloc_host(void **host, size_t size)
{
	return cudaMallocHost(host, size);
}

int api_free_host(void *host)
{
	return cudaFreeHost(host);
}

int api_upload(void *device, const void *host, size_t size)
{
	return cudaMemcpyAsync(device, host, size, cudaMemcpyDefault, stream) ?:
		       cudaStreamSynchronize(stream);
}

int api_download(void *host, void *device, size_t size)
{
	return cudaMemcpy(host, device, size, cudaMemcpyDeviceToHost);
}

int api_capture(void *device, const void *host, size_t size)
{
	cudaGraph_t graph;

	return cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)		   ?:
		       cudaMemcpyAsync(device, host, size, cudaMemcpyHostToDevice, stream) ?:
		       cudaStreamEndCapture(stream, &graph)				   ?:
		       cudaGraphInstantiateWithFlags(&executable, graph, 0)		   ?:
		       cudaGraphDestroy(graph);
}

int api_launch(void)
{
	return cudaGraphLaunch(executable, stream) ?: cudaStreamSynchronize(stream);
}
