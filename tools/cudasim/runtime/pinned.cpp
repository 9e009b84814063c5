#include "pinned.h"

#include <sys/mman.h>

#include <atomic>

#include "copies.h"
#include "graphs.h"
#include "process.h"
#include "streams.h"
#include "values.h"

namespace sim {
namespace {

// Measured on an H200's host: 0.46 s a GiB.
constexpr double PINNING_SECONDS_PER_BYTE = 0.46 / (1 << 30);

auto& regions = immortal<std::map<size_t, Span>>();
std::atomic<size_t> pinned_bytes = 0;
size_t peak_pinned_bytes = 0;

}  // namespace

std::optional<Span> pinned_region(const void* address) {
  auto after = regions.upper_bound(size_t(address));
  if (after == regions.begin() || std::prev(after)->second.stop <= size_t(address)) return {};
  return std::prev(after)->second;
}

bool any_pinned() { return pinned_bytes > 0; }

void host_touches(const std::string& name, const Access& access) {
  Lock lock;
  history().check("the host's " + name, access, host_order());
  if (access.writes) land_copies_within(span_of(access.address, access.bytes));
}

extern "C" {

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  Lock lock;
  if (cudaError_t error = refuse_during_capture()) return error;
  if (!address || !bytes) return fail(cudaErrorInvalidValue);
  Span span = span_of(address, bytes);
  auto after = regions.lower_bound(span.stop);
  if (after != regions.begin() && std::prev(after)->second.overlaps(span)) {
    return fail(cudaErrorHostMemoryAlreadyRegistered);
  }
  regions[span.start] = span;
  peak_pinned_bytes = std::max(peak_pinned_bytes, pinned_bytes += bytes);
  host_spends(bytes * PINNING_SECONDS_PER_BYTE);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  Lock lock;
  auto found = regions.extract(size_t(address));
  if (!found) return fail(cudaErrorHostMemoryNotRegistered);
  Span span = found.mapped();
  host_touches("unpinning", {address, span.bytes(), true});
  history().forget(span);
  forget_values(span);
  pinned_bytes -= span.bytes();
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  *address = nullptr;
  if (!bytes) return cudaSuccess;
  int uncommitted = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, uncommitted, -1, 0);
  if (pages == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  madvise(pages, bytes, MADV_NOHUGEPAGE);
  if (cudaError_t error = cudaHostRegister(pages, bytes, 0)) {
    munmap(pages, bytes);
    return error;
  }
  *address = pages;
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** address, size_t bytes) { return cudaHostAlloc(address, bytes, 0); }

cudaError_t cudaFreeHost(void* address) {
  Lock lock;
  if (!address) return cudaSuccess;
  std::optional<Span> region = pinned_region(address);
  if (cudaHostUnregister(address)) return fail(cudaErrorInvalidValue);
  munmap(address, region->bytes());
  wait_for_device(current_device());
  return cudaSuccess;
}

size_t sim_pinned_bytes() { return pinned_bytes; }

size_t sim_peak_pinned_bytes() {
  Lock lock;
  return peak_pinned_bytes;
}

void sim_reset_peak_pinned_bytes() {
  Lock lock;
  peak_pinned_bytes = pinned_bytes;
}

}  // extern "C"
}  // namespace sim
