#include "network_group.h"

#include <algorithm>
#include <cstring>

namespace shardwise {
namespace {

// A second hop takes about as long as sending this much over gigabit Ethernet.
constexpr size_t kHopBytes = 16 << 10;
constexpr uint64_t kGatherTag = ~uint64_t(0), kBroadcastTag = kGatherTag - 1;  // a sum's tag is its size

int host_of(int rank, const std::vector<std::pair<int, int>>& hosts) {
  return int(std::count_if(hosts.begin(), hosts.end(), [&](const auto& host) { return host.first <= rank; })) - 1;
}

void append_with_size(std::string& packed, std::string_view message) {
  const uint64_t size = message.size();
  packed.append(reinterpret_cast<const char*>(&size), sizeof(size)).append(message);
}

std::vector<std::string> unpacked(std::string_view packed) {
  std::vector<std::string> messages;
  for (uint64_t size; packed.size() >= sizeof(size); packed.remove_prefix(sizeof(size) + messages.back().size())) {
    std::memcpy(&size, packed.data(), sizeof(size));
    messages.emplace_back(packed.substr(sizeof(size), size));
  }
  return messages;
}

}  // namespace

class NetworkGroup::Stopwatch {
 public:
  explicit Stopwatch(NetworkGroup& group) : group_(group) {}
  ~Stopwatch() { group_.spent_ += std::chrono::steady_clock::now() - started_; }

 private:
  NetworkGroup& group_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

// In one hop, each host sums all of it. In two, each sums a part (reduce-scatter) and hands that round (all-gather).
struct NetworkGroup::Segment {
  float* values;
  size_t size;
  int hosts;

