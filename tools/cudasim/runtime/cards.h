// The cards that can be simulated. CUDASIM_CARD chooses one.
#pragma once

#include "work.h"

namespace sim {

constexpr int MOST_DEVICES = 8;

struct Card {
  const char* key;
  const char* name;
  size_t memory_mib;
  int multiprocessors;
  int major;
  int minor;
  int clock_khz;
  int memory_clock_khz;
  int bus_bits;
  int l2_mib;
  int threads_per_multiprocessor;
  int shared_kib_per_multiprocessor;

  // What a training step sustains, which is less than the data sheet's peak.
  double half_tflops;
  double attention_tflops;  // fused attention in half precision
  double fp32_tflops;
  double fp64_tflops;
  double memory_gbps;
  double link_gbps;
  double duplex_link_gbps;  // each way, while both directions run
};

const Card& card();
double kernel_seconds(const Cost& cost);

}  // namespace sim
