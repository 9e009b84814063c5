// Wraps ATen's CUDA kernels. torch's own host code runs first, with its launches muted, so the checks,
// strides, scratch allocations and Philox offsets are the real ones. Then a reference computes the values.
#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include "costs.h"
#include "reference.h"
#include "registration.h"

// Its header needs parts of the CUDA toolkit that the wheels lack.
namespace at::cuda {
cudaDeviceProp* getDeviceProperties(c10::DeviceIndex device);
}

namespace sim {
namespace {

// How the results get their shapes. operators.py has the same numbers.
enum class Shapes {
  from_host_code,
  from_reference,  // the host code needs answers from cuDNN
  from_values,     // the host has to wait for them, as on a GPU
};

bool is_too_large(const Tensor& tensor) {
  return tensor.is_cuda() && !holds_indices(tensor) && tensor.nbytes() > largest_value();
}

c10::DeviceIndex device_of(Values arguments) {
  c10::DeviceIndex index = -1;
  for (const IValue& argument : arguments) {
    if (argument.isDevice() && index < 0) index = argument.toDevice().index();
    for_each_tensor(argument, [&](const Tensor& tensor) {
      if (tensor.is_cuda() && index < 0) index = tensor.device().index();
    });
  }
  return index < 0 ? c10::cuda::current_device() : index;
}

// The state that the operator is about to draw from. Its host code moves the offset on.
at::PhiloxCudaState philox_state(Values arguments, c10::DeviceIndex device) {
  at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(device);
  for (const IValue& argument : arguments) {
    if (!argument.isGenerator()) continue;
    if (argument.toGenerator().device().is_cuda()) generator = argument.toGenerator();
  }
  return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
}

// A graph keeps the value that a scalar on the host had during the capture.
IValue with_scalars_frozen(const IValue& argument) {
  auto frozen = [](const Tensor& tensor) { return tensor.is_cpu() ? tensor.clone() : tensor; };
  return map_tensors(argument, frozen);
}

class DeviceKernel : public c10::OperatorKernel {
 public:
  DeviceKernel(c10::SafeKernelFunction native, c10::OperatorHandle reference, Shapes shapes)
      : native_(std::move(native)), reference_(reference), shapes_(shapes) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    Stack arguments(stack->end() - schema.arguments().size(), stack->end());
    // Inside another operator's host code only the shapes matter: the outer reference gives the values.
    bool nested = muting().on;
    if (nested && shapes_ == Shapes::from_host_code) return native_.callBoxed(op, keys, stack);
    if (schema.name() == "aten::copy_" && leaves_its_device(arguments)) return copy(op, keys, stack);

    c10::cuda::CUDAGuard on_device(device_of(arguments));
    c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    std::optional<at::PhiloxCudaState> philox;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) philox = philox_state(arguments, stream.device_index());

    int launches = 1;
    if (shapes_ == Shapes::from_host_code) {
      launches = std::max(1, run_host_code(op, keys, stack));
    } else {
      if (shapes_ == Shapes::from_values) stream.synchronize();
      stack->resize(stack->size() - arguments.size());
      allocate_results(arguments, stream.device(), stack);
    }
    Values results = torch::jit::last(*stack, schema.returns().size());
    issue(stream.stream(), schema, arguments, results, philox, launches);
  }

 private:
  static bool leaves_its_device(Values arguments) {
    return arguments[0].toTensor().device() != arguments[1].toTensor().device();
  }

  // It ends in cudaMemcpyAsync, which the runtime does itself.
  void copy(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const Tensor& target = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
    bool before = std::exchange(copying_indices(), holds_indices(target));
    auto restore = c10::make_scope_exit([&] { copying_indices() = before; });
    native_.callBoxed(op, keys, stack);
  }

  // Returns how many kernels it tried to launch.
  int run_host_code(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    muting() = {.on = true};
    auto unmute = c10::make_scope_exit([] { muting().on = false; });
    native_.callBoxed(op, keys, stack);
    return muting().launches;
  }

  void allocate_results(Values arguments, c10::Device device, Stack* stack) {
    BelowTorch below;
    Stack values;
    for (const IValue& argument : arguments) values.push_back(on_host(argument));
    reference_.callBoxed(values);
    auto like = [&](const Tensor& tensor) { return at::empty_like(tensor, tensor.options().device(device)); };
    for (const IValue& value : values) stack->push_back(map_tensors(value, like));
  }

  void issue(void* stream, const c10::FunctionSchema& schema, Values arguments, Values results,
             std::optional<at::PhiloxCudaState> philox, int launches) {
    std::vector<Access> accesses;
    bool skipped = false;
    auto note = [&](const IValue& value, bool writes) {
      for_each_tensor(value, [&](const Tensor& tensor) {
        if (tensor.is_cuda() && tensor.numel()) accesses.push_back(access_of(tensor, writes));
        skipped |= is_too_large(tensor);
      });
    };
    for (size_t i = 0; i < arguments.size(); i++) note(arguments[i], is_written(schema.arguments()[i]));
    for (const IValue& result : results) note(result, true);
    if (accesses.empty()) return;

    std::function<void()> compute;
    if (!skipped) compute = reference_for(arguments, results, philox, is_capturing(stream));
    Cost cost = cost_of(schema, arguments, results);
    cost.launches = launches;
    launch(stream, schema.name(), std::move(accesses), cost, std::move(compute));
  }

  Reference reference_for(Values arguments, Values results, std::optional<at::PhiloxCudaState> philox,
                          bool captured) {
    BelowTorch below;
    Reference reference{reference_, {}, {}, philox};
    for (const IValue& argument : arguments) {
      reference.arguments.push_back(on_host(captured ? with_scalars_frozen(argument) : argument));
    }
    for (const IValue& result : results) reference.results.push_back(on_host(result));
    return reference;
  }

  c10::SafeKernelFunction native_;
  c10::OperatorHandle reference_;
  Shapes shapes_;
};

}  // namespace

extern "C" {

void sim_wrap_device_kernel(const char* name, const char* overload, const char* reference, int shapes) {
  c10::OperatorHandle computes = c10::Dispatcher::singleton().findSchemaOrThrow(reference, overload);
  wrap<DeviceKernel>(c10::DispatchKey::CUDA, name, overload, computes, Shapes(shapes));
}

// For kernels that Python computes, as `compute(ticket)`. A graph calls it again at each replay.
void sim_launch(void* stream, const char* name, const Access* accesses, int count, double bytes,
                void (*compute)(long), long ticket) {
  std::function<void()> work;
  if (compute) {
    work = [=] {
      BelowTorch below;
      compute(ticket);
    };
  }
  launch(stream, name, {accesses, accesses + count}, {.bytes = bytes}, work);
}

// torch reads each device's properties only once.
void sim_refresh_properties() {
  for (int device = 0; device < c10::cuda::device_count(); device++) {
    cudaGetDeviceProperties(at::cuda::getDeviceProperties(device), device);
  }
}

}  // extern "C"
}  // namespace sim
