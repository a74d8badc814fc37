#include "shared_group.h"

#include <algorithm>
#include <cstring>

namespace shardwise {
namespace {

// Above this many floats, a second round costs less than every rank summing every slot.
constexpr size_t kSumInPartsFrom = 8192;

}  // namespace

SharedGroup::SharedGroup(void* mapping, int rank, int ranks, uint64_t* heartbeat, WaitStyle style,
                         const Kernels& kernels)
    : seats_(static_cast<Seat*>(mapping)),
      rank_(rank),
      ranks_(ranks),
      heartbeat_(heartbeat),
      style_(style),
      kernels_(kernels) {}

void SharedGroup::meet(Lookahead* lookahead) {
  *heartbeat_ = *heartbeat_ + 1;
  seats_[rank_].round.publish(++round_);
  const auto arrived = std::chrono::steady_clock::now();
  for (int rank = 0; rank < ranks_; ++rank) seats_[rank].round.wait_for(round_, style_, lookahead);
  waited_ += std::chrono::steady_clock::now() - arrived;
}

void SharedGroup::sum_slots(float* out, size_t first, size_t count) {
  const float* sum = floats(0, round_) + first;
  for (int rank = 1; rank < ranks_; ++rank) {
    kernels_.add(sum, floats(rank, round_) + first, out, count);
    sum = out;
  }
}

void SharedGroup::reduce_in_parts(float* values, size_t count) {
  const auto start = [&](int rank) { return count * rank / ranks_; };
  sum_slots(floats(rank_, round_ + 1), start(rank_), start(rank_ + 1) - start(rank_));
  meet();
  for (int rank = 0; rank < ranks_; ++rank) {
    std::copy_n(floats(rank, round_), start(rank + 1) - start(rank), values + start(rank));
  }
}

void SharedGroup::all_reduce(float* values, size_t count, Lookahead* lookahead) {
  if (ranks_ == 1) return meet();
  for (size_t done = 0; done < count; done += kSlotFloats) {
    const size_t size = std::min(kSlotFloats, count - done);
    std::copy_n(values + done, size, floats(rank_, round_ + 1));
    meet(lookahead);
    if (ranks_ > 2 && size >= kSumInPartsFrom) {
      reduce_in_parts(values + done, size);
    } else {
      sum_slots(values + done, 0, size);
    }
  }
}

std::vector<std::string> SharedGroup::all_gather(std::string_view message) {
  std::vector<std::string> messages(ranks_);
  for (bool more = true; more;) {
    seats_[rank_].message_bytes[(round_ + 1) & 1] = message.size();
    message.remove_prefix(message.copy(slot(rank_, round_ + 1), kSlotBytes));
    meet();
    more = false;
    for (int rank = 0; rank < ranks_; ++rank) {
      const size_t left = seats_[rank].message_bytes[round_ & 1];
      messages[rank].append(slot(rank, round_), std::min(left, kSlotBytes));
      more |= left > kSlotBytes;
    }
  }
  return messages;
}

}  // namespace shardwise
