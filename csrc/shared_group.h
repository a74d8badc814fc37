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
// A lane has its own slots and rounds, so a rank's threads can each reduce a part of a tensor, without meeting.
class SharedGroup {
 public:
  static size_t bytes_needed(int ranks) { return ranks * sizeof(Seat); }

  // `heartbeat` counts the rounds that this rank has entered on lane 0; the caller watches it.
  SharedGroup(void* mapping, int rank, int ranks, uint64_t* heartbeat, WaitStyle style, const Kernels& kernels);

  int ranks() const { return ranks_; }
  int lanes() const { return lanes_; }  // 0 until they are opened, though lane 0 always works
  // A collective, called once. Every rank gets as many lanes as the one with the fewest threads.
  void open_lanes(int threads);

  // Sums in rank order, so every rank gets the same bits, whatever the size and the lane.
  void all_reduce(float* values, size_t count, int lane = 0, Lookahead* lookahead = nullptr);
  std::vector<std::string> all_gather(std::string_view message);
  // The values of rank `source`, or the first rank's message.
  void broadcast(float* values, size_t count, Lookahead* lookahead = nullptr, int source = 0);
  std::string broadcast(std::string_view message) { return std::move(all_gather(rank_ ? "" : message).front()); }
  double seconds() const { return std::chrono::duration<double>(waited_).count(); }

 private:
  static constexpr size_t kSlotBytes = 128 << 10;  // two slots and their sum stay in L2
  static constexpr int kMostLanes = 128;
  static constexpr size_t kLaterLanesBytes = 2 << 20;  // for the slots of all the lanes but the first

  struct Seat {
    Counter rounds[kMostLanes];
    alignas(128) uint64_t message_bytes[2];
    alignas(128) char slots[2 * kSlotBytes + kLaterLanesBytes];
  };

  size_t slot_bytes(int lane) const { return lane ? later_slot_bytes_ : kSlotBytes; }
  // Of the lane's current round, or of the next.
  char* slot(int rank, int lane, bool next = false) const;
  float* floats(int rank, int lane, bool next = false) const { return reinterpret_cast<float*>(slot(rank, lane, next)); }
  void beat(int lane);
  void meet(int lane, Lookahead* lookahead = nullptr);
  void sum_slots(int lane, float* out, size_t first, size_t count);
  void reduce_in_parts(int lane, float* values, size_t count);

  Seat* const seats_;
  const int rank_, ranks_;
  volatile uint64_t* const heartbeat_;
  const WaitStyle style_;
  const Kernels& kernels_;
  int lanes_ = 0;
  size_t later_slot_bytes_ = 0;
  struct Round {
    uint32_t number = 0;
    char apart[124];  // from the other lanes' cache lines
  };
  std::vector<Round> rounds_ = std::vector<Round>(kMostLanes);
  std::chrono::steady_clock::duration waited_{};  // on lane 0
};

}  // namespace shardwise
