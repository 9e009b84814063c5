// A set of addresses, kept as disjoint spans.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <vector>

namespace sim {

struct Span {
  size_t start;
  size_t stop;

  size_t bytes() const { return stop - start; }
  char* address() const { return reinterpret_cast<char*>(start); }
  bool overlaps(Span other) const { return start < other.stop && other.start < stop; }
};

inline Span span_of(const void* address, size_t bytes) { return {size_t(address), size_t(address) + bytes}; }

class Spans {
 public:
  // The parts of `span` that are in the set.
  std::vector<Span> within(Span span) const {
    std::vector<Span> found;
    for (auto at = first_past(span.start); at != stops_.end() && at->first < span.stop; ++at) {
      found.push_back({std::max(at->first, span.start), std::min(at->second, span.stop)});
    }
    return found;
  }

  bool contains(Span span) const {
    auto at = first_past(span.start);
    return at != stops_.end() && at->first <= span.start && span.stop <= at->second;
  }

  void add(Span span) {
    if (!span.bytes() || contains(span)) return;
    // Spans that only touch it are merged too, which `contains` relies on.
    for (auto at = first_past(span.start - 1); at != stops_.end() && at->first <= span.stop;) {
      span = {std::min(at->first, span.start), std::max(at->second, span.stop)};
      at = stops_.erase(at);
    }
    stops_[span.start] = span.stop;
  }

  void remove(Span span) {
    for (Span part : within(span)) {
      auto [start, stop] = *first_past(part.start);
      stops_.erase(size_t(start));
      if (start < part.start) stops_[start] = part.start;
      if (part.stop < stop) stops_[part.stop] = stop;
    }
  }

 private:
  using Stops = std::map<size_t, size_t>;

  // The first span that ends after `address`.
  Stops::const_iterator first_past(size_t address) const {
    auto at = stops_.upper_bound(address);
    return at != stops_.begin() && std::prev(at)->second > address ? std::prev(at) : at;
  }

  Stops stops_;
};

}  // namespace sim
