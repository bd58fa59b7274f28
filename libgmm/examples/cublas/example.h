/* SPDX-License-Identifier: MIT */
#ifndef CUBLAS_EXAMPLE_H
#define CUBLAS_EXAMPLE_H

#include <stdexcept>
#include <string>
#include <vector>

#include <libgmm.h>

#include "engine.h"

constexpr int BATCHES[] = { 1, 8, MAX_BATCH };
/* Each process launches each graph this often, in turn. */
constexpr int ROUNDS = 2;
constexpr float FIRST_STATE = 0.25f;

using Floats = std::vector<float>;

inline void check(int ret)
{
	if (ret)
		throw std::runtime_error(gmm_last_error());
}

/* Closing a context releases its arenas, storage, streams and graphs. */
using Context = std::unique_ptr<gmm, decltype(&gmm_close)>;

inline Context open_context(const char *device)
{
	gmm_opts opts{ sizeof opts };
	gmm *context;

	opts.device = device;
	check(gmm_open(&opts, &context));
	return Context(context, gmm_close);
}

/* A struct gmm_list that grows, and owns its names. */
class List
{
      public:
	void add(const std::string &name, const gmm_tensor &tensor)
	{
		strings.push_back(name);
		tensors.push_back(tensor);
	}

	/* Valid until the next call. */
	gmm_list get()
	{
		names.clear();
		for (const std::string &name : strings)
			names.push_back(name.c_str());
		return { tensors.size(), tensors.data(), names.data() };
	}

      private:
	std::vector<std::string> strings;
	std::vector<const char *> names;
	std::vector<gmm_tensor> tensors;
};

inline float *floats_of(gmm *context, const gmm_tensor &tensor)
{
	void *storage;

	check(gmm_address(context, tensor.id, &storage));
	return reinterpret_cast<float *>(static_cast<char *>(storage) + tensor.offset);
}

/* model.cpp: the synthetic model, on the CPU. */
std::string layer_name(int layer, const char *part);
gmm_tensor host_tensor(gmm *context, const std::vector<int64_t> &shape, const Floats &values);
void write_model(const std::string &path);
Floats input_for(int round, int batch);
/* Returns the outputs of all rounds and batch sizes, concatenated. */
Floats expected_outputs();

/* server.cpp */
enum class Start {
	CAPTURE,
	CAPTURE_AND_SAVE,
	LOAD
};

struct Served {
	bool loaded; /* or else captured */
	double seconds; /* from an open device until each graph has run once */
	Floats outputs;
};

Served serve(Start start, const std::string &model, const std::string &graphs);

#endif /* CUBLAS_EXAMPLE_H */
