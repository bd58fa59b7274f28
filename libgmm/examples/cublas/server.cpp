// SPDX-License-Identifier: MIT
/* What gmm adds to a server: it loads its graphs if it can, and otherwise captures them. */
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>

#include "example.h"

namespace
{

std::string graph_name(int batch)
{
	return "batch" + std::to_string(batch);
}

/* The memory that a binding was captured with. */
gmm_tensor slot_of(gmm_graph *graph, const char *name)
{
	gmm_binding binding{ sizeof binding };

	for (size_t i = 0;; i++) {
		check(gmm_graph_binding(graph, i, &binding));
		if (!strcmp(binding.name, name))
			return binding.slot;
	}
}

class Server
{
      public:
	Server()
	{
		check(gmm_stream_create(context.get(), nullptr, &stream));
	}

	/* Returns false if the file is valid, but unusable in this process or on this GPU. */
	bool load(const std::string &model, const std::string &path)
	{
		gmm_graph_load_opts opts{ sizeof opts };
		gmm_checkpoint *weights;
		gmm_graphs *loaded;

		check(gmm_checkpoint_open(model.c_str(), &weights));
		opts.flags = GMM_GRAPH_LOAD_TEST;
		opts.weights = weights;
		int ret = gmm_graphs_load(context.get(), path.c_str(), &opts, &loaded);
		gmm_checkpoint_close(weights);
		if (ret == -EADDRNOTAVAIL || ret == -EXDEV) {
			fprintf(stderr, "cublas: %s\ncublas: capturing instead\n",
				gmm_last_error());
			return false;
		}
		check(ret);

		for (size_t i = 0; i < loaded->count; i++) {
			gmm_tensor slot = slot_of(loaded->graphs[i], "x");
			const char *name = "x";
			gmm_list input{ 1, &slot, &name };

			check(gmm_graph_bind(loaded->graphs[i], &input, nullptr));
			graphs.push_back(loaded->graphs[i]);
			names.push_back(loaded->names[i]);
		}
		return true;
	}

	void capture(const std::string &model)
	{
		check(gmm_arena_create(context.get(), nullptr, &arena));
		Buffers buffers = load_weights(model);
		gmm_tensor state = allocate("state", 1);

		add_shared("state", state, GMM_ROLE_STATE);
		buffers.state = address(state);
		buffers.hidden = address(allocate("hidden", MAX_BATCH, GMM_ALLOC_SCRATCH));
		buffers.product = address(allocate("product", MAX_BATCH, GMM_ALLOC_SCRATCH));
		buffers.workspace = address(allocate("cuBLAS's workspace",
						     WORKSPACE_BYTES / (WIDTH * sizeof(float)),
						     GMM_ALLOC_SCRATCH));
		engine = make_engine(buffers);
		for (int batch : BATCHES) {
			capture_one(batch);
			/* The warm-up has changed the state. */
			check(gmm_fill(stream, &state, &FIRST_STATE));
		}
		check(gmm_stream_sync(stream));
	}

	void save(const std::string &path)
	{
		gmm_graph_save_opts opts{ sizeof opts };
		std::vector<const char *> texts;
		uint32_t caveats;

		for (const std::string &name : names)
			texts.push_back(name.c_str());
		gmm_graphs all{ graphs.size(), graphs.data(), texts.data() };

		opts.flags = GMM_GRAPH_SAVE_TEST;
		opts.caveats = &caveats;
		check(gmm_graphs_save(&all, path.c_str(), &opts));
		if (caveats & GMM_GRAPH_SAVED_GLOBALS)
			fputs("cublas: a kernel's image has variables, which a load resets\n",
			      stderr);
	}

	Floats run(int batch, const Floats &input)
	{
		gmm_graph *graph = find(graph_name(batch));
		gmm_tensor x = slot_of(graph, "x"), y = slot_of(graph, "y");
		gmm_tensor stage = host_tensor(context.get(), { batch, WIDTH }, input);

		check(gmm_copy(stream, &x, &stage));
		check(gmm_graph_launch(graph, stream));
		check(gmm_copy(stream, &stage, &y));
		check(gmm_stream_sync(stream));

		Floats output(address(stage), address(stage) + input.size());
		check(gmm_free(context.get(), stage.id));
		return output;
	}

      private:
	float *address(const gmm_tensor &tensor)
	{
		return floats_of(context.get(), tensor);
	}

