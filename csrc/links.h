// Messages between hosts, on TCP connections whose other ends have already proved that they belong to the job.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "counter.h"

namespace shardwise {

// Its text goes on from "Rank N".
struct PeerFailed : std::runtime_error {
  PeerFailed(int rank, const std::string& cause) : std::runtime_error(cause), rank(rank) {}
  int rank;
};

struct Patience {
  bool spins;  // before it yields, and then sleeps
  Lookahead* lookahead;
  std::function<void()> on_stall;  // called if nothing has moved for a noticeable time
};

// Messages are posted, and then all travel at once. So no two hosts can block each other, whatever the sizes.
// Any number may be on their way to a host, and one from it. Each has a checksum, since TCP's has only 16 bits.
class Links {
 public:
  // For each host: its first rank, and a connected socket, which is duplicated. This host's own is -1.
  // A host whose kernel acknowledges nothing for `timeout` seconds is lost. A busy one may take any time.
  Links(int rank, const std::vector<std::pair<int, int>>& peers, double timeout);
  Links(const Links&) = delete;
  ~Links();

  void send(int host, const void* data, size_t bytes);
  void receive(int host, void* data, size_t bytes);
  void receive(int host, std::string& of_any_size);
  // Waits for all but the last `later` messages to each host. Both ends must give the same tag.
  // After one failure, every call fails.
  void complete(uint64_t tag, const Patience& patience, size_t later = 0);
  bool try_to_complete(uint64_t tag, size_t later);  // without waiting
  void raise_earlier_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  struct Header {
    uint64_t tag, bytes, data_checksum, checksum;  // the last covers the others, so that `bytes` can be trusted
  };
  struct Transfer {
    bool is_pending = false;
    Header header{};
    char* data = nullptr;
    size_t bytes = 0, done = 0;  // `done` includes the header
    std::string* grown = nullptr;
  };
  struct Peer {
    int rank, socket;
    std::deque<Transfer> out;
    Transfer in;
  };

  bool move_all(uint64_t tag);
  bool is_complete(size_t later) const;
  bool move(Peer& peer, Transfer& transfer, uint64_t tag);
  void take_header(const Peer& peer, Transfer& transfer, uint64_t tag);
  bool sleep();
  void check_alive(const Peer& peer);
  [[noreturn]] void fail(const Peer& peer, const std::string& cause);
  [[noreturn]] void lose(const Peer& peer, const std::string& reason);

  const int rank_;
  const double timeout_;
  std::vector<Peer> peers_;
  std::exception_ptr failure_;
};

}  // namespace shardwise
