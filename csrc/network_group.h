// Collectives between ranks on several hosts. Each host's first rank speaks for the others.
#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "kernels.h"
#include "links.h"
#include "shared_group.h"

namespace shardwise {

class NetworkGroup {
 public:
  // `local` has this host's ranks, and may be null if that is one. `rank`, `hosts` and `timeout` are as in Links,
  // though only a host's first rank has sockets. `heartbeat` counts phases, so a rank is behind those that wait for it.
  NetworkGroup(SharedGroup* local, int rank, const std::vector<std::pair<int, int>>& hosts, uint64_t* heartbeat,
               WaitStyle style, const Kernels& kernels, double timeout);

  // Sums each host's ranks in order, and then the hosts in order. So every rank gets the same bits, whatever the size.
  void all_reduce(float* values, size_t count, Lookahead* lookahead = nullptr);
  // The first `ready` values of the next all-reduce are final, so they can travel while the rest are computed.
  // Ranks need not agree on these calls. It waits for no other host, and leaves failures to the all-reduce.
  void send_ahead(float* values, size_t count, size_t ready);
  static bool is_worth_sending_ahead(size_t ready) { return ready >= kSegmentFloats; }

  std::vector<std::string> all_gather(std::string_view message);
  std::string broadcast(std::string_view message);  // the first rank's
  double seconds() const { return std::chrono::duration<double>(spent_).count(); }

 private:
  static constexpr size_t kSegmentFloats = 64 << 10;  // summed at a time, so that they are still in the cache

  class Stopwatch;
  struct Segment;

  void beat(uint64_t phases = 1) { __atomic_fetch_add(heartbeat_, phases, __ATOMIC_RELAXED); }
  Patience patience(Lookahead* lookahead = nullptr);
  void end_exchange();
  template <class Body>
  void for_other_hosts(Body body);

  Segment segment_at(float* values, size_t count, size_t first) const;
  void post_segments(float* values, size_t count, size_t end, Lookahead* lookahead);
  void add_segments(float* values, size_t count, const Patience* patience);
  void gather_parts(float* values, size_t count, const Patience& patience);

  SharedGroup* const local_;
  const int hosts_, host_;
  const bool speaks_;
  Links links_;
  uint64_t* const heartbeat_;
  const WaitStyle style_;
  const Kernels& kernels_;
  std::vector<float> received_;  // [hosts, size of this host's part]
  bool has_stalled_ = false;     // in this exchange
  // Of the all-reduce that is under way: the values that are summed within the host, and those that also have the
  // other hosts' added, at least in this host's part.
  size_t posted_ = 0, added_ = 0;
  bool is_receiving_ = false;  // the segment after those
  std::chrono::steady_clock::duration spent_{};
};

}  // namespace shardwise
