// A rank's compute threads. All of them run the same job, and meet at barriers inside it.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "counter.h"

namespace shardwise {

// Entry points of an OpenMP runtime that the process has loaded.
struct OpenMp {
  void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);  // GOMP_parallel
  int (*thread_number)();
  int (*thread_count)();
};

// Seconds on each thread's CPU clock, with one entry for each barrier. The end of a job is one too.
struct Trace {
  std::vector<std::vector<double>> busy;  // by member: since the barrier before, or the start of the job
  std::vector<double> alone;              // inside the barrier
  double in_jobs = 0;                     // the calling thread's, waiting included
};

class Team {
 public:
  // `cpus` and `speeds` are empty, or have an entry for each member: where it may run, and how much work it takes
  // relative to the others. Member 0 is left where it is, since the threads that it starts would inherit its place.
  Team(int threads, WaitStyle style, const std::vector<std::vector<int>>& cpus = {}, std::vector<double> speeds = {});
  ~Team();

  int size() const { return size_; }
  WaitStyle wait_style() const { return style_; }
  // Where a member's run of `items` starts. Rounding up gives a lone item to member 0.
  int64_t share_start(int64_t items, int member) const { return (items * starts_[member] + starts_[size_] - 1) / starts_[size_]; }
  // Who takes an item, if they are dealt one at a time.
  int turn(size_t item) const { return turns_[item % turns_.size()]; }

  // The calling thread is member 0. The job must not throw.
  void run(const std::function<void(int member)>& job);
  void barrier(int member, Lookahead* lookahead = nullptr) { barrier(member, lookahead, [] {}); }
  // The last member to arrive runs `alone` before any goes on, which saves a second barrier.
  template <class Alone>
  void barrier(int member, Lookahead* lookahead, Alone alone);
  // Later jobs run on that runtime's threads. Two pools on the same cores would spin against each other.
  void use_threads_of(OpenMp runtime) { open_mp_ = runtime; }

  // For benchmarks, between jobs.
  void start_trace();
  Trace stop_trace();

 private:
  // Members arrive at the leaves of a tree, and the last at a node goes on to its parent.
  struct alignas(128) Node {
    std::atomic<int> arrived{0};
    int expected = 0;
    Node* parent = nullptr;
  };
  struct alignas(128) Stopwatch {
    double started = 0;
    std::vector<double> laps;

    double lap();
  };

  void set_speeds(std::vector<double> speeds);
  void build_tree();
  bool arrives_last(int member);
  void do_job(int member);
  bool run_on_open_mp();
  void serve(int member);

  const int size_;
  const WaitStyle style_;
  std::vector<int64_t> starts_;  // running sums of the speeds, as integers
  std::vector<int> turns_;
  std::unique_ptr<Node[]> nodes_;
  const std::function<void(int)>* job_ = nullptr;
  OpenMp open_mp_{};
  bool has_run_ = false;  // the job, on those threads
  std::atomic<bool> is_tracing_{false};
  std::vector<Stopwatch> stopwatches_;
  Trace trace_;
  std::vector<std::thread> helpers_;
  Counter jobs_, barriers_;  // those that wait only read them
};

template <class Alone>
void Team::barrier(int member, Lookahead* lookahead, Alone alone) {
  const bool is_tracing = is_tracing_.load(std::memory_order_relaxed);
  Stopwatch& stopwatch = stopwatches_[member];
  if (is_tracing) stopwatch.laps.push_back(stopwatch.lap());
  const uint32_t next = barriers_.value() + 1;
  if (arrives_last(member)) {
    if (is_tracing) stopwatch.lap();
    alone();
    if (is_tracing) trace_.alone.push_back(stopwatch.lap());
    if (size_ > 1) barriers_.publish(next);
  } else {
    barriers_.wait_for(next, style_, lookahead);
  }
  if (is_tracing) stopwatch.lap();
}

}  // namespace shardwise
