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
  jobs_.publish(jobs_.value() + 1);
  job(0);
  barrier();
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
