// Copies. One to pinned memory leaves NaNs there until the host has waited for it, and only then lands.
// So reading too early gives wrong values even where no operator is watching, as in NumPy or a file write.
#pragma once

#include "spans.h"

namespace sim {

void land_finished_copies();
void land_copies_within(Span span);

}  // namespace sim
