#include "team.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <stdexcept>
#include <utility>

#ifdef __linux__
#include <pthread.h>
#include <sched.h>
#endif

namespace shardwise {
namespace {

constexpr int kFanIn = 4;         // of the barrier's tree: a node's arrivals take its cache line in turns
constexpr int kFullSpeed = 1024;  // the fastest member's
constexpr int kRoundsOfTurns = 8;

double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

// If the system refuses, the thread stays on the rank's cores, which costs only speed.
void pin([[maybe_unused]] std::thread& thread, [[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  if (cpus.empty()) return;
  std::vector<cpu_set_t> sets(std::max(*std::max_element(cpus.begin(), cpus.end()), 0) / CPU_SETSIZE + 1);
  const size_t bytes = sets.size() * sizeof(cpu_set_t);
  for (const int cpu : cpus) CPU_SET_S(cpu, bytes, sets.data());
  pthread_setaffinity_np(thread.native_handle(), bytes, sets.data());
#endif
}

}  // namespace

Team::Team(int threads, WaitStyle style, const std::vector<std::vector<int>>& cpus, std::vector<double> speeds)
    : size_(threads), style_(style) {
  if (threads < 1) throw std::invalid_argument("a team has at least one thread");
  if (!cpus.empty() && int(cpus.size()) != threads) throw std::invalid_argument("each thread needs its CPUs");
  set_speeds(speeds.empty() ? std::vector<double>(threads, 1) : std::move(speeds));
  build_tree();
  stopwatches_.resize(threads);
  for (int member = 1; member < threads; ++member) {
    helpers_.emplace_back(&Team::serve, this, member);
    if (!cpus.empty()) pin(helpers_.back(), cpus[member]);
  }
}

Team::~Team() {
  job_ = nullptr;
  jobs_.publish(jobs_.value() + 1);
  for (std::thread& helper : helpers_) helper.join();
}

void Team::set_speeds(std::vector<double> speeds) {
  const auto is_speed = [](double speed) { return speed > 0 && std::isfinite(speed); };
  if (int(speeds.size()) != size_ || !std::all_of(speeds.begin(), speeds.end(), is_speed)) {
    throw std::invalid_argument("each thread needs a positive speed");
  }
  const double fastest = *std::max_element(speeds.begin(), speeds.end());
  starts_ = {0};
  for (const double speed : speeds) starts_.push_back(starts_.back() + std::lround(speed / fastest * kFullSpeed));
  // A slower member sits out some rounds.
  for (int round = 0; round < kRoundsOfTurns; ++round) {
    for (int member = 0; member < size_; ++member) {
      const auto taken_in = [&](int rounds) { return std::lround(rounds * (speeds[member] / fastest)); };
      if (taken_in(round + 1) > taken_in(round)) turns_.push_back(member);
    }
  }
}

void Team::build_tree() {
  nodes_ = std::make_unique<Node[]>(size_);
  for (int first = 0, below = size_; below > 1;) {
    const int count = (below + kFanIn - 1) / kFanIn;
    for (int i = 0; i < count; ++i) {
      nodes_[first + i].expected = std::min(kFanIn, below - i * kFanIn);
      if (count > 1) nodes_[first + i].parent = &nodes_[first + count + i / kFanIn];
    }
    first += count, below = count;
  }
}

bool Team::arrives_last(int member) {
  if (size_ == 1) return true;
  for (Node* node = &nodes_[member / kFanIn]; node; node = node->parent) {
    if (node->arrived.fetch_add(1, std::memory_order_acq_rel) + 1 < node->expected) return false;
    node->arrived.store(0, std::memory_order_relaxed);
  }
  return true;
}

void Team::run(const std::function<void(int)>& job) {
  const double started = is_tracing_ ? thread_seconds() : 0;
  job_ = &job;
  if (size_ == 1 || !open_mp_.parallel || is_tracing_ || !run_on_open_mp()) {
    jobs_.publish(jobs_.value() + 1);
    do_job(0);
  }
  if (is_tracing_) trace_.in_jobs += thread_seconds() - started;
}

void Team::do_job(int member) {
  if (is_tracing_) stopwatches_[member].lap();
  (*job_)(member);
  barrier(member);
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

void Team::serve(int member) {
  for (uint32_t job = 1;; ++job) {
    jobs_.wait_for(job, style_);
    if (job_ == nullptr) return;
    do_job(member);
  }
}

double Team::Stopwatch::lap() {
  const double now = thread_seconds();
  return now - std::exchange(started, now);
}

void Team::start_trace() { is_tracing_ = true; }

Trace Team::stop_trace() {
  is_tracing_ = false;
  for (Stopwatch& stopwatch : stopwatches_) trace_.busy.push_back(std::exchange(stopwatch.laps, {}));
  return std::exchange(trace_, {});
}

}  // namespace shardwise
