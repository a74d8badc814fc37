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
Patience NetworkGroup::patience(Lookahead* lookahead, bool in_background) {
  return {!in_background, style_.spin, lookahead, [this] { beat(!std::exchange(has_stalled_, true)); }};
}

void NetworkGroup::end_exchange() { beat(2 - std::exchange(has_stalled_, false)); }

void NetworkGroup::sum_within_host(float* values, size_t end, Lookahead* lookahead) {
  if (summed_ == 0) beat();
  for (; summed_ < end; beat()) {
    const size_t size = std::min(kSegmentFloats, end - summed_);
    if (local_) local_->all_reduce(values + summed_, size, 0, lookahead);
    summed_ += size;
  }
}

void NetworkGroup::sum_across_hosts(float* values, size_t count, size_t first, size_t end, const Patience& patience) {
  for (; first < end; first += kSegmentFloats) {
    if (speaks_) sum_segment(values + first, std::min(kSegmentFloats, end - first), count, patience);
    end_exchange();
  }
}

// In one hop, each host sums everything. In two, each sums a part (reduce-scatter) and hands it round (all-gather).
void NetworkGroup::sum_segment(float* values, size_t size, uint64_t tag, const Patience& patience) {
  const size_t saved_bytes = size * sizeof(float) * (hosts_ - 1) * (hosts_ - 2) / hosts_;
  const bool in_parts = saved_bytes > kHopBytes;
  const auto part = [&](int host) { return in_parts ? values + size * host / hosts_ : values; };
  const auto length = [&](int host) { return in_parts ? size_t(part(host + 1) - part(host)) : size; };
  float* const own = part(host_);
  const size_t own_length = length(host_);
  if (received_.size() < hosts_ * own_length) received_.resize(hosts_ * own_length);
  const auto from = [&](int host) { return received_.data() + host * own_length; };

  for_other_hosts([&](int host) {
    links_.send(host, part(host), length(host) * sizeof(float));
    links_.receive(host, from(host), own_length * sizeof(float));
  });
  links_.complete(tag, patience);
  const float* sum = host_ == 0 ? own : from(0);
  for (int host = 1; host < hosts_; ++host) {
    float* const out = host == hosts_ - 1 ? own : from(host_);
    kernels_.add(sum, host == host_ ? own : from(host), out, own_length);
    sum = out;
  }
  if (!in_parts) return;
  for_other_hosts([&](int host) {
    links_.send(host, own, own_length * sizeof(float));
    links_.receive(host, part(host), length(host) * sizeof(float));
  });
  links_.complete(tag, patience);
}

void NetworkGroup::send_ahead(float* values, size_t count, size_t ready) {
  const size_t first = summed_, end = ready / kSegmentFloats * kSegmentFloats;
  if (end <= first) return;
  const Stopwatch stopwatch(*this);
  sum_within_host(values, end, nullptr);
  if (!speaks_) return sum_across_hosts(values, count, first, end, {});
  ahead_ = std::async([=, earlier = std::move(ahead_)]() mutable {
    if (earlier.valid()) earlier.get();
    sum_across_hosts(values, count, first, end, patience(nullptr, true));
  });
}

void NetworkGroup::all_reduce(float* values, size_t count, Lookahead* lookahead) {
  const Stopwatch stopwatch(*this);
  const size_t first = summed_;
  sum_within_host(values, count, lookahead);
  summed_ = 0;
  if (ahead_.valid()) ahead_.get();
  sum_across_hosts(values, count, first, count, patience(lookahead));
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
