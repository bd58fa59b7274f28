// SPDX-License-Identifier: GPL-2.0
/* Packs a call into the kernel's arguments, and runs it from there. */
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <charconv>

#include "call.h"

using c10::IValue;
using c10::ivalue::Tuple;

/*
 * An emulated kernel runs on whichever thread waits, under the double's lock. It must not see that
 * thread's dispatch modes, which would take the GIL, nor its autocast or inference mode.
 */
static const at::ThreadLocalState *const initial_state = new at::ThreadLocalState;

bool empty_kernels;

enum {
	CONJ = 1,
	NEG = 2,
	WRAPPED_NUMBER = 4
};

/* The last pointer is always NULL, and the two before it are the random generator's. */
enum {
	SEED_POINTER = TORCH_POINTERS - 3,
	OFFSET_POINTER
};

void collect(const IValue &value, Tensors &tensors)
{
	if (value.isTensor())
		tensors.push_back(value.toTensor());
	else if (value.isList())
		for (const IValue &item : value.toListRef())
			collect(item, tensors);
}

size_t extent(const at::Tensor &tensor)
{
	return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
						tensor.itemsize());
}

static int64_t flags_of(const at::Tensor &tensor)
{
	return tensor.is_conj() * CONJ | tensor.is_neg() * NEG |
	       tensor.unsafeGetTensorImpl()->is_wrapped_number() * WRAPPED_NUMBER;
}

static at::Tensor make_tensor(void *data, void (*release)(void *), at::ScalarType dtype,
			      at::IntArrayRef sizes, at::IntArrayRef strides, int64_t flags)
{
	at::Tensor tensor =
		at::from_blob(data, sizes, strides, release, dtype, at::Device(at::kCPU));
	c10::StorageImpl *storage = tensor.storage().unsafeGetStorageImpl();

	/* An operator may resize its out= arguments. */
	storage->set_allocator(c10::GetCPUAllocator());
	storage->set_resizable(true);
	tensor._set_conj(flags & CONJ);
	tensor._set_neg(flags & NEG);
	if (flags & WRAPPED_NUMBER)
		tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
	return tensor;
}

at::Tensor tensor_like(const at::Tensor &model, void *data, void (*release)(void *))
{
	return make_tensor(data, release, model.scalar_type(), model.sizes(), model.strides(),
			   flags_of(model));
}

static std::string pickled(const IValue &value)
{
	std::vector<char> bytes = torch::jit::pickle(value);

	return { bytes.begin(), bytes.end() };
}

static c10::intrusive_ptr<Tuple> unpickled(const std::string &bytes, const Tensors &tensors = {})
{
	return torch::jit::unpickle(bytes.data(), bytes.size(), nullptr, tensors).toTuple();
}

torch::jit::Stack Call::run(const Tensors &tensors, uint64_t seed) const
{
	at::ThreadLocalStateGuard state(*initial_state);
	at::AutoDispatchBelowADInplaceOrView no_autograd;
	torch::jit::Stack stack = unpickled(arguments, tensors)->elements().vec();
	at::Generator generator = at::detail::getDefaultCPUGenerator();

	if (!op.hasTag(at::Tag::nondeterministic_seeded)) {
		op.callBoxed(stack);
		return stack;
	}
	auto restore = c10::make_scope_exit(
		[&, before = generator.get_state()] { generator.set_state(before); });

	generator.set_current_seed(seed);
	op.callBoxed(stack);
	return stack;
}

/* A GPU tensor is passed by address, and a CPU tensor by value. */
static IValue describe(const at::Tensor &tensor, std::vector<void *> &pointers)
{
	IValue memory = (int64_t)pointers.size();

	if (!tensor.defined())
		return {};
	if (tensor.is_cuda())
		pointers.push_back(tensor.data_ptr());
	else
		memory = std::string((const char *)tensor.data_ptr(), extent(tensor));
	return Tuple::create({ memory, (int64_t)tensor.scalar_type(), tensor.sizes().vec(),
			       tensor.strides().vec(), flags_of(tensor) });
}

