#include "timeline.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "cards.h"
#include "process.h"

namespace sim {
namespace {

constexpr double FOREVER = std::numeric_limits<double>::infinity();

double now = 0;

// The queues that have tasks. One that finishes a task goes to the back, so that engines are shared fairly.
auto& active = immortal<std::vector<Queue*>>();
Queue* engine_users[MOST_DEVICES][3];

Queue*& user_of(int device, Engine engine) { return engine_users[device][int(engine)]; }

bool is_running(Queue* queue) { return user_of(queue->device, queue->tasks.front().engine) == queue; }

double speed_of(Queue* queue) {
  bool both_ways = user_of(queue->device, Engine::to_device) && user_of(queue->device, Engine::to_host);
  bool copies = queue->tasks.front().engine != Engine::compute;
  return copies && both_ways ? card().duplex_link_gbps / card().link_gbps : 1;
}

// Passes the tasks at the front that take no time. Returns whether there were any.
bool pass_marks(Queue& queue) {
  size_t before = queue.tasks.size();
  while (!queue.tasks.empty() && queue.tasks.front().kind != Task::run) {
    Task& task = queue.tasks.front();
    if (task.kind == Task::reach) *task.mark = {true, now};
    if (!task.mark->reached) break;
    queue.tasks.pop_front();
  }
  return queue.tasks.size() < before;
}

void start_what_can() {
  for (bool moved = true; moved;) {
    moved = false;
    for (Queue* queue : active) moved |= pass_marks(*queue);
  }
  std::erase_if(active, [](Queue* queue) { return queue->tasks.empty(); });
  for (Queue* queue : active) {
    Task& task = queue->tasks.front();
    if (task.kind == Task::run && !user_of(queue->device, task.engine)) {
      user_of(queue->device, task.engine) = queue;
    }
  }
}

// Moves time on until a task ends, or by `most` seconds if that is sooner. Returns by how much.
double step(double most) {
  Queue* first = nullptr;
  double seconds = most;
  for (Queue* queue : active) {
    if (!is_running(queue)) continue;
    double left = queue->tasks.front().seconds / speed_of(queue);
    if (left > seconds) continue;
    seconds = std::max(left, 0.0);
    first = queue;
  }
  now += seconds;
  for (Queue* queue : active) {
    if (!is_running(queue)) continue;
    queue->tasks.front().seconds -= seconds * speed_of(queue);
    queue->busy_seconds += seconds;
  }
  if (!first) return seconds;
  user_of(first->device, first->tasks.front().engine) = nullptr;
  first->tasks.pop_front();
  std::erase(active, first);
  active.push_back(first);
  start_what_can();
  return seconds;
}

}  // namespace

void push(Queue& queue, Task task) {
  queue.tasks.push_back(std::move(task));
  if (queue.tasks.size() > 1) return;
  active.push_back(&queue);
  start_what_can();
}

SharedMark mark_end(Queue& queue) {
  auto mark = std::make_shared<Mark>();
  push(queue, {.kind = Task::reach, .mark = mark});
  return mark;
}

void host_spends(double seconds) {
  while (seconds > 0) seconds -= step(seconds);
}

void host_awaits(const Mark& mark) {
  while (!mark.reached) step(FOREVER);
}

double drain() {
  while (!active.empty()) step(FOREVER);
  return now;
}

}  // namespace sim
