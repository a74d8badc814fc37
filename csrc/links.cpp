#include "links.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstring>
#include <numeric>
#include <system_error>
#include <thread>

namespace shardwise {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kSpinFor = 50us;
constexpr auto kYieldFor = 2ms;  // longer than a round trip, and than the gap between two steps
constexpr int kStallMilliseconds = 250;
constexpr int kFetchesPerLook = 16;
constexpr char kDamaged[] = "a message from it arrived damaged. Check the network's hardware";

// Each step is one-to-one, so a change within one word always shows. The lanes hide the multiplication's latency.
uint64_t checksum(const void* data, size_t bytes) {
  constexpr size_t kLanes = 8;
  const auto mix = [](uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    return state ^ state >> 32;
  };
  uint64_t lanes[kLanes] = {1, 2, 3, 4, 5, 6, 7, 8};
  const auto add_block = [&](const char* block) {
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint64_t word;
      std::memcpy(&word, block + lane * sizeof(word), sizeof(word));
      lanes[lane] = mix(lanes[lane], word);
    }
  };
  const char* next = static_cast<const char*>(data);
  for (size_t left = bytes / sizeof(lanes); left > 0; --left, next += sizeof(lanes)) add_block(next);
  char last[sizeof(lanes)] = {};
  std::copy_n(next, bytes % sizeof(lanes), last);
  add_block(last);
  return std::accumulate(lanes, lanes + kLanes, uint64_t(bytes), mix);
}

}  // namespace

Links::Links(int rank, const std::vector<std::pair<int, int>>& peers, double timeout) : rank_(rank), timeout_(timeout) {
  for (const auto& [peer, socket] : peers) {
    peers_.push_back({peer, socket < 0 ? -1 : fcntl(socket, F_DUPFD_CLOEXEC, 0), {}, {}});
    if (socket >= 0 && peers_.back().socket < 0) throw std::system_error(errno, std::generic_category());
  }
}

Links::~Links() {
  for (const Peer& peer : peers_) {
    if (peer.socket >= 0) close(peer.socket);
  }
}

void Links::send(int host, const void* data, size_t bytes) {
  const Header header{0, bytes, checksum(data, bytes), 0};
  peers_[host].out.push_back({true, header, static_cast<char*>(const_cast<void*>(data)), bytes});
}

void Links::receive(int host, void* data, size_t bytes) { peers_[host].in = {true, {}, static_cast<char*>(data), bytes}; }

void Links::receive(int host, std::string& of_any_size) { peers_[host].in = {true, {}, nullptr, 0, 0, &of_any_size}; }

bool Links::move_all(uint64_t tag) {
  raise_earlier_failure();
  bool has_moved = false;
  for (Peer& peer : peers_) {
    has_moved |= !peer.out.empty() && move(peer, peer.out.front(), tag);
    if (!peer.out.empty() && !peer.out.front().is_pending) peer.out.pop_front();
  }
  for (Peer& peer : peers_) has_moved |= peer.in.is_pending && move(peer, peer.in, tag);
  return has_moved;
}

bool Links::is_complete(size_t later) const {
  const auto is_done = [=](const Peer& peer) { return peer.out.size() <= later && !peer.in.is_pending; };
  return std::all_of(peers_.begin(), peers_.end(), is_done);
}

bool Links::try_to_complete(uint64_t tag, size_t later) {
  while (move_all(tag)) {}
  return is_complete(later);
}

void Links::complete(uint64_t tag, const Patience& patience, size_t later) {
  for (auto last_moved = Clock::now();;) {
    const bool has_moved = move_all(tag);
    if (is_complete(later)) return;
    const auto now = Clock::now();
    if (has_moved) {
      last_moved = now;
    } else if (now - last_moved > kYieldFor) {
      if (!sleep()) patience.on_stall();
    } else if (!patience.spins || now - last_moved > kSpinFor) {
      std::this_thread::yield();
    } else {
      for (int i = 0; patience.lookahead && i < kFetchesPerLook && patience.lookahead->fetch_more(); ++i) {}
    }
  }
}

