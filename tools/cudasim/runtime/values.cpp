#include "values.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "process.h"
#include "work.h"

namespace sim {
namespace {

auto& computed = immortal<Spans>();

std::atomic<size_t>& value_limit() {
  static std::atomic<size_t> bytes = setting("CUDASIM_LARGEST_VALUE", SIZE_MAX);
  return bytes;
}

void zero(Span host) {
  size_t page = getpagesize();
  Span pages{(host.start + page - 1) / page * page, host.stop / page * page};
  if (pages.start >= pages.stop) {
    memset(host.address(), 0, host.bytes());
    return;
  }
  memset(host.address(), 0, pages.start - host.start);
  madvise(pages.address(), pages.bytes(), MADV_DONTNEED);
  memset((char*)pages.stop, 0, host.stop - pages.stop);
}

}  // namespace

size_t largest_value() { return value_limit(); }
void mark_computed(Span span) { computed.add(span); }
std::vector<Span> computed_within(Span span) { return computed.within(span); }
void forget_values(Span span) { computed.remove(span); }

void drop_values(Span span) {
  for (Span part : computed.within(span)) zero(span_of(backing(part.address()), part.bytes()));
  computed.remove(span);
}

extern "C" {

size_t sim_largest_value() { return largest_value(); }

// Returns the former limit.
size_t sim_set_largest_value(size_t bytes) { return value_limit().exchange(bytes); }

}  // extern "C"
}  // namespace sim
