// y = x W' + bias by integer dot products. A block is unpacked into registers once, and then meets every row of a
// pass, so unpacking costs a batch no more than one token, and reading the weights overlaps all of the arithmetic.
#pragma once

constexpr int kPassRows = 48;  // whose sums stay in L1
constexpr int kStreams = kFewStreams ? 2 : 4;     // panels in a pass
constexpr int kRowStreams = kFewStreams ? 1 : 4;  // the same for a single row
constexpr int kAheadBytes = kFewStreams ? 4096 : 2048;  // of prefetches. Half this leaves a core waiting
// Vectors of outputs that share each load of x, and rows whose dot products are interleaved to hide their latency.
constexpr int kAbreast = kAccumulators >= 24 ? 2 : 1;
constexpr int kInterleaved = kTileRows % 4 ? smaller(3, kTileRows) : 4;

// Panels first, first + spacing, ... for up to kPassRows rows of consecutive tiles. Later spans add to y.
struct Pass {
  TileSpan span;
  int rows, first, spacing, panels;
  float* y;  // at the first panel's outputs
  size_t y_stride;
};

inline Ints load_to_all(const int32_t& value) {
#ifdef __AVX2__
  Ints all;
  asm volatile("vpbroadcastd %1, %0" : "=v"(all) : "m"(value));  // GCC would copy registers, or go through a scalar one
  return all;
#else
  return Ints{} + value;
#endif
}

// On AVX2, a pass broadcasts each word of a RoundedGroup once for all its outputs. A product then takes it from memory,
// with no instruction of its own.
constexpr bool kSpreadsInputs = kSumsPairs && kAbreast == 1;

template <class Format>
struct SpreadGroup {
  Ints quads[kQuads];
  Floats scale;
  union {
    Ints offset;
    Floats total;
  } sums[Format::kParts * (1 + Format::kHasMins)];

  void fill(const RoundedGroup<Format>& x) {
    UNROLL for (int quad = 0; quad < kQuads; ++quad) quads[quad] = load_to_all(x.quads[quad]);
    scale = broadcast(x.scale);
    UNROLL for (int part = 0; part < Format::kParts; ++part) {
      sums[part].offset = load_to_all(x.sums[part].offset);
      if constexpr (Format::kHasMins) sums[Format::kParts + part].total = broadcast(x.sums[Format::kParts + part].total);
    }
  }
};

inline const Ints& load_to_all(const Ints& all) { return all; }
inline Floats broadcast(Floats all) { return all; }

template <class Format, class Group>
inline Floats add_scaled(Floats sum, Ints dot, const BlockScales<Format>& block, const Group& x, int part) {
  sum = multiply_add(as_floats(dot), block.scales[part] * x.scale, sum);
  if constexpr (Format::kHasMins) sum = multiply_add(-block.mins[part], broadcast(x.sums[Format::kParts + part].total), sum);
  return sum;
}

template <class Format>
inline void prefetch_after(Part own, const Matrix& matrix, int group) {
  constexpr int kLines = code_bytes(Format::kKind) * kPanel / 64 + 1;
  if (own.index) return;
  asm volatile("");  // GCC drops the call of a function that does nothing but prefetch
  UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch(own.block + line * 64 + kAheadBytes, 0, 2);
  if constexpr (Format::kKind != DType::int8 && !kFewStreams) {
    if (matrix.super_blocks) __builtin_prefetch(own.panel + (matrix.super_block_of[group] + 1) * 32 * (1 + Format::kHasMins));
  }
}

// A panel's first block lies after its super-blocks' factors, so the prefetches of its blocks would leave a gap.
inline void prefetch_gap(Part own, const Matrix& matrix) {
  asm volatile("");
  for (size_t at = 0; !own.index && at < shared_bytes(matrix); at += 64) __builtin_prefetch(own.panel + at + kAheadBytes, 0, 2);
}

template <class Format, int Abreast>
struct Unpacked {
  Words levels[Abreast][kQuads];
  BlockScales<Format> scales[Abreast];

  void read(int v, const Matrix& matrix, Part own, int group, Words table) {
    scales[v] = scales_of<Format>(matrix, own, group);
    unrolled<kQuads>([&](auto quad) { levels[v][quad] = quad_of<Format::kKind>(own, quad, table); });
  }

