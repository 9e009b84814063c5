#include "reference.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include <thread>

namespace sim {
namespace {

// Taken on a thread of its own, where nothing has been switched on.
const at::ThreadLocalState& plain_state() {
  static const at::ThreadLocalState* state = [] {
    at::ThreadLocalState* found;
    std::thread([&] {
      c10::AutoGradMode no_grad(false);
      at::AutoDispatchBelowADInplaceOrView below_autograd;
      found = new at::ThreadLocalState;
    }).join();
    return found;
  }();
  return *state;
}

Tensor alias_on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  void* values = tensor.numel() ? backing(tensor.const_data_ptr()) : nullptr;
  Tensor alias = at::from_blob(values, tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// The draws differ from a GPU's, but like those they depend on the seed and the offset alone.
uint64_t seed_for(const at::PhiloxCudaState& philox) {
  // A graph reads both from the device, where each replay puts new ones.
  auto read = [](const int64_t* address) { return *reinterpret_cast<uint64_t*>(backing(address)); };
  uint64_t seed = philox.captured_ ? read(philox.seed_.ptr) : philox.seed_.val;
  uint64_t offset = philox.captured_ ? read(philox.offset_.ptr) + philox.offset_intragraph_
                                     : philox.offset_.val;
  // The CPU's generator takes 32 bits, so mix all 128 into those.
  return (seed * 0x9E3779B97F4A7C15 + offset + 1) * 0xBF58476D1CE4E5B9 >> 32;
}

void deliver(const IValue& result, const IValue& value) {
  if (result.isTensorList()) {
    Values results = result.toListRef();
    for (size_t i = 0; i < results.size(); i++) deliver(results[i], value.toListRef()[i]);
  }
  if (!result.isTensor() || !value.isTensor()) return;
  const Tensor& to = result.toTensor();
  const Tensor& from = value.toTensor();
  if (!to.defined() || !from.defined() || !to.numel() || !from.numel()) return;
  if (to.const_data_ptr() == from.const_data_ptr()) return;
  to.copy_(from.numel() == to.numel() ? from.reshape(to.sizes()) : from);
}

}  // namespace

BelowTorch::BelowTorch() : guard(plain_state()) {}

IValue on_host(const IValue& value) {
  if (value.isDevice()) return c10::Device(c10::kCPU);
  if (value.isGenerator()) return {};
  return map_tensors(value, alias_on_host);
}

void Reference::operator()() const {
  BelowTorch below;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  Tensor state;
  if (philox) {
    state = generator.get_state();
    generator.set_current_seed(seed_for(*philox));
  }
  auto restore = c10::make_scope_exit([&] {
    if (philox) generator.set_state(state);
  });
  Stack values = arguments;
  op.callBoxed(values);
  for (size_t i = 0; i < results.size(); i++) deliver(results[i], values[i]);
}

}  // namespace sim
