// Linear layers and experts: which thread multiplies what, and in which order.
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "program.h"

namespace shardwise {
namespace {

constexpr int kMaxTileRows = 16;
// With many rows, this much of the weights stays in L2 while every tile passes over it.
constexpr size_t kBlockBytes = 256 << 10;

int panels_per_block(const Matrix& matrix) {
  Matrix span = matrix;
  span.depth = std::clamp(matrix.depth, kGroup, span_inputs(matrix));
  return std::clamp(int(kBlockBytes / panel_bytes(span)) / 2 * 2, 2, 16);
}

bool packs_apart(const Projection& projection) {
  const auto key = [](const Matrix& m) { return std::tie(m.dtype, m.has_zeros, m.rounds_inputs, m.depth, m.order); };
  return projection.gate && key(*projection.gate) != key(projection.matrix);
}

}  // namespace

void Program::reserve_for(const Projection& projection) {
  const Matrix& matrix = projection.matrix;
  for (int slot = 0; slot <= packs_apart(projection); ++slot) {
    const size_t floats = packed_floats(slot ? *projection.gate : matrix);
    packed_[slot].reserve(max_tokens_ * floats);
    for (MemberScratch& scratch : scratch_) scratch.packed[slot].reserve(kernels_.tile_rows * floats);
  }
  if (!projection.gate) return;
  for (MemberScratch& scratch : scratch_) {
    scratch.gate.reserve(size_t(kernels_.tile_rows) * padded(matrix.outputs));
    scratch.gate.reserve(size_t(max_tokens_) * panels_per_block(matrix) * kPanel);
  }
}

// `picked` lists the rows of x to use; null means the first `rows`.
const float* Program::pack(int member, Rows x, const int* picked, int rows, const Matrix& matrix, int slot) {
  const int tile_rows = rows_in_tile(matrix, rows, kernels_.tile_rows);
  const auto pack_tile = [&](int first, float* packed) {
    const float* sources[kMaxTileRows];
    const int size = std::min(tile_rows, rows - first);
    for (int i = 0; i < size; ++i) sources[i] = x[picked ? picked[first + i] : first + i];
    kernels_.pack_tile(sources, size, matrix, packed + first * packed_floats(matrix));
  };
  if (rows <= tile_rows) {  // a private copy costs less than a barrier
    pack_tile(0, scratch_[member].packed[slot].data());
    return scratch_[member].packed[slot].data();
  }
  const auto [first, last] = share((rows + tile_rows - 1) / tile_rows, member);
  for (int tile = first; tile < last; ++tile) pack_tile(tile * tile_rows, packed_[slot].data());
  team_.barrier();
  return packed_[slot].data();
}

void Program::project(int member, Rows x, const int* picked, int rows, const Projection& projection, Rows out) {
  const float* packed = pack(member, x, picked, rows, projection.matrix, 0);
  const float* for_gate = packs_apart(projection) ? pack(member, x, picked, rows, *projection.gate, 1) : packed;
  const auto [begin, end] = share(panels_in(out.width), member);
  const int block = rows <= kernels_.tile_rows ? end - begin : panels_per_block(projection.matrix);
  float* gate = projection.gate ? scratch_[member].gate.data() : nullptr;
  for (int first = begin; first < end; first += block) {
    const int last = std::min(first + block, end), width = (last - first) * kPanel;
    kernels_.multiply(packed, rows, projection.matrix, first, last, out.data + first * kPanel, padded(out.width));
    if (gate) kernels_.multiply(for_gate, rows, *projection.gate, first, last, gate, width);
    for (int row = 0; projection.activation && row < rows; ++row) {
      kernels_.activate(*projection.activation, gate ? gate + row * width : nullptr, out[row] + first * kPanel, width);
    }
  }
}

Lookahead Program::first_reads(const Matrix& matrix, int member) const {
  const auto [begin, end] = share(panels_in(matrix.outputs), member);
  return {matrix.panels + begin * panel_bytes(matrix), (end - begin) / 4 * panel_bytes(matrix)};
}

void Program::linear(Rows x, Projection projection, Rows out) {
  reserve_for(projection);
  matrices_.push_back(projection.matrix);
  operations_.push_back([=, next = matrices_.size()](int member) {
    project(member, x, nullptr, count(x), projection, out);
    scratch_[member].lookahead = first_reads(matrices_[next % matrices_.size()], member);
  });
}

// Each row goes to its `chosen` best experts, weighted by the softmax of their logits, or else of all.
void Program::route(Rows router_logits, int chosen, bool renormalize) {
  routes_.assign(router_logits.width, {});
  std::vector<int> order(router_logits.width);
  for (int row = 0; row < count(router_logits); ++row) {
    const float* logits = router_logits[row];
    std::iota(order.begin(), order.end(), 0);
    for (auto next = order.begin(); next != order.begin() + chosen; ++next) {
      std::iter_swap(next, std::max_element(next, order.end(), [&](int a, int b) { return logits[a] < logits[b]; }));
    }
    float total = 0;
    for (int i = 0; i < (renormalize ? chosen : router_logits.width); ++i) {
      total += std::exp(logits[order[i]] - logits[order[0]]);
    }
    for (int i = 0; i < chosen; ++i) {
      routes_[order[i]].rows.push_back(row);
      routes_[order[i]].weights.push_back(std::exp(logits[order[i]] - logits[order[0]]) / total);
    }
  }
}

void Program::experts(Rows x, Rows router_logits, std::vector<Expert> experts, int chosen, bool renormalize,
                      Rows inner, Rows partial, Rows out) {
  for (const Expert& expert : experts) {
    reserve_for(expert.up);
    reserve_for(expert.down);
  }
  operations_.push_back([=](int member) {
    if (member == 0) route(router_logits, chosen, renormalize);
    // A member adds up the same columns that it computes.
    const auto [first, last] = share(panels_in(out.width), member);
    for (int row = 0; row < count(x); ++row) std::fill(out[row] + first * kPanel, out[row] + last * kPanel, 0.f);
    team_.barrier();
    bool is_first = true;
    for (size_t index = 0; index < experts.size(); ++index) {
      const Route& route = routes_[index];
      const int rows = int(route.rows.size());
      if (rows == 0 || experts[index].up.matrix.outputs == 0) continue;  // with no width, another rank holds it
      if (!std::exchange(is_first, false)) team_.barrier();  // the last one's inputs may still be read
      project(member, x, route.rows.data(), rows, experts[index].up, inner);
      team_.barrier();
      project(member, inner, nullptr, rows, experts[index].down, partial);
      for (int i = 0; i < rows; ++i) {
        float* sum = out[route.rows[i]];
        const float weight = route.weights[i], *term = partial[i];
        for (int column = first * kPanel; column < last * kPanel; ++column) sum[column] += weight * term[column];
      }
    }
  });
}

}  // namespace shardwise