// As much as the kernel takes or has, without waiting. Returns whether that was anything.
bool Links::move(Peer& peer, Transfer& transfer, uint64_t tag) {
  const bool sends = &transfer != &peer.in, lacks_header = transfer.done < sizeof(Header);
  if (sends && transfer.done == 0) {
    transfer.header.tag = tag;
    transfer.header.checksum = checksum(&transfer.header, offsetof(Header, checksum));
  }
  const size_t of_header = std::min(transfer.done, sizeof(Header)), of_data = transfer.done - of_header;
  iovec parts[] = {{reinterpret_cast<char*>(&transfer.header) + of_header, sizeof(Header) - of_header},
                   {transfer.data + of_data, transfer.bytes - of_data}};
  msghdr message{};
  message.msg_iov = parts, message.msg_iovlen = 2;
  const ssize_t moved = sends ? sendmsg(peer.socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                              : recvmsg(peer.socket, &message, MSG_DONTWAIT);
  if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (moved <= 0) lose(peer, moved ? std::generic_category().message(errno) : "it closed the connection");
  transfer.done += moved;
  if (!sends && lacks_header && transfer.done >= sizeof(Header)) take_header(peer, transfer, tag);
  transfer.is_pending = transfer.done < sizeof(Header) + transfer.bytes;
  const bool has_arrived = !sends && !transfer.is_pending;
  if (has_arrived && transfer.header.data_checksum != checksum(transfer.data, transfer.bytes)) lose(peer, kDamaged);
  return true;
}

void Links::take_header(const Peer& peer, Transfer& transfer, uint64_t tag) {
  const Header& header = transfer.header;
  if (header.checksum != checksum(&header, offsetof(Header, checksum))) lose(peer, kDamaged);
  if (header.tag != tag || (!transfer.grown && header.bytes != transfer.bytes)) {
    fail(peer, "is in another collective than rank " + std::to_string(rank_) +
                   ", or has a tensor of another size. Every rank must make the same calls in the same order.");
  }
  if (transfer.grown) {
    transfer.grown->resize(transfer.bytes = header.bytes);
    transfer.data = transfer.grown->data();
  }
}

// Returns false if nothing happened.
bool Links::sleep() {
  std::vector<pollfd> awaited;
  for (const Peer& peer : peers_) {
    const short events = POLLOUT * !peer.out.empty() | POLLIN * peer.in.is_pending;
    if (events) awaited.push_back({peer.socket, events, 0});
  }
  if (poll(awaited.data(), awaited.size(), kStallMilliseconds) != 0) return true;
  for (const Peer& peer : peers_) {
    if (!peer.out.empty() || peer.in.is_pending) check_alive(peer);
  }
  return false;
}

// TCP_USER_TIMEOUT would also give up on a host that is only too busy to read.
void Links::check_alive([[maybe_unused]] const Peer& peer) {
#ifdef __linux__
  tcp_info state{};
  socklen_t size = sizeof(state);
  if (getsockopt(peer.socket, IPPROTO_TCP, TCP_INFO, &state, &size) != 0) return;
  const bool is_unanswered = state.tcpi_retransmits > 1 || state.tcpi_probes > 1;
  if (is_unanswered && std::min(state.tcpi_last_ack_recv, state.tcpi_last_data_recv) > 1000 * timeout_) {
    lose(peer, "its host has stopped, or the link to it is cut");
  }
#endif
}

void Links::lose(const Peer& peer, const std::string& reason) {
  fail(peer, "was lost to rank " + std::to_string(rank_) + ": " + reason + ".");
}

void Links::fail(const Peer& peer, const std::string& cause) {
  std::rethrow_exception(failure_ = std::make_exception_ptr(PeerFailed(peer.rank, cause)));
}

}  // namespace shardwise
