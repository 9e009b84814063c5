// Device memory. Its addresses fault on the host, as real ones do; the values are at `backing(address)`.
#pragma once

#include "spans.h"

namespace sim {

size_t capacity();
bool on_device(const void* address);

// False for device memory that was freed or never allocated.
bool is_mapped(Span span);

}  // namespace sim
