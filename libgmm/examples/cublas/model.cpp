// SPDX-License-Identifier: MIT
/* Generates the weights and the inputs, and computes the graphs' expected outputs on the CPU. */
#include <algorithm>
#include <random>

#include "example.h"

static Floats noise(unsigned int seed, int count, float scale)
{
	std::mt19937 engine(seed);
	std::uniform_real_distribution<float> between(-scale, scale);
	Floats values(count);

	for (float &value : values)
		value = between(engine);
	return values;
}

static Floats weight_of(int layer)
{
	return noise(2 * layer, WIDTH * WIDTH, 0.05f);
}

static Floats bias_of(int layer)
{
	return noise(2 * layer + 1, WIDTH, 0.5f);
}

Floats input_for(int round, int batch)
{
	return noise(1000 * batch + round, batch * WIDTH, 1);
}

std::string layer_name(int layer, const char *part)
{
	return "layers." + std::to_string(layer) + "." + part;
}

gmm_tensor host_tensor(gmm *context, const std::vector<int64_t> &shape, const Floats &values)
{
	gmm_tensor tensor;

	check(gmm_tensor_alloc(context, GMM_F32, shape.size(), shape.data(), nullptr, &tensor));
	std::copy(values.begin(), values.end(), floats_of(context, tensor));
	return tensor;
}

void write_model(const std::string &path)
{
	Context context = open_context("host");
	List model;

	for (int layer = 0; layer < LAYERS; layer++) {
		model.add(layer_name(layer, "weight"),
			  host_tensor(context.get(), { WIDTH, WIDTH }, weight_of(layer)));
		model.add(layer_name(layer, "bias"),
			  host_tensor(context.get(), { WIDTH }, bias_of(layer)));
	}
	gmm_list list = model.get();
	check(gmm_save(context.get(), path.c_str(), &list, nullptr));
}

static void apply_layer(int layer, Floats &rows)
{
	const Floats weight = weight_of(layer), bias = bias_of(layer), before = rows;

	for (size_t i = 0; i < rows.size(); i++) {
		const float *row = &before[i - i % WIDTH], *factors = &weight[i % WIDTH * WIDTH];
		double v = bias[i % WIDTH];

		for (int k = 0; k < WIDTH; k++)
			v += double{ row[k] } * factors[k];
		rows[i] += v / (1 + v * v);
	}
}

Floats expected_outputs()
{
	Floats state(WIDTH, FIRST_STATE), outputs;

	for (int round = 0; round < ROUNDS; round++) {
		for (int batch : BATCHES) {
			Floats rows = input_for(round, batch);

			for (int layer = 0; layer < LAYERS; layer++)
				apply_layer(layer, rows);
			for (size_t i = 0; i < rows.size(); i++)
				rows[i] += state[i % WIDTH];
			for (int i = 0; i < WIDTH; i++)
				state[i] = rows[i] / 2;
			outputs.insert(outputs.end(), rows.begin(), rows.end());
		}
	}
	return outputs;
}
