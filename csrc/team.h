// A rank's compute threads. All of them run the same job, and meet at barriers inside it.
#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "counter.h"

namespace shardwise {

class Team {
 public:
  Team(int threads, WaitStyle style);
  ~Team();

  int size() const { return size_; }
  // The calling thread is member 0. The job must not throw.
  void run(const std::function<void(int member)>& job);
  void barrier(Lookahead* lookahead = nullptr);

 private:
  void serve(int member);

  const int size_;
  const WaitStyle style_;
  const std::function<void(int)>* job_ = nullptr;
  std::vector<std::thread> helpers_;
  Counter jobs_, barriers_;
  alignas(128) std::atomic<int> arrived_{0};
};

}  // namespace shardwise
