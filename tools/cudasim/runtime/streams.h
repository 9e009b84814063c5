// Streams and events, and the host's waits for them.
#pragma once

#include "races.h"
#include "timeline.h"

namespace sim {

// What one call that queues work costs the host, with torch's dispatch.
constexpr double LAUNCH_SECONDS = 5e-6;

struct Branch;

struct Stream {
  int id;
  Queue queue;
  Order order = {};
  Branch* branch = nullptr;  // where its work goes while it is being captured
};

// A kernel or a copy.
struct Work {
  std::string name;
  std::vector<Access> accesses;
  Engine engine;
  double seconds;
  std::function<void(Tick)> perform;
};

Stream& stream_of(void* handle);

// Captures the work, or else times, checks and performs it. Call without the lock.
void submit(Stream& stream, Work work, int launches = 1);

// Checks and performs it, but leaves the clock alone. Call without the lock.
void perform(Stream& stream, const Work& work);

// The work that the host has waited for. All that it issues afterwards follows that work.
const Order& host_order();

// The host stalls until the stream is idle. Only `learns` lets the program rely on that.
void wait_for_stream(Stream& stream, bool learns);
void wait_for_device(int device);

}  // namespace sim
