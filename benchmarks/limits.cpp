// Prints this machine's memory read bandwidth (GB/s) and fp32 multiply-add peak (GFLOP/s).
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#ifdef __AVX512F__
using Floats = float __attribute__((vector_size(64)));
#else
using Floats = float __attribute__((vector_size(32)));
#endif

volatile float sink;

template <class Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int run = 0; run < 7; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int index = 0; index < threads; ++index) team.emplace_back(work, index);
    for (auto& member : team) member.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int, char** arguments) {
  const int threads = atoi(arguments[1]);
  constexpr size_t kBytes = size_t(2) << 30, kStreams = 4, kChains = 12, kRounds = 20'000'000;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, kBytes, MADV_HUGEPAGE);
  memset(memory, 0, kBytes);
  const size_t length = kBytes / sizeof(Floats) / threads / kStreams - 37;  // odd, so streams use different cache sets
  const double reading = best_seconds(threads, [&](int index) {
    const Floats* own = static_cast<Floats*>(memory) + index * kStreams * length;
    Floats sums[kStreams] = {};
    for (size_t i = 0; i < length; ++i) {
      for (size_t stream = 0; stream < kStreams; ++stream) sums[stream] += own[stream * length + i];
    }
    for (Floats sum : sums) sink = sum[0] + sum[7];
  });
  const double computing = best_seconds(threads, [&](int) {
    Floats chains[kChains], factor = Floats{} + sink + 0.5f;
    for (size_t i = 0; i < kChains; ++i) chains[i] = factor + float(i);
    for (size_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Floats& chain : chains) chain = chain * factor + factor;
    }
    for (Floats chain : chains) sink = chain[0] + chain[7];
  });
  printf("%f %f\n", kBytes / reading / 1e9, 2.0 * sizeof(Floats) / 4 * kChains * kRounds * threads / computing / 1e9);
}