	gmm_graph *find(const std::string &name)
	{
		for (size_t i = 0; i < graphs.size(); i++)
			if (names[i] == name)
				return graphs[i];
		throw std::runtime_error("there is no graph \"" + name + "\"");
	}

	gmm_tensor allocate(const char *label, int64_t rows, uint32_t flags = 0)
	{
		const int64_t shape[] = { rows, WIDTH };
		gmm_alloc_opts opts{ sizeof opts };
		gmm_tensor tensor;

		opts.label = label;
		opts.place = GMM_DEVICE;
		opts.flags = flags;
		opts.arena = arena;
		check(gmm_tensor_alloc(context.get(), GMM_F32, 2, shape, &opts, &tensor));
		return tensor;
	}

	void add_shared(const std::string &name, const gmm_tensor &tensor, gmm_role role)
	{
		shared.add(name, tensor);
		shared_roles.push_back(role);
	}

	const float *add_weight(const gmm_list &model, const std::string &name, uint64_t count)
	{
		const gmm_tensor *weight = gmm_list_find(&model, name.c_str());

		if (!weight || weight->dtype != GMM_F32 || gmm_tensor_count(weight) != count)
			throw std::runtime_error("the model has no \"" + name + "\" of " +
						 std::to_string(count) + " floats");
		add_shared(name, *weight, GMM_ROLE_WEIGHT);
		return address(*weight);
	}

	Buffers load_weights(const std::string &path)
	{
		gmm_load_opts opts{ sizeof opts };
		Buffers buffers{};
		gmm_list *list;

		opts.place = GMM_DEVICE;
		opts.arena = arena;
		check(gmm_load(context.get(), path.c_str(), &opts, &list));
		/* Releases only the list, and keeps the storage. */
		auto release = [](gmm_list *loaded) {
			for (size_t i = 0; i < loaded->count; i++)
				loaded->tensors[i].id = 0;
			gmm_list_release(loaded);
		};
		std::unique_ptr<gmm_list, decltype(release)> model(list, release);

		for (int i = 0; i < LAYERS; i++) {
			buffers.weights[i] =
				add_weight(*model, layer_name(i, "weight"), WIDTH * WIDTH);
			buffers.biases[i] = add_weight(*model, layer_name(i, "bias"), WIDTH);
		}
		return buffers;
	}

	void capture_one(int batch)
	{
		const gmm_tensor x = allocate("x", batch), y = allocate("y", batch);
		const gmm_tensor sample =
			host_tensor(context.get(), { batch, WIDTH }, input_for(0, batch));
		gmm_import_opts opts{ sizeof opts };
		std::vector<uint32_t> roles = shared_roles;
		List bindings = shared;
		gmm_graph *graph;

		/* For the warm-up, and for the file's test. The engine has a stream of its own. */
		check(gmm_copy(stream, &x, &sample));
		check(gmm_stream_sync(stream));
		check(gmm_free(context.get(), sample.id));
		void *captured = engine->capture(batch, address(x), address(y));

		bindings.add("x", x);
		bindings.add("y", y);
		roles.insert(roles.end(), { GMM_ROLE_INPUT, GMM_ROLE_OUTPUT });
		opts.roles = roles.data();
		gmm_list list = bindings.get();
		check(gmm_graph_import(context.get(), captured, &list, &opts, &graph));
		graphs.push_back(graph);
		names.push_back(graph_name(batch));
	}

	std::unique_ptr<Engine> engine; /* first, so that it is destroyed last */
	Context context = open_context("cuda:0");
	gmm_stream *stream = nullptr;
	gmm_arena *arena = nullptr;
	List shared; /* the bindings that all graphs have */
	std::vector<uint32_t> shared_roles;
	std::vector<gmm_graph *> graphs;
	std::vector<std::string> names;
};

} // namespace

Served serve(Start start, const std::string &model, const std::string &graphs)
{
	using Clock = std::chrono::steady_clock;
	Server server;
	Served served{};
	const Clock::time_point begin = Clock::now();

	served.loaded = start == Start::LOAD && server.load(model, graphs);
	if (!served.loaded)
		server.capture(model);
	if (start == Start::CAPTURE_AND_SAVE)
		server.save(graphs);

	for (int round = 0; round < ROUNDS; round++) {
		for (int batch : BATCHES) {
			Floats output = server.run(batch, input_for(round, batch));

			served.outputs.insert(served.outputs.end(), output.begin(), output.end());
		}
		if (!round)
			served.seconds =
				std::chrono::duration<double>(Clock::now() - begin).count();
	}
	return served;
}
