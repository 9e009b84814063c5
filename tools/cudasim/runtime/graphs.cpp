#include "graphs.h"

#include <pthread.h>

#include <cstring>
#include <map>
#include <utility>

namespace sim {
namespace {

// What each node adds to the host's cost of launching a graph.
constexpr double NODE_SECONDS = 0.1e-6;

// What cudaGraph_t and cudaGraphExec_t point to. Either may be destroyed first.
using GraphHandle = std::shared_ptr<Graph>;

struct OpenCapture {
  GraphHandle* handle;
  pthread_t thread;
  bool relaxed;
};

auto& open_captures = immortal<std::map<Graph*, OpenCapture>>();
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Graph& graph_of(void* handle) { return **static_cast<GraphHandle*>(handle); }

Graph* this_threads_capture() {
  for (auto& [graph, capture] : open_captures) {
    if (pthread_equal(capture.thread, pthread_self())) return graph;
  }
  return nullptr;
}

cudaError_t break_capture(Graph& graph, cudaError_t error) {
  graph.broken = true;
  return fail(error);
}

void add_branch(Graph& graph, Stream& stream) {
  graph.branches.push_back({&graph, int(graph.branches.size()), &stream});
  stream.branch = &graph.branches.back();
}

// The first branch runs in the launching stream's queue, and the others beside it.
Queue& queue_for(Stream& stream, int branch) {
  static auto& side_queues = immortal<std::map<std::pair<int, int>, Queue>>();
  if (branch == 0) return stream.queue;
  return side_queues.try_emplace({stream.id, branch}, Queue{stream.queue.device}).first->second;
}

void time_launch(Graph& graph, Stream& stream) {
  host_spends(LAUNCH_SECONDS + graph.nodes.size() * NODE_SECONDS);
  std::map<Mark*, SharedMark> marks;  // each launch reaches them anew
  for (const Node& node : graph.nodes) {
    Task task = node.task;
    if (task.kind == Task::reach) marks[task.mark.get()] = std::make_shared<Mark>();
    if (task.mark) task.mark = marks.at(task.mark.get());
    push(queue_for(stream, node.branch), task);
  }
}

}  // namespace

void capture_work(Branch& branch, Work work) {
  Tick tick = branch.order.advance(branch.index);
  for (const Access& access : work.accesses) {
    branch.graph->history.check(work.name, access, branch.order);
    branch.graph->history.record(work.name, access, tick);
  }
  Task task{Task::run, work.engine, work.seconds};
  branch.graph->nodes.push_back({branch.index, task, std::move(work)});
}

SharedMark capture_mark(Branch& branch) {
  auto mark = std::make_shared<Mark>();
  branch.graph->nodes.push_back({branch.index, {.kind = Task::reach, .mark = mark}});
  return mark;
}

cudaError_t capture_wait(cudaStream_t handle, Graph* graph, const Order& order, SharedMark mark) {
  Stream& stream = stream_of(handle);
  if (graph && !graph->open) return fail(cudaErrorInvalidValue);
  if (stream.branch && stream.branch->graph != graph) {
    return break_capture(*stream.branch->graph, cudaErrorStreamCaptureIsolation);
  }
  if (!handle || handle == cudaStreamLegacy) return break_capture(*graph, cudaErrorStreamCaptureImplicit);
  if (!stream.branch) add_branch(*graph, stream);
  stream.branch->order.join(order);
  graph->nodes.push_back({stream.branch->index, {.kind = Task::await, .mark = mark}});
  return cudaSuccess;
}

cudaError_t refuse_during_capture(Stream* stream) {
  if (stream && stream->branch) {
    return break_capture(*stream->branch->graph, cudaErrorStreamCaptureUnsupported);
  }
  Graph* graph = this_threads_capture();
  if (!graph || open_captures.at(graph).relaxed || thread_mode == cudaStreamCaptureModeRelaxed) {
    return cudaSuccess;
  }
  return break_capture(*graph, cudaErrorStreamCaptureUnsupported);
}

bool belongs_in_a_capture() {
  if (open_captures.empty()) return false;
  // Backward runs on a thread of torch's. Other threads, such as a data loader's, have work of their own.
  char name[16] = "";
  pthread_getname_np(pthread_self(), name, sizeof name);
  return this_threads_capture() || strstr(name, "pt_autograd");
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Lock lock;
  static unsigned long long last_id = 0;
  Stream& stream = stream_of(handle);
  if (stream.branch) return fail(cudaErrorIllegalState);
  auto graph = std::make_shared<Graph>();
  graph->id = ++last_id;
  add_branch(*graph, stream);
  open_captures[graph.get()] = {new GraphHandle(graph), pthread_self(), mode == cudaStreamCaptureModeRelaxed};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* captured) {
  std::unique_ptr<GraphHandle> owner;  // a graph's tensors must be released without the lock
  Lock lock;
  *captured = nullptr;
  Branch* origin = stream_of(handle).branch;
  if (!origin) return fail(cudaErrorIllegalState);
  if (origin->index != 0) return break_capture(*origin->graph, cudaErrorStreamCaptureUnmatched);
  Graph& graph = *origin->graph;
  owner.reset(open_captures.extract(&graph).mapped().handle);
  graph.open = false;
  bool joined = true;
  for (Branch& branch : graph.branches) {
    joined &= origin->order.includes(branch.order.latest(branch.index));
    branch.stream->branch = nullptr;
  }
  if (graph.broken) return fail(cudaErrorStreamCaptureInvalidated);
  if (!joined) return fail(cudaErrorStreamCaptureUnjoined);
  *captured = reinterpret_cast<cudaGraph_t>(owner.release());
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* captured, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t* dependencies) {
  Lock lock;
  Branch* branch = stream_of(handle).branch;
  *status = cudaStreamCaptureStatusNone;
  if (dependencies) *dependencies = 0;
  if (!branch) return cudaSuccess;
  *status = branch->graph->broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  if (id) *id = branch->graph->id;
  if (captured) *captured = reinterpret_cast<cudaGraph_t>(open_captures.at(branch->graph).handle);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph_of(graph).nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  *ready = reinterpret_cast<cudaGraphExec_t>(new GraphHandle(graph_of(graph).shared_from_this()));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete reinterpret_cast<GraphHandle*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete reinterpret_cast<GraphHandle*>(graph);
  return cudaSuccess;
}

// Races between branches were sought during the capture. To all other work, a graph is part of one stream.
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t handle) {
  Graph& graph = graph_of(ready);
  Stream& stream = stream_of(handle);
  {
    Lock lock;
    if (stream.branch) return refuse_during_capture(&stream);
    count("graph launches");
    time_launch(graph, stream);
  }
  for (const Node& node : graph.nodes) {
    if (node.work) perform(stream, *node.work);
  }
  return cudaSuccess;
}

}  // extern "C"
}  // namespace sim