  bool is_in_parts() const { return size * sizeof(float) * (hosts - 1) * (hosts - 2) / hosts > kHopBytes; }
  float* part(int host) const { return is_in_parts() ? values + size * host / hosts : values; }
  size_t length(int host) const { return is_in_parts() ? part(host + 1) - part(host) : size; }
  size_t bytes(int host) const { return length(host) * sizeof(float); }
};

NetworkGroup::NetworkGroup(SharedGroup* local, int rank, const std::vector<std::pair<int, int>>& hosts,
                           uint64_t* heartbeat, WaitStyle style, const Kernels& kernels, double timeout)
    : local_(local && local->ranks() > 1 ? local : nullptr),
      hosts_(int(hosts.size())),
      host_(host_of(rank, hosts)),
      speaks_(hosts.at(host_).first == rank),
      links_(rank, hosts, timeout),
      heartbeat_(heartbeat),
      style_(style),
      kernels_(kernels) {}

template <class Body>
void NetworkGroup::for_other_hosts(Body body) {
  for (int host = 0; host < hosts_; ++host) {
    if (host != host_) body(host);
  }
}

// An exchange counts as two phases. A rank that is kept waiting takes the first early, which a frozen one cannot.
Patience NetworkGroup::patience(Lookahead* lookahead) {
  return {style_.spin, lookahead, [this] { beat(!std::exchange(has_stalled_, true)); }};
}

void NetworkGroup::end_exchange() { beat(2 - std::exchange(has_stalled_, false)); }

NetworkGroup::Segment NetworkGroup::segment_at(float* values, size_t count, size_t first) const {
  return {values + first, std::min(kSegmentFloats, count - first), hosts_};
}

void NetworkGroup::post_segments(float* values, size_t count, size_t end, Lookahead* lookahead) {
  if (posted_ == 0) beat();
  for (; posted_ < end; beat()) {
    const Segment segment = segment_at(values, count, posted_);
    if (local_) local_->all_reduce(segment.values, segment.size, 0, lookahead);
    if (speaks_) for_other_hosts([&](int host) { links_.send(host, segment.part(host), segment.bytes(host)); });
    posted_ += segment.size;
  }
}

// Without patience, it stops at the first segment that has not arrived.
void NetworkGroup::add_segments(float* values, size_t count, const Patience* patience) {
  for (; added_ < posted_; end_exchange()) {
    const Segment segment = segment_at(values, count, added_);
    const size_t length = segment.length(host_), later = (posted_ - added_ - 1) / kSegmentFloats;
    if (speaks_) {
      if (received_.size() < hosts_ * length) received_.resize(hosts_ * length);
      const auto from = [&](int host) { return received_.data() + host * length; };
      if (!is_receiving_) for_other_hosts([&](int host) { links_.receive(host, from(host), segment.bytes(host_)); });
      is_receiving_ = true;
      if (patience) links_.complete(count, *patience, later);
      if (!patience && !links_.try_to_complete(count, later)) return;
      is_receiving_ = false;
      float* const own = segment.part(host_);
      const float* sum = host_ == 0 ? own : from(0);
      for (int host = 1; host < hosts_; ++host) {
        float* const out = host == hosts_ - 1 ? own : from(host_);
        kernels_.add(sum, host == host_ ? own : from(host), out, length);
        sum = out;
      }
    }
    added_ += segment.size;
  }
}

void NetworkGroup::gather_parts(float* values, size_t count, const Patience& patience) {
  std::vector<Segment> segments;
  for (size_t first = 0; first < count; first += kSegmentFloats) {
    const Segment segment = segment_at(values, count, first);
    if (!segment.is_in_parts()) continue;
    segments.push_back(segment);
    if (speaks_) for_other_hosts([&](int host) { links_.send(host, segment.part(host_), segment.bytes(host_)); });
  }
  size_t later = segments.size();
  for (const Segment& segment : segments) {
    if (speaks_) {
      for_other_hosts([&](int host) { links_.receive(host, segment.part(host), segment.bytes(host)); });
      links_.complete(count, patience, --later);
    }
    end_exchange();
  }
}

// The kernel sends from its own buffers while we compute. A thread that did so would take a core from the team.
void NetworkGroup::send_ahead(float* values, size_t count, size_t ready) {
  const size_t end = ready / kSegmentFloats * kSegmentFloats;
  if (end <= posted_) return;
  const Stopwatch stopwatch(*this);
  post_segments(values, count, end, nullptr);
  try {
    add_segments(values, count, nullptr);
  } catch (const PeerFailed&) {  // the links keep it
  }
}

void NetworkGroup::all_reduce(float* values, size_t count, Lookahead* lookahead) {
  const Stopwatch stopwatch(*this);
  const Patience waiting = patience(lookahead);
  links_.raise_earlier_failure();
  post_segments(values, count, count, lookahead);
  add_segments(values, count, &waiting);
  posted_ = added_ = 0;
  gather_parts(values, count, waiting);
  if (local_) local_->broadcast(values, count, lookahead);
}

std::vector<std::string> NetworkGroup::all_gather(std::string_view message) {
  const Stopwatch stopwatch(*this);
  std::vector<std::string> by_host(hosts_);
  std::string& own = by_host[host_];
  beat();
  if (!local_) append_with_size(own, message);
  for (const std::string& each : local_ ? local_->all_gather(message) : std::vector<std::string>()) append_with_size(own, each);
  beat();
  std::string all;
  if (speaks_) {
    for_other_hosts([&](int host) { links_.send(host, own.data(), own.size()), links_.receive(host, by_host[host]); });
    links_.complete(kGatherTag, patience());
    for (const std::string& each : by_host) all += each;
  }
  end_exchange();
  return unpacked(local_ ? local_->broadcast(all) : all);
}

std::string NetworkGroup::broadcast(std::string_view message) {
  const Stopwatch stopwatch(*this);
  std::string first(message);
  beat();
  if (speaks_) {
    if (host_ == 0) for_other_hosts([&](int host) { links_.send(host, first.data(), first.size()); });
    if (host_ != 0) links_.receive(0, first);
    links_.complete(kBroadcastTag, patience());
  }
  end_exchange();
  return local_ ? local_->broadcast(first) : first;
}

}  // namespace shardwise
