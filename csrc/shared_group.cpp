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

void SharedGroup::open_lanes(int threads) {
  int lanes = kMostLanes;
  for (const std::string& each : all_gather(std::to_string(threads))) lanes = std::min(lanes, std::stoi(each));
  later_slot_bytes_ = std::min(kSlotBytes, kLaterLanesBytes / (2 * lanes) / 128 * 128);
  lanes_ = lanes;
}

char* SharedGroup::slot(int rank, int lane, bool next) const {
  const size_t start = lane ? 2 * (kSlotBytes + (lane - 1) * later_slot_bytes_) : 0;
  return seats_[rank].slots + start + (rounds_[lane].number + next) % 2 * slot_bytes(lane);
}

void SharedGroup::beat(int lane) {
  if (lane == 0) *heartbeat_ = *heartbeat_ + 1;
}

void SharedGroup::meet(int lane, Lookahead* lookahead) {
  beat(lane);
  const uint32_t round = ++rounds_[lane].number;
  seats_[rank_].rounds[lane].publish(round);
  const auto arrived = std::chrono::steady_clock::now();
  for (int rank = 0; rank < ranks_; ++rank) seats_[rank].rounds[lane].wait_for(round, style_, lookahead);
  if (lane == 0) waited_ += std::chrono::steady_clock::now() - arrived;
}

void SharedGroup::sum_slots(int lane, float* out, size_t first, size_t count) {
  const float* sum = floats(0, lane) + first;
  for (int rank = 1; rank < ranks_; ++rank) {
    kernels_.add(sum, floats(rank, lane) + first, out, count);
    sum = out;
  }
}

void SharedGroup::reduce_in_parts(int lane, float* values, size_t count) {
  const auto start = [&](int rank) { return count * rank / ranks_; };
  sum_slots(lane, floats(rank_, lane, true), start(rank_), start(rank_ + 1) - start(rank_));
  meet(lane);
  for (int rank = 0; rank < ranks_; ++rank) {
    std::copy_n(floats(rank, lane), start(rank + 1) - start(rank), values + start(rank));
  }
}

void SharedGroup::all_reduce(float* values, size_t count, int lane, Lookahead* lookahead) {
  if (ranks_ == 1) return beat(lane);
  const size_t slot_floats = slot_bytes(lane) / sizeof(float);
  for (size_t done = 0; done < count; done += slot_floats) {
    const size_t size = std::min(slot_floats, count - done);
    std::copy_n(values + done, size, floats(rank_, lane, true));
    meet(lane, lookahead);
    if (ranks_ > 2 && size >= kSumInPartsFrom) {
      reduce_in_parts(lane, values + done, size);
    } else {
      sum_slots(lane, values + done, 0, size);
    }
  }
}

void SharedGroup::broadcast(float* values, size_t count, Lookahead* lookahead, int source) {
  constexpr size_t kSlotFloats = kSlotBytes / sizeof(float);
  for (size_t done = 0; done < count; done += kSlotFloats) {
    const size_t size = std::min(kSlotFloats, count - done);
    if (rank_ == source) std::copy_n(values + done, size, floats(source, 0, true));
    meet(0, lookahead);
    if (rank_ != source) std::copy_n(floats(source, 0), size, values + done);
  }
}

std::vector<std::string> SharedGroup::all_gather(std::string_view message) {
  std::vector<std::string> messages(ranks_);
  const uint32_t& round = rounds_[0].number;
  for (bool more = true; more;) {
    seats_[rank_].message_bytes[(round + 1) & 1] = message.size();
    message.remove_prefix(message.copy(slot(rank_, 0, true), kSlotBytes));
    meet(0);
    more = false;
    for (int rank = 0; rank < ranks_; ++rank) {
      const size_t left = seats_[rank].message_bytes[round & 1];
      messages[rank].append(slot(rank, 0), std::min(left, kSlotBytes));
      more |= left > kSlotBytes;
    }
  }
  return messages;
}

}  // namespace shardwise
