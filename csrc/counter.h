// A counter that threads or processes wait on. The only place that calls futex.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace shardwise {

struct WaitStyle {
  bool spin;   // false when threads outnumber cores: the awaited one may need this core
  bool futex;  // false selects the plain POSIX twin, which naps and looks again
};

// Memory that a thread will read next, as four equal streams. A wait that fetches it is not lost time.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const char* start, size_t stream_bytes);
  bool fetch_more();

 private:
  const char *next_ = nullptr, *end_ = nullptr;  // within the first stream
  size_t stream_bytes_ = 0;
};

// Zeroed memory is a valid counter, so one can live in a fresh shared mapping.
class alignas(128) Counter {
 public:
  uint32_t value() const { return value_.load(std::memory_order_acquire); }
  void publish(uint32_t value);
  // Spins briefly, then yields, then sleeps. Values wrap around.
  void wait_for(uint32_t target, WaitStyle style, Lookahead* lookahead = nullptr);

 private:
  bool reached(uint32_t target) const { return static_cast<int32_t>(value() - target) >= 0; }
  void sleep_until(uint32_t target, bool futex);

  std::atomic<uint32_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace shardwise