static IValue describe_all(const Tensors &tensors, std::vector<void *> &pointers)
{
	std::vector<IValue> all;

	for (const at::Tensor &tensor : tensors)
		all.push_back(describe(tensor, pointers));
	return Tuple::create(all);
}

static at::Tensor rebuild(const IValue &description, const torch_args &args)
{
	if (description.isNone())
		return {};
	const auto &fields = description.toTupleRef().elements();
	void *data;

	if (fields[0].isInt()) {
		data = args.pointers[fields[0].toInt()];
	} else {
		const std::string &bytes = fields[0].toStringRef();

		data = memcpy(malloc(bytes.size() + 1), bytes.data(), bytes.size());
	}
	return make_tensor(data, fields[0].isInt() ? c10::detail::deleteNothing : free,
			   fields[1].toScalarType(), fields[2].toIntVector(),
			   fields[3].toIntVector(), fields[4].toInt());
}

static Tensors rebuild_all(const IValue &descriptions, const torch_args &args)
{
	Tensors tensors;

	for (const IValue &description : descriptions.toTupleRef().elements())
		tensors.push_back(rebuild(description, args));
	return tensors;
}

/* The CPU's generator uses only the low half of its seed. */
static uint64_t mix(uint64_t seed, uint64_t offset)
{
	return seed * 0x9e3779b1 + offset;
}

bool pack(const Call &call, const Tensors &tensors, const Tensors &results,
	  const at::PhiloxCudaState &random, torch_args &args)
{
	const c10::OperatorName &name = call.op.operator_name();
	uint64_t seed = random.captured_ ? random.offset_intragraph_ :
					   mix(random.seed_.val, random.offset_.val);
	std::vector<void *> pointers;
	std::string bytes = pickled(Tuple::create(
		{ name.name, name.overload_name, call.arguments, describe_all(tensors, pointers),
		  describe_all(results, pointers), (int64_t)seed }));

	if (pointers.size() > SEED_POINTER || 2 * bytes.size() > sizeof(args.call))
		return false;
	args = {};
	std::copy(pointers.begin(), pointers.end(), args.pointers);
	if (random.captured_) {
		args.pointers[SEED_POINTER] = random.seed_.ptr;
		args.pointers[OFFSET_POINTER] = random.offset_.ptr;
	}
	memset(args.call, ' ', sizeof(args.call));
	for (size_t i = 0; i < 2 * bytes.size(); i++)
		args.call[i] = "0123456789abcdef"[bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
	return true;
}

static void unpack_and_run(const torch_args &args)
{
	std::string bytes;
	unsigned char byte;
	Tensors returned;

	for (const char *at = args.call; at < std::end(args.call) && *at != ' '; at += 2) {
		std::from_chars(at, at + 2, byte, 16);
		bytes.push_back((char)byte);
	}
	const std::vector<IValue> fields = unpickled(bytes)->elements().vec();
	const Call call = { c10::Dispatcher::singleton().findSchemaOrThrow(
				    fields[0].toStringRef().c_str(),
				    fields[1].toStringRef().c_str()),
			    fields[2].toStringRef() };
	const Tensors results = rebuild_all(fields[4], args);
	uint64_t seed = fields[5].toInt();

	if (args.pointers[SEED_POINTER])
		seed += mix(*(uint64_t *)args.pointers[SEED_POINTER],
			    *(uint64_t *)args.pointers[OFFSET_POINTER]);
	for (const IValue &value : call.run(rebuild_all(fields[3], args), seed))
		collect(value, returned);
	for (size_t i = 0; i < results.size(); i++)
		if (results[i].defined())
			results[i].copy_(returned.at(i));
}

int torch_operator_run(const torch_args *args)
{
	at::ThreadLocalStateGuard state(*initial_state);

	try {
		if (!empty_kernels)
			unpack_and_run(*args);
		return 0;
	} catch (const std::exception &error) {
		fprintf(stderr, "CUDA double: an operator has failed: %s\n", error.what());
		return 1;
	}
}
