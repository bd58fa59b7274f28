// SPDX-License-Identifier: GPL-2.0
/* Replaces PyTorch's CUDA operators, whose machine code cannot run here, by torch_operator. */
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/jit/serialization/pickle.h>
#include <torch/library.h>

#include <set>

#include "../cudart/registration.h"
#include "call.h"

using c10::DispatchKey;
using c10::IValue;
using torch::jit::Stack;

extern "C" char torch_kernels_image[];

/* These launch no kernel: they belong to the allocator and the streams, and are not replaced. */
static const std::set<std::string> not_replaced = {
	"_efficientzerotensor",
	"_fused_sdp_choice",
	"_local_scalar_dense",
	"_pin_memory",
	"empty",
	"empty_strided",
	"is_pinned",
	"is_set_to",
	"record_stream",
	"resize_",
	"set_",
};

/* These call cuBLAS, which needs the driver's private tables. */
static const std::set<std::string> cublas_operators = {
	"_addmm_activation",
	"_slow_conv2d_forward",
	"slow_conv_dilated2d",
	"slow_conv_dilated3d",
	"slow_conv_transpose2d",
	"slow_conv_transpose3d",
	"addmm",
	"addmm_",
	"addmv",
	"addmv_",
	"baddbmm",
	"baddbmm_",
	"bmm",
	"dot",
	"mm",
};

/* Takes an operator's arguments off the stack, and puts its results there. */
class Invocation
{
      public:
	Invocation(const c10::OperatorHandle &op, Stack &stack_) : call{ op }, stack(stack_)
	{
		const std::vector<c10::Argument> &formal = op.schema().arguments();
		Stack arguments = torch::jit::pop(stack, formal.size());

		for (size_t i = 0; i < formal.size(); i++) {
			if (formal[i].alias_info() && formal[i].alias_info()->isWrite())
				collect(arguments[i], written);
			if (arguments[i].isDevice()) {
				device = arguments[i].toDevice();
				arguments[i] = at::Device(at::kCPU);
			} else if (arguments[i].isGenerator()) {
				generator = arguments[i].toGenerator();
				arguments[i] = IValue();
			}
		}
		std::vector<char> bytes =
			torch::jit::pickle(c10::ivalue::Tuple::create(arguments), &tensors);

		call.arguments.assign(bytes.begin(), bytes.end());
		find_device();
	}

	void run()
	{
		c10::cuda::OptionalCUDAGuard guard(device);

		if (call.op.hasTag(at::Tag::nondeterministic_seeded))
			random = at::get_generator_or_default<at::CUDAGeneratorImpl>(
					 generator, at::cuda::detail::getDefaultCUDAGenerator())
					 ->philox_cuda_state(4);
		if (call.op.hasTag(at::Tag::dynamic_output_shape) && !only_integer_indices())
			run_now();
		else if (call.op.hasTag(at::Tag::data_dependent_output) || !queue())
			run_now();
	}

      private:
	Call call;
	Stack &stack;
	Tensors tensors, written;
	std::optional<at::Device> device;
	std::optional<at::Generator> generator;
	at::PhiloxCudaState random;

	static bool on_gpu(const at::Tensor &tensor)
	{
		return tensor.defined() && tensor.is_cuda();
	}

	void find_device()
	{
		for (const at::Tensor &tensor : tensors) {
			if (!on_gpu(tensor))
				continue;
			TORCH_CHECK(!device || *device == tensor.device(),
				    "Expected all tensors to be on the same device, but found ",
				    *device, " and ", tensor.device());
			device = tensor.device();
		}
	}

	/* Indexing has a shape that depends on the data only with a mask. */
	bool only_integer_indices() const
	{
		return call.op.operator_name().name == "aten::index" &&
		       std::all_of(tensors.begin() + 1, tensors.end(), [](const at::Tensor &index) {
			       return !index.defined() || index.scalar_type() == at::kLong ||
				      index.scalar_type() == at::kInt;
		       });
	}

	/* Resizes each out= argument as the operator resized its CPU counterpart. */
	void follow_resizes(const Tensors &on_cpu)
	{
		for (size_t i = 0; i < tensors.size(); i++) {
			if (!on_gpu(tensors[i]) || tensors[i].sizes() == on_cpu[i].sizes())
				continue;
			tensors[i].resize_(on_cpu[i].sizes());
			tensors[i].as_strided_(on_cpu[i].sizes(), on_cpu[i].strides());
		}
	}

	/*
	 * Returns a result's GPU counterpart. Appends an element to @fresh for each tensor, as
	 * pack() expects.
	 */
	IValue to_gpu(const IValue &value, const Tensors &on_cpu, Tensors &fresh)
	{
		if (value.isTensorList()) {
			c10::List<at::Tensor> list;

			for (const IValue &item : value.toListRef())
				list.push_back(to_gpu(item, on_cpu, fresh).toTensor());
			return list;
		}
		if (!value.isTensor())
			return value;
		const at::Tensor &result = value.toTensor();

		fresh.emplace_back();
		if (!result.defined())
			return value;
		for (size_t i = 0; i < on_cpu.size(); i++)
			if (result.is_same(on_cpu[i]))
				return tensors[i];
		fresh.back() = at::empty_strided(result.sizes(), result.strides(),
						 result.options().device(at::kCUDA));
		return fresh.back();
	}

