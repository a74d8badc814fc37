// For each line of input, prints that job's limit on this machine: the fp32 multiply-add peak (GFLOP/s)
// for "prefill", and the memory read bandwidth (GB/s) for the others.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

#ifdef __AVX512F__
using Floats = float __attribute__((vector_size(64)));
#else
using Floats = float __attribute__((vector_size(32)));
#endif

volatile float sink;

template <class Work>
double seconds(int threads, Work work) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::thread> team;
  for (int index = 0; index < threads; ++index) team.emplace_back(work, index);
  for (auto& member : team) member.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

constexpr size_t kBytes = size_t(2) << 30;

template <size_t Streams, bool Prefetch>
double read_bandwidth(const Floats* memory, int threads) {
  const size_t length = kBytes / sizeof(Floats) / threads / Streams - 37;  // odd, so streams use different cache sets
  return kBytes / 1e9 / seconds(threads, [&](int index) {
    const Floats* own = memory + index * Streams * length;
    Floats sums[Streams] = {};
    for (size_t i = 0; i < length; ++i) {
#pragma GCC unroll 4
      for (size_t stream = 0; stream < Streams; ++stream) {
        if (Prefetch) __builtin_prefetch(own + stream * length + i + 32, 0, 2);
        sums[stream] += own[stream * length + i];
      }
    }
    for (Floats sum : sums) sink = sum[0] + sum[7];
  });
}

double multiply_add_peak(int threads) {
  constexpr size_t kChains = 12, kRounds = 50'000'000;
  return 2e-9 * sizeof(Floats) / 4 * kChains * kRounds * threads / seconds(threads, [](int) {
    Floats chains[kChains], factor = Floats{} + sink * 0 + 0.5f;
    for (size_t i = 0; i < kChains; ++i) chains[i] = factor + float(i);
    for (size_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Floats& chain : chains) chain = chain * factor + factor;
    }
    for (Floats chain : chains) sink = chain[0] + chain[7];
  });
}

int main(int, char** arguments) {
  const int threads = atoi(arguments[1]);
  auto* memory = static_cast<Floats*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  madvise(memory, kBytes, MADV_HUGEPAGE);
  memset(memory, 0, kBytes);
  for (std::string job; std::cin >> job;) {
    if (job == "prefill") {
      std::cout << multiply_add_peak(threads) << std::endl;
    } else {
      std::cout << std::max({read_bandwidth<1, false>(memory, threads), read_bandwidth<4, false>(memory, threads),
                             read_bandwidth<4, true>(memory, threads)})
                << std::endl;
    }
  }
}