  template <int Rows, class Group>
  void add_products(const Group* x, Floats (*sums)[Abreast]) const {
    unrolled<Format::kParts>([&](auto part) {
      Ints dots[Rows][Abreast];
      unrolled<Rows, Abreast>([&](auto row, auto v) { dots[row][v] = load_to_all(x[row].sums[part].offset); });
      unrolled<kQuads / Format::kParts, Rows>([&](auto i, auto row) {
        constexpr int kQuad = part * kQuads / Format::kParts + i;
        const Ints& inputs = load_to_all(x[row].quads[kQuad]);
        unrolled<Abreast>([&](auto v) {
#ifdef SUMS_PAIRS
          if constexpr (kInShorts<Format>) add_short_products(dots[row][v], levels[v][kQuad], inputs);
#endif
          if constexpr (!kInShorts<Format>) add_byte_products(dots[row][v], levels[v][kQuad], inputs);
        });
      });
      unrolled<Rows, Abreast>([&](auto row, auto v) {
#ifdef SUMS_PAIRS
        if constexpr (kInShorts<Format>) dots[row][v] = add_halves(dots[row][v]);
#endif
        sums[row][v] = add_scaled(sums[row][v], dots[row][v], scales[v], x[row], part);
      });
    });
  }

  template <class Group>
  void add_rows(const Group* x, int rows, Floats (*sums)[Abreast]) const {
    _Pragma("GCC unroll 1") for (; rows >= kInterleaved; rows -= kInterleaved, x += kInterleaved, sums += kInterleaved) {
      add_products<kInterleaved>(x, sums);
    }
    _Pragma("GCC unroll 1") for (; rows > 0; --rows) add_products<1>(x++, sums++);
  }
};

// The vectors of a pass's outputs. With an odd number of them, the last is computed twice.
struct PassParts {
  static constexpr int kMost = kStreams * kPerPanel;
  Part parts[kMost];
  int count;

  PassParts(const Pass& pass, const Matrix& matrix) : count((pass.panels * kPerPanel + kAbreast - 1) / kAbreast * kAbreast) {
    for (int i = 0; i < count; ++i) {
      parts[i] = part_of(matrix, pass.first + smaller(i / kPerPanel, pass.panels - 1) * pass.spacing, i % kPerPanel, 0);
    }
  }

  // Calls `body` with each row, the index of each part, its place in y, and the values that its sum starts from.
  template <class Body>
  void for_each_sum(const Pass& pass, const Matrix& matrix, Body body) const {
    for (int row = 0; row < pass.rows; ++row) {
      for (int i = 0; i < count; ++i) {
        float* y = pass.y + row * pass.y_stride + (parts[i].output - pass.first * kPanel);
        body(row, i, y, pass.span.begin ? y : matrix.bias ? matrix.bias + parts[i].output : nullptr);
      }
    }
  }
};

template <class Format>
FLAT void multiply_pass(const Pass& given_pass, const Matrix& given) {
  const Matrix matrix = given;  // a local copy's fields stay in registers
  const Pass pass = given_pass;
  const PassParts all(pass, matrix);
  Floats sums[PassParts::kMost / kAbreast][kPassRows][kAbreast];
  all.for_each_sum(pass, matrix, [&](int row, int i, float*, const float* start) {
    sums[i / kAbreast][row][i % kAbreast] = start ? load(start) : Floats{};
  });
  for (int i = 0; pass.span.is_first && !pass.span.begin && i < all.count; ++i) prefetch_gap(all.parts[i], matrix);
  const Words table = levels_of(matrix);
  const size_t step = block_bytes(matrix), groups = matrix.depth / kGroup;
  const auto* tiles = reinterpret_cast<const RoundedGroup<Format>*>(pass.span.x);
  for (int group = pass.span.begin / kGroup; group < pass.span.end / kGroup; ++group) {
    const auto for_each_tile = [&](auto body) {
      for (int first = 0; first < pass.rows; first += kTileRows) {
        const int rows = smaller(kTileRows, pass.rows - first);
        body(tiles + first * groups + group * rows, first, rows);
      }
    };
    SpreadGroup<Format> spread[kSpreadsInputs ? kPassRows : 1];
    if constexpr (kSpreadsInputs) {
      for_each_tile([&](auto* x, int first, int rows) {
        for (int row = 0; row < rows; ++row) spread[first + row].fill(x[row]);
      });
    }
    for (int set = 0; set < all.count / kAbreast; ++set) {
      Unpacked<Format, kAbreast> block;
      unrolled<kAbreast>([&](auto v) {
        Part own = all.parts[set * kAbreast + v];
        own.block += group * step;
        if constexpr (kPerPanel == 1) own.index = 0;
        if (pass.span.is_first) prefetch_after<Format>(own, matrix, group);
        block.read(v, matrix, own, group, table);
      });
      if constexpr (kSpreadsInputs) {
        block.add_rows(spread, pass.rows, sums[set]);
      } else {
        for_each_tile([&](auto* x, int first, int rows) { block.add_rows(x, rows, sums[set] + first); });
      }
    }
  }
  all.for_each_sum(pass, matrix, [&](int row, int i, float* y, const float*) { save(y, sums[i / kAbreast][row][i % kAbreast]); });
}

