// Which bytes hold computed values.
//
// A skipped kernel leaves zeros, on pages that cost the host nothing. A large copy moves only what was
// computed, so token ids survive a trip to the host and back while gigabytes of activations cost nothing.
#pragma once

#include "spans.h"

namespace sim {

void mark_computed(Span span);
std::vector<Span> computed_within(Span span);

// Zeroes what was computed there, and gives its pages back.
void drop_values(Span span);

// For memory that is going away.
void forget_values(Span span);

}  // namespace sim
