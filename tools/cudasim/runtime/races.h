// Finds races with vector clocks.
//
// Each stream numbers its work. An Order says, for each stream, up to which number that work is sure to be
// over. Two uses of a byte race if one writes and the later one's Order does not include the earlier.
// Simulated time plays no part: a missing wait is reported even if the other stream would be long done.
#pragma once

#include <map>
#include <string>

#include "spans.h"
#include "work.h"

namespace sim {

// One piece of work: its stream, and its number there.
struct Tick {
  int stream = -1;
  long number = 0;
};

class Order {
 public:
  bool includes(Tick tick) const;
  Tick latest(int stream) const;
  Tick advance(int stream);
  void join(const Order& other);

 private:
  std::map<int, long> numbers_;
};

// The last write to each byte, and each stream's last read since.
class History {
 public:
  // Reports the earlier uses that `access` races with.
  void check(const std::string& name, const Access& access, const Order& order) const;
  void record(const std::string& name, const Access& access, Tick tick);
  void forget(Span span);

 private:
  struct Use {
    Tick tick;
    const std::string* name = nullptr;
  };
  struct Range {
    size_t stop;
    Use write;
    std::map<int, Use> reads;
  };

  void split_at(size_t address);

  std::map<size_t, Range> ranges_;
};

// Of all device and pinned memory. A capture has a History of its own, since its work does not run yet.
History& history();

}  // namespace sim
