// A cache that is split by position: each block of a sequence has kPanel slots on each of the ranks, in turn.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace shardwise {

struct Spread {
  int rank = 0, ranks = 1;

  bool keeps(int slot) const { return slot / kPanel % ranks == rank; }
  // A rank counts the slots that it keeps from 0, and so finds them in a sequence's blocks as if it had them all.
  int kept_before(int slot) const {
    return slot / (kPanel * ranks) * kPanel + std::clamp(slot % (kPanel * ranks) - kPanel * rank, 0, kPanel);
  }
  int slot_of(int kept) const { return (kept / kPanel * ranks + rank) * kPanel + kept % kPanel; }
};

}  // namespace shardwise
