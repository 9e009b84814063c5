// Kernel launches. A compiled kernel cannot run here, so whoever launches one mutes the launch, and then
// calls `launch` with a function that computes the same values. Any other launch is reported.
#include <cstring>
#include <unordered_map>
#include <utility>

#include "cards.h"
#include "process.h"
#include "streams.h"
#include "values.h"

namespace sim {
namespace {

// What `kernel<<<...>>>` sets aside before it calls the kernel's stub.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  void* stream;
};

thread_local Configuration configuration;
auto& kernel_names = immortal<std::unordered_map<const void*, const char*>>();

// torch.cuda._sleep, with which a test holds a stream back.
void spin(void* stream, int64_t cycles) {
  submit(stream_of(stream), {"a spin", {}, Engine::compute, cycles / (card().clock_khz * 1e3), [](Tick) {}});
}

cudaError_t launch_compiled(const void* kernel, void** arguments, void* stream) {
  if (muting().on) {
    muting().launches++;
    return cudaSuccess;
  }
  Lock lock;
  auto found = kernel_names.find(kernel);
  const char* name = found == kernel_names.end() ? "a kernel loaded by the driver" : found->second;
  if (strstr(name, "spin_kernel")) {
    spin(stream, *static_cast<int64_t*>(arguments[0]));
  } else {
    fault(std::string("unsimulated: ") + name);
  }
  return cudaSuccess;
}

}  // namespace

Muting& muting() {
  thread_local Muting state;
  return state;
}

void launch(void* stream, std::string name, std::vector<Access> accesses, Cost cost,
            std::function<void()> compute) {
  count("launches", cost.launches);
  auto perform = [accesses, compute = std::move(compute)](Tick) {
    if (compute) compute();
    Lock lock;
    for (const Access& access : accesses) {
      if (!access.writes) continue;
      Span span = span_of(access.address, access.bytes);
      compute ? mark_computed(span) : drop_values(span);
    }
  };
  Work work{std::move(name), std::move(accesses), Engine::compute, kernel_seconds(cost), std::move(perform)};
  submit(stream_of(stream), std::move(work), cost.launches);
}

extern "C" {

// Returns whether it was muted before.
bool sim_mute(bool on) { return std::exchange(muting().on, on); }

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, ...) {
  Lock lock;
  kernel_names[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  configuration = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = configuration.grid;
  *block = configuration.block;
  *shared_bytes = configuration.shared_bytes;
  *stream = configuration.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, void* stream) {
  return launch_compiled(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  return launch_compiled(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void** arguments) {
  return launch_compiled(kernel, arguments, how->stream);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream stream, void** arguments, void**) {
  return CUresult(launch_compiled(kernel, arguments, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction kernel, void** arguments, void**) {
  return CUresult(launch_compiled(kernel, arguments, how->hStream));
}

// Host code sizes its grids, and so its scratch memory, by these two.

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* found, const void*) {
  *found = {};
  // torch ships no code for 8.9, whose cards run that of 8.6. CUB checks for a version that it knows.
  int version = 10 * card().major + card().minor;
  found->ptxVersion = found->binaryVersion = version == 89 ? 86 : version;
  found->maxThreadsPerBlock = 1024;
  found->numRegs = 32;
  found->maxDynamicSharedSizeBytes = (card().shared_kib_per_multiprocessor - 1) << 10;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

}  // extern "C"
}  // namespace sim
