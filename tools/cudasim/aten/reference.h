// Computes a CUDA operator's values with a CPU kernel, on the memory behind the device's addresses.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>

#include "tensors.h"

namespace sim {

// A kernel is beyond the reach of autograd, autocast, dispatch modes and the profiler. So is its reference.
struct BelowTorch {
  BelowTorch();
  at::ThreadLocalStateGuard guard;
};

// The argument as the CPU's kernel takes it. Its tensors own nothing, as a kernel's pointers do not.
IValue on_host(const IValue& value);

struct Reference {
  c10::OperatorHandle op;
  Stack arguments;
  Stack results;
  std::optional<at::PhiloxCudaState> philox;

  void operator()() const;
};

}  // namespace sim
