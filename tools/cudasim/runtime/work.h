// Work for a stream. This is all that the ATen wrapper needs of the runtime.
//
// Work runs on the host at the moment it is issued. When a GPU would have run it is worked out apart:
// races.h says whether that order was guaranteed, and timeline.h how long it would have taken.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

namespace sim {

struct Access {
  const void* address;
  size_t bytes;
  bool writes;
};

// Which of the card's rates applies.
enum class Arithmetic { half, tf32, fp32, fp64 };

struct Cost {
  double bytes = 0;
  double flops = 0;
  Arithmetic arithmetic = Arithmetic::fp32;
  bool attention = false;
  int launches = 1;
};

// Without `compute` the kernel is timed and checked all the same, and leaves zeros where it writes.
void launch(void* stream, std::string name, std::vector<Access> accesses, Cost cost,
            std::function<void()> compute);

// The host memory that holds the values behind a device address. Other addresses stay as they are.
char* backing(const void* address);

// Tensors of more bytes than this are not computed, unless they hold indices or masks.
size_t largest_value();

bool is_capturing(void* stream);
bool any_pinned();

// Reports a race if the memory is pinned and a stream may still be using it.
void host_touches(const std::string& name, const Access& access);

// While this thread is muted, its launches and copies are counted here and do nothing.
struct Muting {
  bool on = false;
  int launches = 0;
};
Muting& muting();

// Set while this thread copies indices or masks, which are moved whatever their size.
bool& copying_indices();

}  // namespace sim
