// SPDX-License-Identifier: GPL-2.0
/* The example's engine on the driver API, since the CUDA runtime refuses the double. */
#include <stdexcept>
#include <string>
#include <vector>

#include <cuda.h>

#include "examples/cublas/engine.h"
#include "gemm.h"

extern "C" const char kernels_image[];

#define CALL(function, ...)                                                                    \
	do {                                                                                   \
		if (CUresult result = function(__VA_ARGS__))                                   \
			throw std::runtime_error(#function " returned " + std::to_string(result)); \
	} while (0)

class DriverEngine : public Engine
{
      public:
	explicit DriverEngine(const Buffers &buffers) : b(buffers)
	{
		CUcontext context;

		CALL(cuDevicePrimaryCtxRetain, &context, 0);
		CALL(cuCtxSetCurrent, context);
		CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
		CALL(cuModuleLoadData, &module, kernels_image);
	}

	~DriverEngine() override
	{
		for (CUgraph graph : graphs)
			cuGraphDestroy(graph);
		cuModuleUnload(module);
		cuStreamDestroy(stream);
		cuDevicePrimaryCtxRelease(0);
	}

	void *capture(int batch, const float *x, float *y) override
	{
		step(batch, x, y);
		CALL(cuStreamSynchronize, stream);
		CALL(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
		step(batch, x, y);
		CALL(cuStreamEndCapture, stream, &graphs.emplace_back());
		return graphs.back();
	}

      private:
	template <class... Args> void launch(const char *name, int threads, Args... args)
	{
		void *params[] = { &args... };
		CUfunction function;

		CALL(cuModuleGetFunction, &function, module, name);
		CALL(cuLaunchKernel, function, threads / 100 + 1, 1, 1, 100, 1, 1, 0, stream,
		     params, nullptr);
	}

	void step(int batch, const float *x, float *y)
	{
		CALL(cuMemcpyDtoDAsync, (CUdeviceptr)b.hidden, (CUdeviceptr)x,
		     sizeof(float) * batch * WIDTH, stream);
		for (int layer = 0; layer < LAYERS; layer++) {
			launch("plain_gemm", batch * WIDTH,
			       gemm{ batch, WIDTH, b.weights[layer], b.hidden, b.product,
				     static_cast<float *>(b.workspace) });
			launch("add_activation", batch * WIDTH, b.hidden, b.product,
			       b.biases[layer], batch, WIDTH);
		}
		launch("mix_state", WIDTH, y, b.state, b.hidden, batch, WIDTH);
	}

	const Buffers b;
	CUstream stream;
	CUmodule module;
	std::vector<CUgraph> graphs;
};

std::unique_ptr<Engine> make_engine(const Buffers &buffers)
{
	return std::make_unique<DriverEngine>(buffers);
}
