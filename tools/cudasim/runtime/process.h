// What every part of the runtime shares: one lock, the counts, and each thread's device and last error.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>

namespace sim {

// Guards all of the runtime's state. Never hold it while a kernel computes, which may need Python's lock.
struct Lock {
  Lock();
  ~Lock();
};

// The state outlives static destructors, since torch's threads call the runtime until the very end.
template <class T>
T& immortal() {
  return *new T();
}

void count(const std::string& what, double amount = 1);

// Counts it, prints it the first time, and appends it to the file that CUDASIM_FAULT_LOG names.
void fault(const std::string& what);

int& current_device();

// Keeps the error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

size_t setting(const char* name, size_t otherwise);

}  // namespace sim
