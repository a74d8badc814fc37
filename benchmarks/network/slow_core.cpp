// Takes half of every 400 microseconds of its core at real-time priority, until its parent ends. A CPU quota would
// stop a host for milliseconds at a time, and shardwise would read it from the cgroup instead of measuring it.
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <time.h>

#include <cstdio>

constexpr long kPeriod = 400'000, kSecond = 1'000'000'000;
constexpr long kTaken = 190'000;  // the two context switches take the rest

long now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

int main() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const sched_param priority{1};
  if (sched_setscheduler(0, SCHED_FIFO, &priority)) return std::perror("sched_setscheduler"), 1;
  while (true) {
    const long start = (now() / kPeriod + 1) * kPeriod;
    const timespec wake{start / kSecond, start % kSecond};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &wake, nullptr);
    while (now() < start + kTaken) continue;
  }
}
