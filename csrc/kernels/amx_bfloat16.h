// y = x W' + bias on bfloat16 weights, by AMX. A panel is already a column of weight tiles. No vector instruction
// sums in the tiles' order, so they take a single row too: a token's values must not depend on its batch.
#pragma once

constexpr int kStep = kTileBytes / 2;  // inputs in one product
constexpr int kStepBytes = kStep * kPanel * 2;  // of a panel

// BFloat16::round of each lane.
inline void save_bfloat16(uint16_t* out, Floats x) {
  using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Words bits = (Words)x, rounded = x != x ? Words{} + 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Shorts shorts = __builtin_convertvector(rounded, Shorts);
  memcpy(out, &shorts, sizeof shorts);
}

// [step][row][32], with zeros after the last input. That is at most the room of `depth` floats for each row.
void pack_bfloat16(const float* const* rows, int count, const Matrix& matrix, float* packed) {
  for (int row = 0; row < count; ++row) {
    uint16_t* out = reinterpret_cast<uint16_t*>(packed) + row * kStep;
    for (int first = 0; first < matrix.depth; first += kStep, out += count * kStep) {
      const float* inputs = rows[row] + first;
      float spare[kStep];
      if (first + kStep > matrix.inputs) {
        for (int i = 0; i < kStep; ++i) spare[i] = first + i < matrix.inputs ? inputs[i] : 0.f;
        inputs = spare;
      }
      UNROLL for (int i = 0; i < kStep; i += kLanes) save_bfloat16(out + i, load(inputs + i));
    }
  }
}

// The inputs [begin, end) of one or two packed tiles. Later spans add to y.
struct TilePair {
  const char* x[2];
  int rows[2];
  int begin, end;
  bool is_first;  // of the pairs, so the weights come from memory
};

// Computes panels first, first + spacing, ... `y` points at the first one's outputs.
template <int Tiles, int Panels>
FLAT void multiply_bfloat16_tiles(const TilePair& given, const Matrix& matrix, int first, int spacing, float* y, size_t y_stride) {
  const TilePair pair = given;  // a local copy's fields stay in registers
  const auto for_each_sum = [&](auto body) {
    unrolled<Tiles, Panels>([&](auto tile, auto panel) {
      body(Constant<kSumTile + 2 * tile + panel>{}, y + tile * kTileRows * y_stride + panel * spacing * kPanel, first + panel * spacing);
    });
  };
  const auto add_step = [&](int step, const char* weights, size_t apart) {
    unrolled<Panels, Tiles>([&](auto panel, auto tile) {
      if constexpr (tile == 0) load_tile<kWeightTile + panel % 2>(weights + panel * apart, kTileBytes);
      if constexpr (panel == 0) load_tile<kInputTile + tile>(pair.x[tile] + step * pair.rows[tile] * kTileBytes, kTileBytes);
      add_bfloat16_tiles<kSumTile + 2 * tile + panel, kInputTile + tile, kWeightTile + panel % 2>();
    });
  };

  for_each_sum([&](auto sums, const float* out, int panel) {
    if (pair.begin) return load_tile<sums>(out, y_stride * sizeof(float));
    matrix.bias ? load_tile<sums>(matrix.bias + panel * kPanel, 0) : zero_tile<sums>();
  });
  const size_t apart = spacing * panel_bytes(matrix);
  const char* weights = matrix.panels + first * panel_bytes(matrix) + pair.begin / kStep * kStepBytes;
  for (int step = pair.begin / kStep; step < pair.end / kStep; ++step, weights += kStepBytes) {
    for (int line = 0; pair.is_first && line < kStepBytes; line += 64) {
      unrolled<Panels>([&](auto panel) { __builtin_prefetch(weights + panel * apart + 2 * kStepBytes + line, 0, 2); });
    }
    add_step(step, weights, apart);
  }
  if (pair.end % kStep) {  // the panel ends in the middle of a step
    alignas(64) char ends[Panels][kStepBytes] = {};
    for (int panel = 0; panel < Panels; ++panel) memcpy(ends[panel], weights + panel * apart, kStepBytes / 2);
    add_step(pair.end / kStep, ends[0], kStepBytes);
  }
  for_each_sum([&](auto sums, float* out, int) { save_tile<sums>(out, y_stride * sizeof(float)); });
}

// Panels that are computed together lie far apart, so that each is one long stream.
template <int Tiles, int Panels>
void multiply_bfloat16_panels(const TilePair& pair, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int spacing = (last - first) / Panels, done = spacing * Panels;
  for (int i = 0; i < spacing; ++i) multiply_bfloat16_tiles<Tiles, Panels>(pair, matrix, first + i, spacing, y + i * kPanel, y_stride);
  if constexpr (Panels > 1) multiply_bfloat16_panels<Tiles, Panels / 2>(pair, matrix, first + done, last, y + done * kPanel, y_stride);
}

void multiply_bfloat16(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int depth = matrix.depth, span_length = rows > 2 * kTileRows ? span_inputs(matrix) : depth;
  const auto tile_at = [&](int row) { return reinterpret_cast<const char*>(packed + row * packed_floats(matrix)); };
  int configured = 0;
  for (int begin = 0; begin < depth; begin += span_length) {
    for (int row = 0; row < rows; row += 2 * kTileRows) {
      const int count = smaller(2 * kTileRows, rows - row), upper = smaller(kTileRows, count), lower = count - upper;
      if (count != configured) configure_tiles(upper, lower ? lower : upper, kTileBytes), configured = count;
      const TilePair pair{{tile_at(row), tile_at(row + upper)}, {upper, lower}, begin, smaller(begin + span_length, depth), row == 0};
      (lower ? multiply_bfloat16_panels<2, 2> : multiply_bfloat16_panels<1, 4>)(pair, matrix, first, last, y + row * y_stride, y_stride);
    }
  }
  release_tiles();
}
