// Copying rows of a weight into the panels of a Matrix.
#pragma once

#include <algorithm>
#include <cstring>

#include "kernels.h"

namespace shardwise {

// A lane is what one output has in a row of its panel: one input, or two for bfloat16.
template <class Lane>
void pack_lanes(const uint8_t* rows, size_t count, size_t row_bytes, size_t first_row, uint8_t* panels) {
  constexpr size_t kRun = 8;  // lanes at a time: padded rows have a multiple, and the writes stay in L1
  for (size_t done = 0, size; done < count; done += size) {
    const size_t panel = (first_row + done) / kPanel, first = (first_row + done) % kPanel;
    size = std::min(count - done, kPanel - first);
    Lane* out = reinterpret_cast<Lane*>(panels + panel * kPanel * row_bytes) + first;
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
      for (size_t lane = first, item = done * groups + group; lane < first + size; ++lane, item += groups) {
        for (size_t word = 0; word < bytes; word += 16) {
          for (size_t i = word; i < word + 16; i += 4) std::memcpy(block + i * kPanel + 4 * lane, codes + item * bytes + i, 4);
        }
        uint8_t* own_scale = block + bytes * kPanel + lane * scale;
        scale == 2 ? std::memcpy(own_scale, scales + 2 * item, 2) : std::memcpy(own_scale, scales + 4 * item, 4);
        if (zeros) block[(bytes + scale) * kPanel + lane] = zeros[item];
      }
    }
  }
}

}  // namespace shardwise
