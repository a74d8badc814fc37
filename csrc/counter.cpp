#include "counter.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <thread>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace shardwise {
namespace {

using namespace std::chrono_literals;

constexpr int kSpins = 1000;          // some tens of microseconds
constexpr auto kYieldFor = 2ms;       // longer than the gap between two steps
constexpr auto kLongestNap = 20'000us;
constexpr size_t kLookaheadBytes = 256 << 10;  // for each stream; more would leave the cache again

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

Lookahead::Lookahead(const char* start, size_t stream_bytes)
    : next_(start), end_(start + std::min(stream_bytes, kLookaheadBytes)), stream_bytes_(stream_bytes) {}

bool Lookahead::fetch_more() {
  if (next_ >= end_) return false;
  for (int line = 0; line < 4; ++line, next_ += 64) {
    for (int stream = 0; stream < 4; ++stream) __builtin_prefetch(next_ + stream * stream_bytes_, 0, 2);
  }
  return true;
}

void Counter::publish(uint32_t value) {
  value_.store(value);
#ifdef __linux__
  if (sleepers_.load() != 0) syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
}

void Counter::wait_for(uint32_t target, WaitStyle style, Lookahead* lookahead) {
  while (style.spin && lookahead && !reached(target) && lookahead->fetch_more()) {}
  for (int spins = style.spin ? kSpins : 1; spins > 0; --spins) {
    if (reached(target)) return;
    relax();
  }
  const auto give_up = std::chrono::steady_clock::now() + kYieldFor;
  while (std::chrono::steady_clock::now() < give_up) {
    if (reached(target)) return;
    std::this_thread::yield();
  }
  sleep_until(target, style.futex);
}

void Counter::sleep_until(uint32_t target, [[maybe_unused]] bool futex) {
#ifdef __linux__
  if (futex) {
    sleepers_.fetch_add(1);
    for (uint32_t seen; static_cast<int32_t>((seen = value_.load()) - target) < 0;) {
      syscall(SYS_futex, &value_, FUTEX_WAIT, seen, nullptr, nullptr, 0);
    }
    sleepers_.fetch_sub(1);
    return;
  }
#endif
  for (auto nap = 50us; !reached(target); nap = std::min(nap + nap / 8, kLongestNap)) {
    std::this_thread::sleep_for(nap);
  }
}

}  // namespace shardwise
