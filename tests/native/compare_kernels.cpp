// Holds each instruction set's kernels against the portable ones, on seeded values at odd sizes. It needs no
// Python, so it runs under an emulator, and every buffer has its exact size, for AddressSanitizer to watch.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "../../csrc/amx.h"
#include "../../csrc/dispatch.h"
#include "../../csrc/tile_view.h"
#include "amx_emulator.h"

namespace shardwise {
MatrixKernels avx2_tiles();
}

using namespace shardwise;
using Values = std::vector<float>;

namespace {

std::mt19937 generator;

int one_of(std::initializer_list<int> choices) { return choices.begin()[generator() % choices.size()]; }

Values normal(size_t count) {
  Values values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

// Any such bytes are a finite value near 1 as a float32, bfloat16 or float16.
void fill_with_floats(char* bytes, size_t count) {
  for (size_t i = 0; i < count; ++i) bytes[i] = i % 2 ? one_of({0x3e, 0x3f, 0xbe}) : generator();
}

// Every layout of blocks that has a kernel.
std::vector<Matrix> quantized_layouts() {
  std::vector<Matrix> found;
  for (int kind = int(DType::int8); kind <= int(DType::int6); ++kind) {
    for (int scales = 0; scales <= int(Scales::k_min_pair); ++scales) {
      for (int zero : {0, 4, 8, 16, 32, 128}) {
        for (bool has_zeros : {false, true}) {
          const Matrix layout{nullptr, nullptr, 0, 0, 0, DType(kind), Scales(scales), zero, has_zeros};
          if (has_kernel(layout)) found.push_back(layout);
        }
      }
    }
  }
  return found;
}

void fill_blocks(const Matrix& matrix, char* panel) {
  const size_t codes = code_bytes(matrix.dtype) * kPanel;
  for (char* block = panel + shared_bytes(matrix); block < panel + panel_bytes(matrix); block += block_bytes(matrix)) {
    std::generate_n(block, matrix.scales >= Scales::k_scale ? block_bytes(matrix) : codes, std::ref(generator));
    if (matrix.scales == Scales::e8m0) std::generate_n(block + codes, kPanel, [] { return one_of({120, 126, 129}); });
    for (char* zero = block + block_bytes(matrix) - kPanel; matrix.has_zeros && zero < block + block_bytes(matrix); ++zero) {
      *zero = generator() % (2 * matrix.zero);
    }
  }
}

// All rows in one call, or each alone and in two runs of panels, or all after rounding them to bfloat16.
enum class Feed { batch, pieces, bfloat16 };

Values rounded_to_bfloat16(Values values) {
  for (float& value : values) {
    int exponent;
    const float fraction = std::frexp(value, &exponent);
    value = std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
  }
  return values;
}

Values linear(const MatrixKernels& kernels, Matrix matrix, bool rounds_inputs, Feed feed = Feed::batch) {
  const int rows = one_of({1, 2, 3, 5, 8, 13, 25, 50}), outputs = one_of({1, 49, 130}), inputs = one_of({1, 63, 257, rows < 20 ? 2100 : 96});
  const Values bias = normal(padded(outputs)), x = normal(rows * inputs), factors = normal(padded(outputs));
  std::vector<int> order((inputs + kGroup - 1) / kGroup * kGroup, -1), super_block_of(order.size() / kGroup);
  const Values input_scales = normal(order.size());
  uint8_t levels[16];
  matrix.bias = bias.data(), matrix.outputs = outputs, matrix.inputs = inputs, matrix.depth = padded(inputs);
  if (is_quantized(matrix.dtype)) {
    for (int i = 0; i < inputs; ++i) order[i] = i;
    std::shuffle(order.begin(), order.end(), generator);
    for (size_t group = 0; group < super_block_of.size(); ++group) super_block_of[group] = (group + 3) / 8;
    matrix.depth = int(order.size()), matrix.rounds_inputs = rounds_inputs;
    matrix.order = generator() % 2 ? order.data() : nullptr;
    matrix.input_scales = generator() % 2 ? input_scales.data() : nullptr;
    if (traits_of(matrix.scales).shared_bytes) matrix.super_blocks = super_block_of.back() + 1, matrix.super_block_of = super_block_of.data();
  }
  if (matrix.dtype == DType::table4) {
    for (uint8_t& level : levels) level = generator() % (2 * matrix.zero);
    matrix.levels = levels;
    if (matrix.zero != 128) matrix.unit = 0.5f, matrix.factors = generator() % 2 ? factors.data() : nullptr;
  }
  const bool may_have_floats = matrix.dtype == DType::int4 && matrix.scales <= Scales::float16 && !matrix.has_zeros;
  if (may_have_floats && !rounds_inputs && generator() % 2) matrix.float_levels = factors.data();
  std::vector<char> panels(panels_in(outputs) * panel_bytes(matrix));
  fill_with_floats(panels.data(), panels.size());
  for (int panel = 0; is_quantized(matrix.dtype) && panel < panels_in(outputs); ++panel) fill_blocks(matrix, &panels[panel * panel_bytes(matrix)]);
  matrix.panels = panels.data();

  Values packed(rows * packed_floats(matrix)), y(rows * padded(outputs) + padded(inputs));
  const Values fed = feed == Feed::bfloat16 ? rounded_to_bfloat16(x) : x;
  std::vector<const float*> sources;
  for (int row = 0; row < rows; ++row) sources.push_back(&fed[row * inputs]);
  kernels.lookup(matrix, outputs - 1, &y[rows * padded(outputs)]);
  if (is_quantized(matrix.dtype) && !rounds_inputs) {
    const size_t start = y.size();
    y.resize(start + inputs * kPanel);
    kernels.dequantize(matrix, {panels_in(outputs) - 1, panels_in(outputs)}, {0, matrix.depth / kGroup}, &y[start], kPanel);
  }
  if (feed == Feed::pieces) {
    const int all = panels_in(outputs);
    for (int row = 0; row < rows; ++row) {
      kernels.pack_tile(&sources[row], 1, matrix, packed.data());
      for (const auto [first, last] : {Span{0, all / 3}, Span{all / 3, all}}) {
        kernels.multiply(packed.data(), 1, matrix, first, last, &y[(row * all + first) * kPanel], padded(outputs));
      }
    }
    return y;
  }
  for (int row = 0; row < rows; row += kernels.tile_rows) {
    kernels.pack_tile(&sources[row], std::min(kernels.tile_rows, rows - row), matrix, &packed[row * packed_floats(matrix)]);
  }
  kernels.multiply(packed.data(), rows, matrix, 0, panels_in(outputs), y.data(), padded(outputs));
  return y;
}

// The last six tokens, as a chain or a tree, see everything or else three spans. Slots that none sees hold NaN.
Values attention(const Kernels& kernels, DType dtype) {
  const int dim = one_of({2, 24, 64, 80}), tokens = one_of({6, 37, 100}), blocks[] = {3, 0, 6, 1, 5, 2, 4};
  const int window = one_of({kNoWindow, 19, 70}), root = tokens - 6;
  const bool is_tree = generator() % 2, is_sparse = tokens > 6 && generator() % 2;
  const uint64_t paths[] = {0b1, 0b11, 0b101, 0b1000, 0b10101, 0b101000};
  Span spans[6][3];
  Sight sights[6];
  for (int i = 0; i < 6; ++i) {
    const int position = root + (is_tree ? __builtin_popcountll(paths[i]) - 1 : i);
    spans[i][0] = {0, is_sparse ? 3 : position + 1}, spans[i][1] = {5 + i, 9 + i}, spans[i][2] = {position - 9, position + 1};
    sights[i] = {root + i, position, position == root + i ? 0 : paths[i], spans[i], is_sparse ? 3 : 1};
  }

  const size_t half = scales_offset(dim, dtype) + is_quantized(dtype) * kPanel * sizeof(float);
  std::vector<char> memory(7 * 2 * half);
  Values queries = normal(6 * dim), out(6 * dim);
  AttentionTile tile{};
  tile.cache = {memory.data(), memory.data() + half, 2 * half, dim, dtype};
  tile.scale = 0.2f, tile.soft_cap = one_of({0, 2});
  for (int t = 0; t < tokens; ++t) {
    const bool is_unseen = t <= root - window || (is_sparse && t >= 14 && t < root - 9);
    const Values key = is_unseen ? Values(dim, NAN) : normal(dim), value = is_unseen ? key : normal(dim);
    kernels.store(tile.cache, blocks[t / kPanel], t % kPanel, key.data(), value.data());
  }
  for (int first = 0; first < 6; first += tile.rows) {
    tile.rows = std::min(kernels.attention_rows, 6 - first);
    const Sight* own[kMaxAttentionRows];
    for (int i = 0; i < tile.rows; ++i) {
      tile.queries[i] = &queries[(first + i) * dim], tile.outputs[i] = &out[(first + i) * dim];
      own[i] = &sights[first + i], tile.slopes[i] = 0.01f * (first + i);
    }
    TileView view;
    view.fill(tile, own, blocks, {window});
    Values scores(tile.rows * tile.block_count * kPanel);
    tile.scores = scores.data();
    kernels.attend(tile);
  }
  return out;
}

// Rows that see more and more of a part, of which some see nothing. Then the indexer's scores of the same tokens.
Values latent_attention(const Kernels& kernels, DType dtype) {
  const int rows = one_of({1, 7, 20, 32, 48}), count = one_of({1, 13, kPartTokens}), width = one_of({3, 40, 130});
  CachedVectors kinds[] = {{nullptr, width, dtype}, {nullptr, one_of({2, 18}), dtype}};
  std::vector<char> memory[2];
  std::vector<int> slots(7 * kPanel);
  for (size_t i = 0; i < slots.size(); ++i) slots[i] = i * 5 % slots.size();
  for (int kind = 0; kind < 2; ++kind) {
    memory[kind].resize(7 * block_bytes(kinds[kind]));
    kinds[kind].items = memory[kind].data();
    for (const int slot : slots) kernels.store_vector(kinds[kind], slot, normal(kinds[kind].width).data());
  }
  LatentPart part{kinds, 2, slots.data(), count, kPanel, rows, nullptr, nullptr, nullptr};
  Values queries = normal(depth_of(part) * padded(rows)), weights = normal(rows), seen(padded(rows));
  Values keys(kPartTokens * key_stride(part)), scores(kPartTokens * padded(rows)), indexed(count);
  Values peaks(padded(rows)), masses(padded(rows)), out(rows * padded(width));
  part.queries = queries.data(), part.keys = keys.data(), part.scores = scores.data();
  for (int row = 0; row < rows; ++row) seen[row] = count - 3 * (rows - 1 - row);
  kernels.attend_part(part, seen.data(), {peaks.data(), masses.data(), out.data()});
  kernels.blend(out.data(), 0.5f, normal(width).data(), peaks[rows - 1], width);
  out.insert(out.end(), masses.begin(), masses.begin() + rows);
  weights.resize(padded(rows));
  kernels.index_part(part, weights.data(), indexed.data());
  out.insert(out.end(), indexed.begin(), indexed.end());
  return out;
}

Values rounding(const Kernels& kernels, DType kind) {
  const int groups = one_of({1, 7, 35});
  std::vector<uint8_t> codes(groups * code_bytes(kind));
  std::vector<uint16_t> scales(groups);
  const int8_t levels[] = {-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27};
  const float targets[] = {-14, -16, -30};
  const Rounding how{kind, kind == DType::table4 ? levels : nullptr, targets, code_bits(kind) == 8 ? 0 : 3};
  kernels.quantize(normal(groups * kGroup).data(), groups, how, codes.data(), scales.data());
  Values all(codes.begin(), codes.end());
  all.insert(all.end(), scales.begin(), scales.end());
  return all;
}

Values row_kernels(const Kernels& kernels, Function function) {
  const int width = one_of({3, 17, 100});
  Values x = normal(padded(width)), other = normal(width);
  kernels.add(x.data(), other.data(), x.data(), width);
  kernels.normalize({other.data(), other.data(), 1e-5f, bool(generator() % 2)}, x.data(), x.data(), width);
  kernels.rotate(x.data(), other.data(), other.data() + 1, width / 2, generator() % 2);
  kernels.activate({function, {0.5f, 0.4f, 0.5f, -1e-6f}}, nullptr, x.data(), padded(width));
  return x;
}

Values logit_kernels(const Kernels& kernels) {
  Values x = normal(4 * 64), out(5);
  kernels.find_peaks(x.data(), 4, 64, out.data());
  out[4] = kernels.sum_exponentials(x.data(), 4 * 64, out[0], 0.7f, one_of({-9, 1}));
  return out;
}

// From zeros, to another slot, and then in place.
Values convolution(const Kernels& kernels) {
  const int channels = one_of({3, 16, 77}), taps = one_of({2, 3, 4}), tokens = one_of({1, 2, 9}), width = padded(channels);
  const Values weight = normal(taps * channels), bias = normal(channels), x = normal(3 * tokens * channels);
  const Filters filters{weight.data(), generator() % 2 ? bias.data() : nullptr, taps, channels, {Function::silu, {}}};
  Values first((taps - 1) * channels), second(first), out(3 * tokens * width);
  float* const slots[] = {nullptr, first.data(), second.data(), second.data()};
  for (int i = 0; i < 3; ++i) {
    kernels.convolve(filters, {0, channels},
                     {tokens, &x[i * tokens * channels], size_t(channels), slots[i], slots[i + 1], &out[i * tokens * width],
                      size_t(width)});
  }
  out.insert(out.end(), second.begin(), second.end());
  return out;
}

// The results, then the state.
Values recurrence(const Kernels& kernels, bool delta_rule) {
  const int tokens = one_of({1, 2, 9}), key_dim = one_of({1, 7, 32}), value_dim = one_of({3, 32, 70});
  Values vectors = normal(tokens * (2 * key_dim + value_dim)), source = normal(key_dim * value_dim), gates(2 * tokens);
  for (float& gate : gates) gate = float(generator() % 100) / 100;
  for (float& item : vectors) item /= std::sqrt(float(key_dim));
  Values out(tokens * value_dim), target(source.size()), scratch(key_dim * kStripColumns);
  kernels.scan({tokens, key_dim, value_dim, {0, value_dim}, delta_rule, 0.5f, generator() % 2 ? source.data() : nullptr,
                target.data(), nullptr, &vectors[0], &vectors[key_dim], &vectors[2 * key_dim], gates.data(), out.data(),
                vectors.size() / tokens, 2, size_t(value_dim), scratch.data()});
  out.insert(out.end(), target.begin(), target.end());
  return out;
}

int failures = 0;

template <class Ours, class Theirs>
void compare_runs(const char* name, const char* what, int variant, double tolerance, Ours run, Theirs expected, int seeds) {
  for (int seed = variant * seeds; seed < (variant + 1) * seeds; ++seed) {
    generator.seed(seed);
    const Values ours = run();
    generator.seed(seed);
    const Values theirs = expected();
    double error = 0, size = 0;
    for (size_t i = 0; i < ours.size(); ++i) error += std::abs(ours[i] - theirs[i]), size += std::abs(theirs[i]);
    if (error <= tolerance * size) continue;
    std::printf("%s: %s %d differs by %g at seed %d\n", name, what, variant, error / size, seed);
    ++failures;
  }
}

template <class Run>
void compare(const Kernels& kernels, const char* what, int variant, double tolerance, Run run, int seeds = 16) {
  compare_runs(kernels.name, what, variant, tolerance, [&] { return run(kernels); }, [&] { return run(kernels_named("portable")); }, seeds);
}

#ifdef SHARDWISE_AMX
void expect(bool condition, const char* what) {
  if (!condition) std::printf("tiles: it is not true that %s\n", what), ++failures;
}

void compare_tiles(const char* name, const MatrixKernels& tiles, const MatrixKernels& twin) {
  const Matrix dense{nullptr, nullptr, 0, 0, 0, DType::bfloat16};
  const auto batch = [&] { return linear(tiles, dense, false); };
  compare_runs(name, "bfloat16 linear", 0, 1e-6, batch, [&] { return linear(twin, dense, false, Feed::bfloat16); }, 96);
  compare_runs(name, "bfloat16 batch", 0, 0, batch, [&] { return linear(tiles, dense, false, Feed::pieces); }, 96);
  int index = 0;
  for (const Matrix& layout : quantized_layouts()) {
    const bool rounds_inputs = layout.dtype != DType::fp8;
    compare_runs(name, "quantized batch", ++index, 0, [&] { return linear(tiles, layout, rounds_inputs); },
                 [&] { return linear(twin, layout, rounds_inputs, Feed::pieces); }, 16);
  }
  expect(passes_self_check(tiles, twin), "the self-check passes");
  std::printf("%s compared\n", name);
}

void compare_amx() {
  if (request_amx()) {
    expect(supported_kernels()[0]->name == std::string("amx"), "they are chosen");
    return compare_tiles("amx tiles", amx_tiles(), avx512_vnni_matrices);
  }
  // If only the permission is missing, LDTILECFG runs without a signal, so the emulator cannot follow.
  if (has_amx() || !__builtin_cpu_supports("avx2")) return;
  emulate_amx();
  const bool has_vnni = __builtin_cpu_supports("avx512vnni");
  const MatrixKernels tiles = has_vnni ? amx_tiles() : avx2_tiles(), twin = has_vnni ? avx512_vnni_matrices : avx2_matrices;
  compare_tiles(has_vnni ? "emulated tiles with avx512_vnni" : "emulated tiles with avx2", tiles, twin);
  expect(!tiles_are_configured, "they are released");
  for (const int opcode : {kBfloat16Opcode, kInt8Opcode}) {
    broken_opcode = opcode;
    expect(!passes_self_check(tiles, twin), "the self-check finds a wrong sum");
  }
}
#endif

}  // namespace

int main() {
#ifdef SHARDWISE_AMX
  compare_amx();
#endif
  for (const Kernels* kernels : supported_kernels()) {
    if (kernels == &kernels_named("portable")) continue;
    for (int index = 0; index <= int(DType::fp8); ++index) {
      const DType dtype = DType(index);
      const bool in_pairs = dtype == DType::bfloat16 && (kernels->name == std::string("avx512_bf16") || kernels->name == std::string("amx"));
      const Matrix dense{nullptr, nullptr, 0, 0, 0, dtype};
      if (!is_quantized(dtype)) compare(*kernels, "linear", index, in_pairs ? 1e-2 : 1e-5, [&](auto& k) { return linear(k, dense, false); });
      compare(*kernels, "attention", index, 1e-5, [&](auto& k) { return attention(k, dtype); });
      compare(*kernels, "latent", index, 1e-5, [&](auto& k) { return latent_attention(k, dtype); });
    }
    for (const DType kind : {DType::int8, DType::fp8, DType::table4, DType::int5, DType::int6}) {
      compare(*kernels, "rounding", int(kind), 0, [&](auto& k) { return rounding(k, kind); });
    }
    int index = 0;
    for (const Matrix& layout : quantized_layouts()) {
      compare(*kernels, "quantized linear", ++index, 1e-5, [&](auto& k) { return linear(k, layout, false); }, 4);
      if (layout.dtype == DType::fp8) continue;
      // Without VNNI, x86 scales the inputs so that no sum in 16 bits overflows.
      const bool sums_pairs = kernels->name == std::string("avx2") || kernels->name == std::string("avx512");
      const bool scales_apart = sums_pairs && (layout.zero >= 32 || layout.dtype == DType::int5);
      compare(*kernels, "integer linear", index, scales_apart ? 3e-2 : 2e-4, [&](auto& k) { return linear(k, layout, true); }, 6);
    }
    for (int index = 0; index <= int(Function::clamped_swiglu); ++index) {
      compare(*kernels, "rows", index, 1e-5, [&](auto& k) { return row_kernels(k, Function(index)); });
    }
    compare(*kernels, "logits", 0, 1e-5, logit_kernels);
    compare(*kernels, "convolution", 0, 1e-5, convolution);
    for (const bool delta_rule : {false, true}) {
      compare(*kernels, "recurrence", delta_rule, 1e-5, [&](auto& k) { return recurrence(k, delta_rule); });
    }
    std::printf("%s compared\n", kernels->name);
  }
  return failures || supported_kernels().size() < 2;
}
