// SPDX-License-Identifier: MIT
/* Runs under "gmm watch", and prints the nanoseconds of a copy call with and without it, for track.py. */
#include <cuda.h>
#include <dlfcn.h>

#include "rounds.h"
#include "track.h"

#define COPIES 10000000
#define PINS 1000
#define PIN_SIZE 4096

static char buffers[PINS][PIN_SIZE];

static double time_copies(typeof(cuMemcpyHtoDAsync) *copy)
{
	double start = now();
	CUresult failed = 0;

	for (int i = 0; i < COPIES; i++)
		failed |= copy(0, buffers[i % PINS], PIN_SIZE, NULL);
	need(!failed, "a copy was refused");
	return (now() - start) / COPIES;
}

int main(void)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW);
	void *direct = dlsym(driver, "null_call"), *found = dlsym(driver, "cuMemcpyHtoDAsync_v2");
	double plain[ROUNDS], linked[ROUNDS], looked_up[ROUNDS];

	for (int i = 0; i < PINS; i++)
		need(!cuMemHostRegister(buffers[i], PIN_SIZE, 0), "no registration");
	need(direct && found != direct && fake_module_ioctls >= PINS, "the pins are not tracked");
	for (int i = 0; i < ROUNDS; i++) {
		plain[i] = time_copies(direct);
		linked[i] = time_copies(cuMemcpyHtoDAsync);
		looked_up[i] = time_copies(found);
	}
	print_rounds("{", "plain", plain);
	print_rounds(", ", "linked", linked);
	print_rounds(", ", "looked up", looked_up);
	puts("}");
	return 0;
}
