// Wraps ATen's CPU kernels, to report those that touch pinned memory while a stream may still be using it.
#include "registration.h"
#include "tensors.h"

namespace sim {
namespace {

class HostKernel : public c10::OperatorKernel {
 public:
  explicit HostKernel(c10::SafeKernelFunction native) : native_(std::move(native)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (any_pinned()) check(op.schema(), torch::jit::last(*stack, op.schema().arguments().size()));
    native_.callBoxed(op, keys, stack);
  }

 private:
  static void check(const c10::FunctionSchema& schema, Values arguments) {
    for (size_t i = 0; i < arguments.size(); i++) {
      for_each_tensor(arguments[i], [&](const Tensor& tensor) {
        if (!tensor.is_cpu() || !tensor.has_storage() || !tensor.numel()) return;
        host_touches(schema.name(), access_of(tensor, is_written(schema.arguments()[i])));
      });
    }
  }

  c10::SafeKernelFunction native_;
};

}  // namespace

extern "C" void sim_wrap_host_kernel(const char* name, const char* overload) {
  wrap<HostKernel>(c10::DispatchKey::CPU, name, overload);
}

}  // namespace sim
