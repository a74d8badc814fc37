// Rounding a linear's inputs to int8, for integer dot products.
#pragma once

#ifdef SUMS_PAIRS
constexpr bool kSumsPairs = true;
#else
constexpr bool kSumsPairs = false;
#endif

// Whether the products of a part of a group are summed in 16 bits: those of inputs 0 and 1 of each quad, and the others.
template <class Format>
constexpr bool kInShorts = kSumsPairs && !Format::kIsWide;

// One row's inputs of one group. A packed tile is [group][row] of these.
template <class Format>
struct RoundedGroup {
  int32_t quads[kQuads];
  float scale;
  union {
    int32_t offset;  // where a dot product starts, which takes the matrix's `zero` out again
    float total;     // of the rounded inputs, which the mins multiply
  } sums[Format::kParts * (1 + Format::kHasMins)];  // the parts' offsets, and then their totals
};

inline Floats is_low_pair() { return (Floats)((__builtin_convertvector(lane_numbers(), Ints) & 2) == 0); }
inline Floats masked(Floats v, Floats mask) { return (Floats)((Words)v & (Words)mask); }

// The magnitude that becomes 127. Without VNNI it may exceed the largest, so that no sum in 16 bits overflows.
template <class Format>
inline float range_of(const Floats (&x)[kGroup / kLanes], int zero) {
  Floats largest = {}, total = {};
  UNROLL for (const Floats v : x) {
    largest = larger(largest, magnitude(v)), total += magnitude(v);
#ifdef SUMS_PAIRS
    if constexpr (Format::kIsWide) largest = larger(largest, magnitude(v + swap_neighbours(v)));
#endif
  }
  const bool reaches_32 = zero == 32 || (Format::kKind == DType::int5 && zero == 0);  // a level's magnitude
  if (!kInShorts<Format> || Format::kParts == 2 || !reaches_32) return max_lanes(largest);
  // 16 inputs, each up to a half larger once it is rounded, must add up to less than 32768 / 32.
  const float low = sum_lanes(masked(total, is_low_pair()));
  return larger(max_lanes(largest), larger(low, sum_lanes(total) - low) * (127.f / 1014));
}

template <class Format>
inline void round_group(const float* inputs, int zero, RoundedGroup<Format>& out) {
  constexpr int kVectors = kGroup / kLanes;
  Floats x[kVectors], poison = {};
  UNROLL for (int i = 0; i < kVectors; ++i) x[i] = load(inputs + i * kLanes), poison = multiply_add(x[i], Floats{}, poison);
  const float scale = range_of<Format>(x, zero) * (1.f / 127);
  const Floats inverse = broadcast(scale > 1e-30f ? 1.f / scale : 0.f);
  out.scale = scale;
  UNROLL for (int part = 0; part < Format::kParts; ++part) {
    Floats sum = poison;
    UNROLL for (int i = part * kVectors / Format::kParts; i < (part + 1) * kVectors / Format::kParts; ++i) {
      const Floats shifted = multiply_add(x[i], inverse, broadcast(kRounder));
      save_low_bytes(reinterpret_cast<char*>(out.quads) + i * kLanes, (Words)shifted);
      sum += shifted - kRounder;
    }
    const float total = sum_lanes(sum);
    if constexpr (Format::kHasMins) out.sums[Format::kParts + part].total = total * scale;
    if (total != total) {  // an input that is not finite must show in the results
      out.scale = total, out.sums[part].offset = 0;
    } else if constexpr (kInShorts<Format>) {  // these sums may wrap around on the way
      const int low = int(sum_lanes(masked(sum, is_low_pair())));
      out.sums[part].offset = int32_t(uint16_t(-zero * low) | uint32_t(-zero * (int(total) - low)) << 16);
    } else {
      out.sums[part].offset = (kCodeBias - zero) * int(total);
    }
  }
}
