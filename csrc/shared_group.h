// Collectives between the rank processes of one host, through a fixed-size shared mapping.
#pragma once

#include <chrono>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "counter.h"
#include "kernels.h"

namespace shardwise {

// Each round, a rank fills its slot, announces it, and reads the others'. Slots alternate: a rank
// that has seen everyone announce round n knows that nobody still reads round n - 1.
class SharedGroup {
 public:
  static size_t bytes_needed(int ranks) { return ranks * sizeof(Seat); }

  // `heartbeat` counts the rounds that this rank has entered; the caller watches it.
  SharedGroup(void* mapping, int rank, int ranks, uint64_t* heartbeat, WaitStyle style, const Kernels& kernels);

  // Sums in rank order, so every rank gets the same bits, whatever the size.
  void all_reduce(float* values, size_t count, Lookahead* lookahead = nullptr);
  std::vector<std::string> all_gather(std::string_view message);
  double seconds() const { return std::chrono::duration<double>(waited_).count(); }

 private:
  static constexpr size_t kSlotBytes = 128 << 10;  // two slots and their sum stay in L2
  static constexpr size_t kSlotFloats = kSlotBytes / sizeof(float);

  struct Seat {
    Counter round;
    alignas(128) uint64_t message_bytes[2];
    alignas(128) char slots[2][kSlotBytes];
  };

  char* slot(int rank, uint32_t round) const { return seats_[rank].slots[round & 1]; }
  float* floats(int rank, uint32_t round) const { return reinterpret_cast<float*>(slot(rank, round)); }
  void meet(Lookahead* lookahead = nullptr);
  void sum_slots(float* out, size_t first, size_t count);
  void reduce_in_parts(float* values, size_t count);

  Seat* const seats_;
  const int rank_, ranks_;
  volatile uint64_t* const heartbeat_;
  const WaitStyle style_;
  const Kernels& kernels_;
  uint32_t round_ = 0;
  std::chrono::steady_clock::duration waited_{};
};

}  // namespace shardwise
