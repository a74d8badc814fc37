#include "dispatch.h"

#include <cstdio>
#include <stdexcept>
#if defined(__aarch64__) && !defined(__APPLE__)
#include <sys/auxv.h>
#endif

#include "amx.h"

namespace shardwise {
namespace {

const Kernels portable_kernels{portable_matrices, portable_vectors, "portable"};
#ifdef __x86_64__
const Kernels avx2_kernels{avx2_matrices, avx2_vectors, "avx2"};
const Kernels avx512_kernels{avx512_matrices, avx512_vectors, "avx512"};
const Kernels avx512_vnni_kernels{avx512_vnni_matrices, avx512_vectors, "avx512_vnni"};
const Kernels avx512_bf16_kernels{avx512_bf16_matrices, avx512_vectors, "avx512_bf16"};
#elif defined(__aarch64__)
const Kernels neon_kernels{neon_matrices, neon_vectors, "neon"};
#endif

#ifdef __x86_64__
// Null where they may not be used. Only for a processor that has AVX-512 with VNNI.
const Kernels* checked_amx_kernels() {
#ifdef SHARDWISE_AMX
  if (!request_amx()) return nullptr;
  static const Kernels kernels{amx_tiles(), avx512_vectors, "amx"};
  if (passes_self_check(kernels, avx512_vnni_kernels)) return &kernels;
  std::fputs("shardwise: the AMX kernels failed their self-check on this processor, so AVX-512 is used instead.\n", stderr);
#endif
  return nullptr;
}
#endif

}  // namespace

std::vector<const Kernels*> supported_kernels([[maybe_unused]] bool tries_amx) {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) found.push_back(&avx512_vnni_kernels);
    if (!found.empty() && __builtin_cpu_supports("avx512bf16")) {
      // AMD issues two bfloat16 dot products in a cycle. Intel issues one, which gains nothing over two FMAs.
      found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), &avx512_bf16_kernels);
    }
    if (!found.empty() && tries_amx) {
      static const Kernels* const amx_kernels = checked_amx_kernels();
      if (amx_kernels) found.insert(found.begin(), amx_kernels);
    }
    found.push_back(&avx512_kernels);
  }
  // Every processor with these two also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(&avx2_kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&neon_kernels);
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_kernels);
#endif
  found.push_back(&portable_kernels);
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels(name == "amx")) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

}  // namespace shardwise
