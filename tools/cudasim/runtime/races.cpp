#include "races.h"

#include <unordered_set>

#include "process.h"

namespace sim {

bool Order::includes(Tick tick) const { return latest(tick.stream).number >= tick.number; }

Tick Order::latest(int stream) const {
  auto found = numbers_.find(stream);
  return {stream, found == numbers_.end() ? 0 : found->second};
}

Tick Order::advance(int stream) { return {stream, ++numbers_[stream]}; }

void Order::join(const Order& other) {
  for (auto [stream, number] : other.numbers_) numbers_[stream] = std::max(numbers_[stream], number);
}

void History::check(const std::string& name, const Access& access, const Order& order) const {
  if (!access.bytes) return;
  auto against = [&](const Use& earlier, const char* verb) {
    if (order.includes(earlier.tick)) return;
    fault("race: " + name + (access.writes ? " writes" : " reads") + " what " + *earlier.name +
          " may still be " + verb);
  };
  Span span = span_of(access.address, access.bytes);
  auto at = ranges_.upper_bound(span.start);
  if (at != ranges_.begin() && std::prev(at)->second.stop > span.start) --at;
  for (; at != ranges_.end() && at->first < span.stop; ++at) {
    against(at->second.write, "writing");
    if (!access.writes) continue;
    for (auto& [stream, read] : at->second.reads) against(read, "reading");
  }
}

void History::record(const std::string& name, const Access& access, Tick tick) {
  if (!access.bytes) return;
  static auto& names = immortal<std::unordered_set<std::string>>();
  Use use{tick, &*names.insert(name).first};
  Span span = span_of(access.address, access.bytes);
  if (access.writes) {
    forget(span);
    ranges_[span.start] = {span.stop, use, {}};
    return;
  }
  split_at(span.start);
  split_at(span.stop);
  for (size_t start = span.start; start < span.stop;) {
    auto at = ranges_.lower_bound(start);
    size_t next_used = at == ranges_.end() ? span.stop : std::min(at->first, span.stop);
    if (next_used > start) at = ranges_.emplace(start, Range{next_used, {}, {}}).first;
    at->second.reads[tick.stream] = use;
    start = at->second.stop;
  }
}

void History::forget(Span span) {
  split_at(span.start);
  split_at(span.stop);
  ranges_.erase(ranges_.lower_bound(span.start), ranges_.lower_bound(span.stop));
}

void History::split_at(size_t address) {
  auto after = ranges_.lower_bound(address);
  if (after == ranges_.begin()) return;
  Range& before = std::prev(after)->second;
  if (before.stop <= address) return;
  ranges_[address] = before;
  before.stop = address;
}

History& history() {
  static auto& all = immortal<History>();
  return all;
}

}  // namespace sim
