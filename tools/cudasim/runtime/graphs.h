// CUDA graphs. A capture keeps work with its raw addresses, and each launch of the graph performs it.
#pragma once

#include <optional>

#include "process.h"
#include "streams.h"

namespace sim {

struct Graph;

// One stream's part in a capture.
struct Branch {
  Graph* graph;
  int index;
  Stream* stream;
  Order order = {};
};

struct Node {
  int branch;
  Task task;
  std::optional<Work> work = {};
};

struct Graph : std::enable_shared_from_this<Graph> {
  unsigned long long id;
  std::deque<Branch> branches;  // the first is that of the stream that began the capture
  std::vector<Node> nodes;
  History history;
  bool open = true;
  bool broken = false;
};

void capture_work(Branch& branch, Work work);
SharedMark capture_mark(Branch& branch);

// A wait that involves a capture. `graph` is the one in which the event was recorded, if any.
cudaError_t capture_wait(cudaStream_t stream, Graph* graph, const Order& order, SharedMark mark);

// For calls that a capture forbids. If this thread or `stream` is capturing, it breaks that capture.
cudaError_t refuse_during_capture(Stream* stream = nullptr);

// Whether this thread's work is meant for a capture. If it runs at once, the graph will lack it.
bool belongs_in_a_capture();

}  // namespace sim
