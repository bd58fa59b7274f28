// SPDX-License-Identifier: MIT
/* All of the example that uses the CUDA runtime and cuBLAS. It knows nothing of gmm. */
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include "engine.h"
#include "kernels.cuh"

namespace
{

constexpr int THREADS = 128;

void check(cudaError_t error, const char *what)
{
	if (error != cudaSuccess)
		throw std::runtime_error(std::string(what) + ": " + cudaGetErrorString(error));
}

void check(cublasStatus_t status, const char *what)
{
	if (status != CUBLAS_STATUS_SUCCESS)
		throw std::runtime_error(std::string(what) + ": " + cublasGetStatusString(status));
}

#define CALL(function, ...) check(function(__VA_ARGS__), #function)

int blocks_for(int threads)
{
	return (threads + THREADS - 1) / THREADS;
}

struct Destroy {
	void operator()(cudaStream_t stream) const
	{
		cudaStreamDestroy(stream);
	}
	void operator()(cublasHandle_t handle) const
	{
		cublasDestroy(handle);
	}
	void operator()(cudaGraph_t graph) const
	{
		cudaGraphDestroy(graph);
	}
};

template <class Handle> using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

class CublasEngine : public Engine
{
      public:
	explicit CublasEngine(const Buffers &buffers) : b(buffers)
	{
		cudaStream_t new_stream;
		cublasHandle_t new_handle;

		CALL(cudaSetDevice, 0);
		CALL(cudaStreamCreateWithFlags, &new_stream, cudaStreamNonBlocking);
		stream.reset(new_stream);
		CALL(cublasCreate, &new_handle);
		blas.reset(new_handle);
		/*
		 * In this order, since setting the stream resets the workspace. Without one of
		 * ours a capture gains allocation nodes, which no file can hold.
		 */
		CALL(cublasSetStream, blas.get(), stream.get());
		CALL(cublasSetWorkspace, blas.get(), b.workspace, WORKSPACE_BYTES);
	}

	void *capture(int batch, const float *x, float *y) override
	{
		cudaGraph_t graph;

		/* Kernels are loaded at their first use, which a capture may not allow. */
		step(batch, x, y);
		CALL(cudaStreamSynchronize, stream.get());

		CALL(cudaStreamBeginCapture, stream.get(), cudaStreamCaptureModeThreadLocal);
		try {
			step(batch, x, y);
		} catch (...) {
			if (cudaStreamEndCapture(stream.get(), &graph) == cudaSuccess)
				cudaGraphDestroy(graph);
			throw;
		}
		CALL(cudaStreamEndCapture, stream.get(), &graph);
		graphs.emplace_back(graph);
		return graph;
	}

      private:
	void step(int batch, const float *x, float *y)
	{
		const float one = 1, zero = 0;

		CALL(cudaMemcpyAsync, b.hidden, x, sizeof(float) * batch * WIDTH,
		     cudaMemcpyDeviceToDevice, stream.get());
		for (int layer = 0; layer < LAYERS; layer++) {
			/* cuBLAS is column-major, so it sees each matrix transposed. */
			CALL(cublasSgemm, blas.get(), CUBLAS_OP_T, CUBLAS_OP_N, WIDTH, batch, WIDTH,
			     &one, b.weights[layer], WIDTH, b.hidden, WIDTH, &zero, b.product,
			     WIDTH);
			add_activation<<<blocks_for(batch * WIDTH), THREADS, 0, stream.get()>>>(
				b.hidden, b.product, b.biases[layer], batch, WIDTH);
			check(cudaGetLastError(), "add_activation");
		}
		mix_state<<<blocks_for(WIDTH), THREADS, 0, stream.get()>>>(y, b.state, b.hidden,
									   batch, WIDTH);
		check(cudaGetLastError(), "mix_state");
	}

	const Buffers b;
	Owned<cudaStream_t> stream;
	Owned<cublasHandle_t> blas;
	std::vector<Owned<cudaGraph_t>> graphs;
};

} // namespace

std::unique_ptr<Engine> make_engine(const Buffers &buffers)
{
	return std::make_unique<CublasEngine>(buffers);
}