	/*
	 * Queues the operator, after a run on zeros to find the results' layouts. Returns false if
	 * that is not enough.
	 */
	bool queue()
	{
		Tensors on_cpu = tensors, fresh;
		torch_args args;
		void *parameters[] = { &args };
		Stack results;

		for (at::Tensor &each : on_cpu)
			if (on_gpu(each))
				each = tensor_like(each, calloc(extent(each) + 1, 1), free);
		try {
			results = call.run(on_cpu, 0);
		} catch (const std::exception &) {
			return false;
		}
		follow_resizes(on_cpu);
		for (IValue &result : results)
			result = to_gpu(result, on_cpu, fresh);
		if (!pack(call, tensors, fresh, random, args))
			return false;
		C10_CUDA_CHECK(cudaLaunchKernel(torch_kernels_image, 1, 1, parameters, 0,
						c10::cuda::getCurrentCUDAStream()));
		stack.insert(stack.end(), results.begin(), results.end());
		return true;
	}

	/* Runs on CPU copies of the data. This waits for the stream, so it cannot be captured. */
	void run_now()
	{
		Tensors on_cpu = tensors, fresh, returned;

		for (at::Tensor &each : on_cpu)
			if (on_gpu(each))
				each = each.cpu();
		Stack results = call.run(on_cpu, random.seed_.val + random.offset_.val);

		follow_resizes(on_cpu);
		for (size_t i = 0; i < tensors.size(); i++)
			if (std::any_of(written.begin(), written.end(),
					[&](const at::Tensor &t) { return t.is_same(tensors[i]); }))
				tensors[i].copy_(on_cpu[i]);
		for (const IValue &result : results) {
			collect(result, returned);
			stack.push_back(to_gpu(result, on_cpu, fresh));
		}
		for (size_t i = 0; i < fresh.size(); i++)
			if (fresh[i].defined())
				fresh[i].copy_(returned[i]);
	}
};

static void invoke(const c10::OperatorHandle &op, Stack *stack)
{
	Invocation(op, *stack).run();
}

static bool is_memcpy(const at::Tensor &to, const at::Tensor &from)
{
	return to.dtype() == from.dtype() && to.is_conj() == from.is_conj() &&
	       to.is_neg() == from.is_neg() && to.sizes() == from.sizes() &&
	       ((to.is_contiguous() && from.is_contiguous()) ||
		(to.strides() == from.strides() && to.is_non_overlapping_and_dense()));
}

/* PyTorch's own code makes each copy that needs no kernel, so its ordering and pinning are real. */
static void copy(const c10::OperatorHandle &op, Stack *stack)
{
	at::Tensor to = torch::jit::peek(*stack, 0, 3).toTensor();
	at::Tensor from = torch::jit::peek(*stack, 1, 3).toTensor();
	bool non_blocking = torch::jit::peek(*stack, 2, 3).toBool();

	if (to.device() == from.device() && !is_memcpy(to, from))
		return invoke(op, stack);
	torch::jit::drop(*stack, 3);
	stack->emplace_back(at::native::copy_(to, from, non_blocking));
}

static bool is_replaceable(const c10::OperatorHandle &op)
{
	for (const c10::Argument &result : op.schema().returns())
		if (result.alias_info() && !result.alias_info()->isWrite())
			return false;
	return op.hasKernelForDispatchKey(DispatchKey::CUDA) &&
	       (op.hasKernelForDispatchKey(DispatchKey::CPU) ||
		op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
		op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd));
}

/* With @empty, all operators but cuBLAS's launch their real kernels. */
extern "C" void torch_operators_install(bool empty)
{
	auto *library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA,
					   __FILE__, __LINE__);
	struct : c10::WarningHandler {
		void process(const c10::Warning &) override
		{
		}
	} silence;
	c10::WarningUtils::WarningHandlerGuard about_overriding(&silence);

	empty_kernels = empty;
	__cudaRegisterFunction(__cudaRegisterFatBinary(torch_kernels_image), torch_kernels_image,
			       nullptr, "torch_operator", -1, nullptr, nullptr, nullptr, nullptr,
			       nullptr);
	for (const c10::OperatorName &name : c10::Dispatcher::singleton().getAllOpNames()) {
		std::optional<c10::OperatorHandle> op =
			c10::Dispatcher::singleton().findSchema(name);
		std::string base = name.name.substr(name.name.find("::") + 2);

		if (op && name.getNamespace() == "aten" && is_replaceable(*op) &&
		    (empty ? cublas_operators.count(base) : !not_replaced.count(base)))
			library->impl(toString(name).c_str(),
				      torch::CppFunction::makeFromBoxedFunction<invoke>());
	}
	if (!empty)
		library->impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
}

/* Fills the unused stack with @word, which the next operator's uninitialised bytes then hold. */
extern "C" void torch_dirty_stack(uint64_t word)
{
	volatile uint64_t words[16 << 10];

	for (volatile uint64_t &each : words)
		each = word;
}
