#include "process.h"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <utility>

namespace sim {
namespace {

std::recursive_mutex* mutex = new std::recursive_mutex;
auto& counts = immortal<std::map<std::string, double>>();
auto& printed_faults = immortal<std::set<std::string>>();
thread_local cudaError_t last_error = cudaSuccess;

// A data loader forks while other threads may hold the lock.
__attribute__((constructor)) void survive_forks() {
  auto before = [] { mutex->lock(); };
  auto in_parent = [] { mutex->unlock(); };
  auto in_child = [] { mutex = new std::recursive_mutex; };
  pthread_atfork(before, in_parent, in_child);
}

}  // namespace

Lock::Lock() { mutex->lock(); }
Lock::~Lock() { mutex->unlock(); }

void count(const std::string& what, double amount) {
  Lock lock;
  counts[what] += amount;
}

void fault(const std::string& what) {
  Lock lock;
  count(what);
  if (printed_faults.insert(what).second) fprintf(stderr, "cudasim: %s\n", what.c_str());
  const char* path = getenv("CUDASIM_FAULT_LOG");
  if (FILE* log = path ? fopen(path, "a") : nullptr) {
    fprintf(log, "%s\n", what.c_str());
    fclose(log);
  }
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

size_t setting(const char* name, size_t otherwise) {
  const char* text = getenv(name);
  if (!text || !*text) return otherwise;
  char* rest;
  size_t value = strtoull(text, &rest, 10);
  if (*rest || *text == '-') {
    fprintf(stderr, "cudasim: %s must be a whole number, but is '%s'\n", name, text);
    _Exit(2);
  }
  return value;
}

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

void sim_fault(const char* what) { fault(what); }

// One line for each count since the last call: its name, a tab and its value.
const char* sim_take_counts() {
  Lock lock;
  thread_local std::string text;
  text.clear();
  for (auto& [name, amount] : counts) text += name + "\t" + std::to_string(long(amount)) + "\n";
  counts.clear();
  return text.c_str();
}

}  // extern "C"
}  // namespace sim
