#include "copies.h"

#include <cstring>
#include <list>

#include "cards.h"
#include "graphs.h"
#include "memory.h"
#include "pinned.h"
#include "process.h"
#include "streams.h"
#include "values.h"

namespace sim {
namespace {

constexpr double COPY_OVERHEAD_SECONDS = 2e-6;

// The driver takes this much of pageable memory into a buffer of its own without waiting for the stream.
constexpr size_t STAGED_BYTES = 64 << 10;

struct Landing {
  Span target;
  std::vector<char> data;
  Tick tick;
};

auto& landings = immortal<std::list<Landing>>();

template <class Predicate>
void land_if(Predicate is_due) {
  landings.remove_if([&](const Landing& landing) {
    if (!is_due(landing)) return false;
    memcpy(landing.target.address(), landing.data.data(), landing.data.size());
    return true;
  });
}

bool is_pageable(const void* address) { return !on_device(address) && !is_pinned(address); }

// CUDA refuses a copy that starts in one pinned region and runs past its end.
bool leaves_its_region(Span span) {
  std::optional<Span> region = pinned_region(span.address());
  return region && span.stop > region->stop;
}

void move_bytes(Span target, const char* source, Tick tick) {
  if (!is_pageable(target.address())) mark_computed(target);
  if (is_pinned(target.address())) {
    landings.push_back({target, {source, source + target.bytes()}, tick});
    memset(target.address(), 0xff, target.bytes());
  } else {
    memmove(backing(target.address()), source, target.bytes());
  }
}

void copy_values(Span target, Span source, bool whole, Tick tick) {
  Lock lock;
  if (!on_device(source.address())) land_copies_within(source);
  if (!on_device(target.address())) land_copies_within(target);
  if (whole) return move_bytes(target, backing(source.address()), tick);
  std::vector<Span> parts = computed_within(source);
  drop_values(target);
  for (Span part : parts) {
    char* start = target.address() + (part.start - source.start);
    move_bytes(span_of(start, part.bytes()), backing(part.address()), tick);
  }
}

Work copy_work(void* to, const void* from, size_t bytes) {
  Work work;
  if (on_device(to) == on_device(from)) {
    work = {"a copy on the device", {}, Engine::compute, kernel_seconds({.bytes = 2.0 * bytes}), {}};
  } else {
    double seconds = COPY_OVERHEAD_SECONDS + bytes / (card().link_gbps * 1e9);
    work = on_device(to) ? Work{"a copy to the device", {}, Engine::to_device, seconds, {}}
                         : Work{"a copy to the host", {}, Engine::to_host, seconds, {}};
  }
  if (!is_pageable(from)) work.accesses.push_back({from, bytes, false});
  if (!is_pageable(to)) work.accesses.push_back({to, bytes, true});
  const char* tally = !on_device(to) ? "KiB to the host"
                      : on_device(from) ? "KiB on the device"
                                        : "KiB to the device";
  bool whole = bytes <= largest_value() || copying_indices();
  work.perform = [=](Tick tick) {
    count(tally, bytes / 1024.0);
    copy_values(span_of(to, bytes), span_of(from, bytes), whole, tick);
  };
  return work;
}

}  // namespace

void land_finished_copies() {
  land_if([](const Landing& landing) { return host_order().includes(landing.tick); });
}

void land_copies_within(Span span) {
  land_if([&](const Landing& landing) { return landing.target.overlaps(span); });
}

bool& copying_indices() {
  thread_local bool copying = false;
  return copying;
}

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t handle) {
  if (!bytes) return cudaSuccess;
  if (muting().on) {
    // Host code that reads back what a muted kernel would have computed gets zeros.
    if (!on_device(to)) memset(to, 0, bytes);
    return cudaSuccess;
  }
  Lock lock;  // a copy needs no Python, so it may run under the lock
  if (leaves_its_region(span_of(to, bytes)) || leaves_its_region(span_of(from, bytes))) {
    return fail(cudaErrorInvalidValue);
  }
  Stream& stream = stream_of(handle);
  bool blocks = is_pageable(to) || (is_pageable(from) && bytes > STAGED_BYTES);
  if (blocks && stream.branch) return refuse_during_capture(&stream);
  submit(stream, copy_work(to, from, bytes));
  // CUDA promises the wait only for a copy to pageable memory.
  if (blocks) wait_for_stream(stream, is_pageable(to));
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  if (cudaError_t error = cudaMemcpyAsync(to, from, bytes, kind, nullptr)) return error;
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  if (muting().on || !bytes) return cudaSuccess;
  std::function<void()> fill;
  if (bytes <= largest_value()) fill = [=] { memset(backing(address), value, bytes); };
  launch(stream, "memset", {{address, bytes, true}}, {.bytes = double(bytes)}, fill);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace sim
