// Copying rows of a weight into the panels of a Matrix.
#pragma once

#include <algorithm>
#include <cstring>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "kernels.h"

namespace shardwise {

// 16 bytes of each of a panel's rows become four lines, each with one 4-byte word of every row.
inline void transpose_words(const uint8_t* rows, size_t row_bytes, uint8_t* lines) {
#if defined(__SSE2__)
  for (size_t row = 0; row < kPanel; row += 4) {
    __m128 words[4];
    for (size_t i = 0; i < 4; ++i) std::memcpy(words + i, rows + (row + i) * row_bytes, 16);
    _MM_TRANSPOSE4_PS(words[0], words[1], words[2], words[3]);
    for (size_t i = 0; i < 4; ++i) std::memcpy(lines + 4 * (i * kPanel + row), words + i, 16);
  }
#else
  for (size_t row = 0; row < kPanel; ++row) {
    for (size_t i = 0; i < 4; ++i) std::memcpy(lines + 4 * (i * kPanel + row), rows + row * row_bytes + 4 * i, 4);
  }
#endif
}

// Without first reading the lines that it overwrites. `to` and `bytes` are multiples of 16.
inline void write_past_cache(const uint8_t* from, size_t bytes, uint8_t* to) {
#if defined(__SSE2__)
  for (size_t i = 0; i < bytes; i += 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
  }
#else
  std::memcpy(to, from, bytes);
#endif
}

// Other threads may otherwise see those writes late.
inline void finish_writes() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// A lane is what one output has in a row of its panel: one input, or two for bfloat16.
template <class Lane>
void pack_lanes(const uint8_t* rows, size_t count, size_t row_bytes, size_t first_row, uint8_t* panels) {
  constexpr size_t kRun = 8;  // lanes at a time: padded rows have a multiple, and the writes stay in L1
  for (size_t done = 0, size; done < count; done += size) {
    const size_t panel = (first_row + done) / kPanel, first = (first_row + done) % kPanel;
    size = std::min(count - done, kPanel - first);
    Lane* out = reinterpret_cast<Lane*>(panels + panel * kPanel * row_bytes) + first;
    if (size == kPanel && sizeof(Lane) == 4) {
      for (size_t offset = 0; offset < row_bytes; offset += 32, out += 8 * kPanel) {
        uint8_t lines[32 * kPanel];
        for (size_t i : {0, 16}) transpose_words(rows + done * row_bytes + offset + i, row_bytes, lines + i * kPanel);
        write_past_cache(lines, sizeof lines, reinterpret_cast<uint8_t*>(out));
      }
      continue;
    }
    for (size_t offset = 0; offset < row_bytes; offset += kRun * sizeof(Lane), out += kRun * kPanel) {
      for (size_t row = 0; row < size; ++row) {
        Lane run[kRun];
        std::memcpy(run, rows + (done + row) * row_bytes + offset, sizeof run);
        for (size_t lane = 0; lane < kRun; ++lane) out[lane * kPanel + row] = run[lane];
      }
    }
  }
}

// The first `bytes` of an item of each row become planes, in which the rows have `Lane` each.
template <class Lane>
void spread_items(const uint8_t* items, size_t row_bytes, Span lanes, size_t bytes, uint8_t* planes) {
  for (size_t i = 0; i < bytes; i += sizeof(Lane), planes += kPanel * sizeof(Lane)) {
    for (int lane = lanes.first; lane < lanes.last; ++lane) {
      std::memcpy(planes + lane * sizeof(Lane), items + (lane - lanes.first) * row_bytes + i, sizeof(Lane));
    }
  }
}

// Consecutive rows of a quantized matrix, as `Blocks` in quantization/codes.py has them.
struct BlockRows {
  size_t count;
  const uint8_t *codes, *scales, *zeros;  // `zeros` is null if the matrix has none
  size_t scale_bytes;                     // of an item: the shared bytes, the group's own, and any padding
};

inline void pack_blocks(const BlockRows& rows, size_t first_row, const Matrix& matrix, uint8_t* panels) {
  const ScaleTraits traits = traits_of(matrix.scales);
  const size_t groups = matrix.depth / kGroup, bytes = code_bytes(matrix.dtype), scales_apart = groups * rows.scale_bytes;
  const auto spread_scales = traits.lane_bytes == 1   ? spread_items<uint8_t>
                             : traits.lane_bytes == 2 ? spread_items<uint16_t>
                                                      : spread_items<uint32_t>;
  for (size_t done = 0, size; done < rows.count; done += size) {
    const size_t first = (first_row + done) % kPanel;
    size = std::min(rows.count - done, kPanel - first);
    const Span lanes{int(first), int(first + size)};
    uint8_t* panel = panels + (first_row + done) / kPanel * panel_bytes(matrix);
    uint8_t* block = panel + shared_bytes(matrix);
    for (size_t group = 0; group < groups; ++group, block += block_bytes(matrix)) {
      uint8_t staged[(kGroup + 5) * kPanel];
      uint8_t* out = size == kPanel ? staged : block;
      const size_t start = done * groups + group;
      const uint8_t *codes = rows.codes + start * bytes, *scales = rows.scales + start * rows.scale_bytes;
      size_t i = 0;
      for (; size == kPanel && i + 16 <= bytes; i += 16) transpose_words(codes + i, groups * bytes, out + i * kPanel);
      spread_items<uint32_t>(codes + i, groups * bytes, lanes, bytes - i, out + i * kPanel);
      spread_scales(scales + traits.shared_bytes, scales_apart, lanes, traits.own_bytes, out + bytes * kPanel);
      if (rows.zeros) spread_items<uint8_t>(rows.zeros + start, groups, lanes, 1, out + (bytes + traits.own_bytes) * kPanel);
      if (size == kPanel) write_past_cache(staged, block_bytes(matrix), block);
      if (!traits.shared_bytes || (group && matrix.super_block_of[group] == matrix.super_block_of[group - 1])) continue;
      uint8_t* shared = panel + matrix.super_block_of[group] * traits.shared_bytes * kPanel;
      spread_items<uint16_t>(scales, scales_apart, lanes, traits.shared_bytes, shared);
    }
  }
}

}  // namespace shardwise
