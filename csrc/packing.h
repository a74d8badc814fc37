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

}  // namespace shardwise
