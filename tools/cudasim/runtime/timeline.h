// The virtual clock: a discrete-event simulation of the queues and engines of each device.
//
// There is one time, the host's. It moves when the host pays for a call or waits, and the devices work
// through their queues meanwhile. Time that the program spends between calls is not counted.
#pragma once

#include <deque>
#include <memory>

namespace sim {

// Each runs one task at a time. So kernels of two streams take turns, as kernels that fill the card do.
enum class Engine { compute, to_device, to_host };

// A point in a queue, and when the device reached it.
struct Mark {
  bool reached = false;
  double seconds = 0;
};
using SharedMark = std::shared_ptr<Mark>;

struct Task {
  enum { run, reach, await } kind;
  Engine engine = Engine::compute;
  double seconds = 0;  // still to run, at the engine's full rate
  SharedMark mark = nullptr;
};

// A stream as the clock sees it.
struct Queue {
  int device;
  std::deque<Task> tasks = {};
  double busy_seconds = 0;
};

void push(Queue& queue, Task task);

// Marks the present end of the queue.
SharedMark mark_end(Queue& queue);

void host_spends(double seconds);
void host_awaits(const Mark& mark);

// Lets every queue finish, and returns the time then.
double drain();

}  // namespace sim
