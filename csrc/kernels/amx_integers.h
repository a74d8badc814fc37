// y = x W' + bias by integer dot products, which AMX computes for a whole tile of rows at once. They are exact, and are
// scaled as in integer_matmul.h, so a row has the same bits from either kernel.
#pragma once

constexpr int kStripGroups = 16;               // 20 KB unpacked, which stay in L1 while every tile of rows meets them
constexpr int kStripVectors = 2 * kPerPanel;

// Some groups of two panels, unpacked. A lone panel is there twice.
template <class Format>
struct alignas(64) Strip {
  Words levels[kStripGroups][2][kQuads][kPerPanel];  // signed, without the matrix's `zero`
  BlockScales<Format> scales[kStripGroups][kStripVectors];
  int panels[2];
  int first_group, groups;

  FLAT void unpack(const Matrix& given) {
    const Matrix matrix = given;  // a local copy's fields stay in registers
    const Words table = levels_of(matrix);
    const size_t step = block_bytes(matrix);
    for (int v = 0; v < kStripVectors; ++v) {
      Part own = part_of(matrix, panels[v / kPerPanel], v % kPerPanel, first_group);
      for (int i = 0; i < groups; ++i, own.block += step) {
        scales[i][v] = scales_of<Format>(matrix, own, first_group + i);
        unrolled<kQuads>([&](auto quad) {
          levels[i][v / kPerPanel][quad][v % kPerPanel] = (Words)((Bytes)quad_of<Format::kKind>(own, quad, table) - uint8_t(matrix.zero));
        });
      }
    }
  }
};

// The blocks of the next strip, which are fetched while this one is multiplied.
struct Upcoming {
  const char* blocks[2];
  size_t bytes;  // of a block, or 0 to fetch nothing
};

// One tile of rows. `y` points at its outputs of the strip's first panel.
template <class Format>
FLAT void multiply_strip(const Strip<Format>& strip, const RoundedGroup<Format>* x, const float* bias, Upcoming upcoming,
                         float* y, size_t y_stride) {
  const int groups = strip.groups, apart = (strip.panels[1] - strip.panels[0]) * kPanel;
  const auto column = [&](int v) { return v / kPerPanel * apart + v % kPerPanel * kLanes; };
  const float* start = strip.first_group ? y : bias ? bias + strip.panels[0] * kPanel : nullptr;
  const size_t start_stride = strip.first_group ? y_stride : 0;
  Floats sums[kTileRows][kStripVectors];
  unrolled<kTileRows, kStripVectors>([&](auto row, auto v) {
    sums[row][v] = start ? load(start + row * start_stride + column(v)) : Floats{};
  });

  // A group is multiplied, stored a turn later and scaled a turn after that, so that nothing waits for a result.
  // Even and odd groups have their own registers and buffers.
  alignas(64) Ints dots[2][2][kTileRows][kPerPanel];
  const auto multiply = [&](auto odd, int group) {
    load_tile<kInputTile + odd>(x[group * kTileRows].quads, sizeof *x);
    unrolled<2>([&](auto panel) {
      zero_tile<kSumTile + 2 * odd + panel>();
      load_tile<kWeightTile + panel>(strip.levels[group][panel], kTileBytes);
      add_int8_tiles<kSumTile + 2 * odd + panel, kInputTile + odd, kWeightTile + panel>();
      for (size_t line = 0; line < upcoming.bytes; line += 64) __builtin_prefetch(upcoming.blocks[panel] + group * upcoming.bytes + line, 0, 2);
    });
  };
  const auto store = [&](auto odd) {
    unrolled<2>([&](auto panel) { save_tile<kSumTile + 2 * odd + panel>(dots[odd][panel], kTileBytes); });
  };
  for (int turn = 0; turn < groups + 2; ++turn) {
    if (turn < groups) turn % 2 ? multiply(Constant<1>{}, turn) : multiply(Constant<0>{}, turn);
    if (turn >= 1 && turn <= groups) turn % 2 ? store(Constant<0>{}) : store(Constant<1>{});
    if (turn < 2) continue;
    const int group = turn - 2;
    const RoundedGroup<Format>* inputs = x + group * kTileRows;
    const auto& own = dots[group % 2];
    unrolled<kTileRows, kStripVectors>([&](auto row, auto v) {
      sums[row][v] = add_scaled(sums[row][v], own[v / kPerPanel][row][v % kPerPanel], strip.scales[group][v], inputs[row], 0);
    });
  }
  unrolled<kTileRows, kStripVectors>([&](auto row, auto v) { save(y + row * y_stride + column(v), sums[row][v]); });
}

template <class Format>
void multiply_strips(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int groups = matrix.depth / kGroup, span_groups = rows > kTileRows ? span_inputs(matrix) / kGroup : groups;
  const auto* tiles = reinterpret_cast<const RoundedGroup<Format>*>(packed);
  Strip<Format> strip;
  for (int begin = 0; begin < groups; begin += span_groups) {
    const int end = smaller(begin + span_groups, groups);
    for (int panel = first; panel < last; panel += 2) {
      for (int group = begin; group < end; group += kStripGroups) {
        strip.panels[0] = panel, strip.panels[1] = smaller(panel + 1, last - 1);
        strip.first_group = group, strip.groups = smaller(kStripGroups, end - group);
        strip.unpack(matrix);
        const bool goes_on = group + kStripGroups < end;
        const char* next = (goes_on ? part_of(matrix, panel, 0, group + kStripGroups) : part_of(matrix, panel + 2, 0, begin)).block;
        for (int row = 0; row < rows; row += kTileRows) {
          const Upcoming upcoming{{next, next + panel_bytes(matrix)}, row ? 0 : block_bytes(matrix)};
          multiply_strip(strip, tiles + size_t(row) * groups + group * kTileRows, matrix.bias, upcoming,
                         y + row * y_stride + (panel - first) * kPanel, y_stride);
        }
      }
    }
  }
}

// How many of the rows AMX takes. For a row of a block, VNNI issues 8 dot products and 3 instructions that scale them,
// and AMX leaves only those 3. A scale for each half of a group would double those and the tiles' traffic, for little gain.
inline int rows_for_tiles(const Matrix& matrix, int rows) {
  return matrix.rounds_inputs && traits_of(matrix.scales).parts == 1 ? rows / kTileRows * kTileRows : 0;
}

// `rows` is a multiple of kTileRows.
void multiply_integer_tiles(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  configure_tiles(kTileRows, kTileRows, kGroup);
  with_layout(matrix, [&](auto format) {
    using Format = decltype(format);
    if constexpr (Format::kParts == 1) multiply_strips<Format>(packed, rows, matrix, first, last, y, y_stride);
  });
  release_tiles();
}