// The same sums in the same order for a single row, which is all of its pass.
template <class Format>
FLAT void multiply_row(const Pass& pass, const Matrix& given) {
  const Matrix matrix = given;
  const int panels = kRowStreams == 1 ? 1 : pass.panels, first = pass.first, spacing = pass.spacing;
  const Part lead = part_of(matrix, first, 0, 0);
  const size_t step = block_bytes(matrix), apart = spacing * panel_bytes(matrix);
  Floats sums[kRowStreams][kPerPanel][1];
  const auto for_each_part = [&](int group, auto body) {
    for (int i = 0; i < panels; ++i) {
      unrolled<kPerPanel>([&](auto index) {
        const int output = lead.output + i * spacing * kPanel + index * kLanes;
        body(Part{lead.block + i * apart + group * step, index, lead.panel + i * apart, output}, sums[i] + index);
      });
    }
  };
  for_each_part(0, [&](Part own, auto* sum) {
    **sum = matrix.bias ? load(matrix.bias + own.output) : Floats{};
    prefetch_gap(own, matrix);
  });
  const Words table = levels_of(matrix);
  const auto* x = reinterpret_cast<const RoundedGroup<Format>*>(pass.span.x);
  for (int group = 0; group < matrix.depth / kGroup; ++group) {
    const auto add = [&](const auto* inputs) {
      for_each_part(group, [&](Part own, auto* sum) {
        Unpacked<Format, 1> block;
        prefetch_after<Format>(own, matrix, group);
        block.read(0, matrix, own, group, table);
        block.template add_products<1>(inputs, sum);
      });
    };
    if constexpr (kSpreadsInputs) {
      SpreadGroup<Format> spread;
      spread.fill(x[group]), add(&spread);
    } else {
      add(x + group);
    }
  }
  for_each_part(0, [&](Part own, auto* sum) { save(pass.y + (own.output - lead.output), **sum); });
}

// A pass's panels lie far apart, so that each is one long stream.
void multiply_integers(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  const int depth = matrix.depth, span_length = rows > kTileRows ? span_inputs(matrix) : depth;
  const int streams = rows == 1 ? kRowStreams : kStreams, spacing = (last - first) / streams, done = spacing * streams;
  with_layout(matrix, [&](auto format) {
    const auto run = rows == 1 ? multiply_row<decltype(format)> : multiply_pass<decltype(format)>;
    for (int begin = 0; begin < depth; begin += span_length) {
      for (int row = 0; row < rows; row += kPassRows) {
        const TileSpan span{packed + row * packed_floats(matrix), begin, smaller(begin + span_length, depth), row == 0};
        const int count = smaller(kPassRows, rows - row);
        float* out = y + row * y_stride;
        for (int i = 0; i < spacing; ++i) run({span, count, first + i, spacing, streams, out + i * kPanel, y_stride}, matrix);
        if (first + done < last) run({span, count, first + done, 1, last - first - done, out + done * kPanel, y_stride}, matrix);
      }
    }
  });
}
