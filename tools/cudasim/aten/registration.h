// Puts a wrapper in the place of one of ATen's kernels.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace sim {

// torch warns when a kernel is replaced, which here is the purpose.
struct NoWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Wrapper's constructor takes the kernel that it replaces, and then `more`.
template <class Wrapper, class... More>
void wrap(c10::DispatchKey key, const char* name, const char* overload, More... more) {
  // Destroying the library would undo its registrations.
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  NoWarnings quiet;
  c10::WarningUtils::WarningHandlerGuard guard(&quiet);
  c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  auto wrapper = std::make_unique<Wrapper>(op.getComputedKernelForDispatchKey(key), more...);
  auto function = torch::CppFunction::makeFromBoxedFunctor(std::move(wrapper));
  library->impl(toString(op.operator_name()).c_str(), std::move(function));
}

}  // namespace sim
