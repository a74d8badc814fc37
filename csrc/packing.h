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

// Rows of `groups` groups each. `zeros` is null if the matrix has none.
inline void pack_blocks(const uint8_t* codes, const uint8_t* scales, const uint8_t* zeros, size_t count,
                        size_t first_row, const Matrix& matrix, uint8_t* panels) {
  const size_t groups = matrix.depth / kGroup, bytes = code_bytes(matrix.dtype), scale = item_size(matrix.scale_dtype);
  for (size_t done = 0, size; done < count; done += size) {
    const size_t first = (first_row + done) % kPanel;
    size = std::min(count - done, kPanel - first);
    uint8_t* block = panels + (first_row + done) / kPanel * panel_bytes(matrix);
    for (size_t group = 0; group < groups; ++group, block += block_bytes(matrix)) {
      uint8_t staged[(kGroup + 5) * kPanel];
      uint8_t* out = size == kPanel ? staged : block;
      const size_t start = done * groups + group;
      for (size_t i = 0; size == kPanel && i < bytes; i += 16) {
        transpose_words(codes + start * bytes + i, groups * bytes, out + i * kPanel);
      }
      for (size_t lane = first, item = start; lane < first + size; ++lane, item += groups) {
        for (size_t i = 0; size < kPanel && i < bytes; i += 4) {
          std::memcpy(out + i * kPanel + 4 * lane, codes + item * bytes + i, 4);
        }
        uint8_t* own_scale = out + bytes * kPanel + lane * scale;
        if (scale == 1) *own_scale = scales[item];
        if (scale == 2) std::memcpy(own_scale, scales + 2 * item, 2);
        if (scale == 4) std::memcpy(own_scale, scales + 4 * item, 4);
        if (zeros) out[(bytes + scale) * kPanel + lane] = zeros[item];
      }
      if (size == kPanel) write_past_cache(staged, block_bytes(matrix), block);
    }
  }
}

}  // namespace shardwise
