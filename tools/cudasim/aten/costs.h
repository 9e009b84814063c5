// The arithmetic and the memory traffic of an operator, for the clock.
#pragma once

#include "tensors.h"

namespace sim {

Cost cost_of(const c10::FunctionSchema& schema, Values arguments, Values results);

}  // namespace sim
