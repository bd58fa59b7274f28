/* SPDX-License-Identifier: MIT */
/* The model, as a program without gmm would have it: pointers in, a CUDA graph out. */
#ifndef CUBLAS_ENGINE_H
#define CUBLAS_ENGINE_H

#include <cstddef>
#include <memory>

constexpr int WIDTH = 256, LAYERS = 12, MAX_BATCH = 32;
/* What NVIDIA recommends from Hopper on. */
constexpr size_t WORKSPACE_BYTES = 32 << 20;

/* The device memory that the graphs of all batch sizes share. */
struct Buffers {
	const float *weights[LAYERS]; /* [WIDTH, WIDTH], with a row for each output */
	const float *biases[LAYERS]; /* [WIDTH] */
	float *state; /* [WIDTH] */
	float *hidden, *product; /* [MAX_BATCH, WIDTH] */
	void *workspace;
};

/* An engine must outlive the graphs that are imported from its captures. Failures are thrown. */
class Engine
{
      public:
	virtual ~Engine() = default;
	/* Runs one step from @x to @y and waits, then captures one. The engine owns the CUgraph. */
	virtual void *capture(int batch, const float *x, float *y) = 0;
};

std::unique_ptr<Engine> make_engine(const Buffers &buffers);

#endif /* CUBLAS_ENGINE_H */
