// A rank's compute threads. All of them run the same job, and meet at barriers inside it.
#pragma once

#include <functional>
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

class Team {
 public:
  Team(int threads, WaitStyle style);
  ~Team();

  int size() const { return size_; }
  // The calling thread is member 0. The job must not throw.
  void run(const std::function<void(int member)>& job);
  void barrier(Lookahead* lookahead = nullptr);
  // Later jobs run on that runtime's threads. Two pools on the same cores would spin against each other.
  void use_threads_of(OpenMp runtime) { open_mp_ = runtime; }

 private:
  bool run_on_open_mp();
  void serve(int member);

  const int size_;
  const WaitStyle style_;
  const std::function<void(int)>* job_ = nullptr;
  OpenMp open_mp_{};
  bool has_run_ = false;  // the job, on those threads
  std::vector<std::thread> helpers_;
  Counter jobs_, barriers_;
  alignas(128) std::atomic<int> arrived_{0};
};

}  // namespace shardwise
