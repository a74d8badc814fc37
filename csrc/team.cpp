#include "team.h"

namespace shardwise {

Team::Team(int threads, WaitStyle style) : size_(threads), style_(style) {
  for (int member = 1; member < threads; ++member) helpers_.emplace_back(&Team::serve, this, member);
}

Team::~Team() {
  job_ = nullptr;
  jobs_.publish(jobs_.value() + 1);
  for (std::thread& helper : helpers_) helper.join();
}

void Team::run(const std::function<void(int)>& job) {
  job_ = &job;
  if (size_ > 1 && open_mp_.parallel && run_on_open_mp()) return;
  jobs_.publish(jobs_.value() + 1);
  job(0);
  barrier();
}

// The runtime may give fewer threads than it is asked for, and those would never get past a barrier.
bool Team::run_on_open_mp() {
  const auto body = [](void* data) {
    Team& team = *static_cast<Team*>(data);
    const int member = team.open_mp_.thread_number();
    const bool is_whole = team.open_mp_.thread_count() == team.size_;
    if (member == 0) team.has_run_ = is_whole;
    if (is_whole) (*team.job_)(member);
  };
  open_mp_.parallel(body, this, size_, 0);
  return has_run_;
}

void Team::barrier(Lookahead* lookahead) {
  if (size_ == 1) return;
  const uint32_t next = barriers_.value() + 1;
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) == size_ - 1) {
    arrived_.store(0, std::memory_order_relaxed);
    barriers_.publish(next);
  } else {
    barriers_.wait_for(next, style_, lookahead);
  }
}

void Team::serve(int member) {
  for (uint32_t job = 1;; ++job) {
    jobs_.wait_for(job, style_);
    if (job_ == nullptr) return;
    (*job_)(member);
    barrier();
  }
}

}  // namespace shardwise
