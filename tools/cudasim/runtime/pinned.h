// Pinned host memory: the only host memory that a stream can use after the call has returned.
#pragma once

#include <optional>

#include "spans.h"

namespace sim {

// The allocation or registration that holds this address.
std::optional<Span> pinned_region(const void* address);

inline bool is_pinned(const void* address) { return pinned_region(address).has_value(); }

}  // namespace sim
