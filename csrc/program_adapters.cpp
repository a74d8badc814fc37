// Each row's own adapter, inside a linear layer or a lookup.
//
// The members share out a(x), and each then multiplies its panels of the layer's matrix. Only after that does it need
// the others' a(x), for its panels of b. They have long finished by then, so adapters add no barrier.
#include <stdexcept>

#include "program.h"

namespace shardwise {
namespace {

constexpr int kPanelsAtOnce = 64;  // of b

void check_fit(const MatrixChanges& changes, int outputs, bool (*fits)(const Matrix& a, const Matrix& b, const Matrix& base),
               const Matrix& base) {
  for (const MatrixChange& change : changes) {
    for (const LowRank& term : change.terms) {
      const bool is_dense = !is_quantized(term.a.dtype) && term.b.dtype == term.a.dtype;
      if (!is_dense || !fits(term.a, term.b, base) || term.first < 0 || term.first + term.b.outputs > outputs) {
        throw std::invalid_argument("an adapter does not fit its matrix");
      }
    }
  }
}

bool fits_linear(const Matrix& a, const Matrix& b, const Matrix& base) { return a.inputs == base.inputs && b.inputs == a.outputs; }
bool fits_table(const Matrix& a, const Matrix& b, const Matrix& base) { return a.outputs == base.outputs && b.inputs == a.inputs; }

void scale_and_shift(const MatrixChange& change, Span outputs, float* y) {
  for (int i = outputs.first; change.factors && i < outputs.last; ++i) y[i - outputs.first] *= change.factors[i];
  for (int i = outputs.first; change.bias && i < outputs.last; ++i) y[i - outputs.first] += change.bias[i];
}

}  // namespace

void Program::sort_adapted_rows() {
  for (const bool outputs_only : {false, true}) {
    const Rows kind{nullptr, 0, outputs_only};
    const auto adapter_of = [&](int row) { return tokens_[token_in(kind, row)].chunk->adapter; };
    auto& [rows, tiles] = adapted_[outputs_only];
    rows.clear();
    tiles.clear();
    for (int row = 0; row < count(kind); ++row) {
      if (adapter_of(row) > 0) rows.push_back(row);
    }
    std::stable_sort(rows.begin(), rows.end(), [&](int a, int b) { return adapter_of(a) < adapter_of(b); });
    for (int place = 0; place < int(rows.size()); ++place) {
      const int adapter = adapter_of(rows[place]);
      if (tiles.empty() || tiles.back().adapter != adapter || tiles.back().count == kernels_.tile_rows) {
        tiles.push_back({adapter, place, 0});
      }
      ++tiles.back().count;
    }
  }
}

void Program::reserve_for(const LowRank& term) {
  for (MemberScratch& scratch : scratch_) {
    scratch.low_rank_inputs.reserve(size_t(kernels_.tile_rows) * std::max(packed_floats(term.a), packed_floats(term.b)));
    scratch.low_rank_outputs.reserve(size_t(kernels_.tile_rows) * kPanelsAtOnce * kPanel);
  }
}

void Program::place_terms(const Matrix& matrix, MatrixChanges& changes, LowRanks& terms) {
  if (changes.empty()) return;
  check_fit(changes, matrix.outputs, fits_linear, matrix);
  terms.resize(std::max(terms.size(), changes.size()));
  for (size_t adapter = 0; adapter < changes.size(); ++adapter) {
    for (LowRank& term : changes[adapter].terms) {
      std::vector<LowRank>& earlier = terms[adapter];
      term.column = earlier.empty() ? 0 : earlier.back().column + padded(earlier.back().a.outputs);
      earlier.push_back(term);
      shrunk_width_ = std::max(shrunk_width_, term.column + padded(term.a.outputs));
      reserve_for(term);
    }
  }
  shrunk_.reserve(size_t(max_tokens_) * shrunk_width_);
}

void Program::shrink(int member, Rows x, const LowRanks& terms) {
  const auto& [rows, tiles] = adapted_[x.outputs_only];
  if (tiles.empty()) return;
  const auto panels_of = [&](size_t adapter) {
    if (adapter >= terms.size() || terms[adapter].empty()) return 0;
    return panels_in(terms[adapter].back().column + terms[adapter].back().a.outputs);
  };
  int panels = 0;
  for (const AdaptedRows::Tile& tile : tiles) panels += panels_of(tile.adapter);
  Span own = share(panels, member);  // from here on, counted from the first panel of the tile at hand
  float* packed = scratch_[member].low_rank_inputs.data();
  for (const AdaptedRows::Tile& tile : tiles) {
    const int count = panels_of(tile.adapter);
    if (std::max(own.first, 0) < std::min(own.last, count)) {
      const float* sources[kMaxTileRows];
      for (int i = 0; i < tile.count; ++i) sources[i] = x[rows[tile.first + i]];
      const Matrix* packed_for = nullptr;
      for (const LowRank& term : terms[tile.adapter]) {
        const int start = term.column / kPanel;
        const int first = std::max(own.first - start, 0), last = std::min(own.last - start, panels_in(term.a.outputs));
        if (first >= last) continue;
        if (!packed_for || !packs_alike(*packed_for, term.a)) kernels_.pack_tile(sources, tile.count, term.a, packed);
        packed_for = &term.a;
        float* out = shrunk_.data() + size_t(tile.first) * shrunk_width_ + term.column + first * kPanel;
        kernels_.multiply(packed, tile.count, term.a, first, last, out, shrunk_width_);
      }
    }
    own = {own.first - count, own.last - count};
  }
  const uint32_t next = scratch_[member].awaited_shrinks = shrinks_.value() + 1;
  if (shrinkers_.count.fetch_add(1, std::memory_order_acq_rel) + 1 == team_.size()) {
    shrinkers_.count.store(0, std::memory_order_relaxed);
    shrinks_.publish(next);
  }
}

// Adds the term to those of `outputs` that it has. Each of `targets` points at the first of `outputs`.
void Program::expand(int member, const LowRank& term, const float* const* sources, int rows, Span outputs,
                     float* const* targets) {
  const int begin = std::max(outputs.first - term.first, 0), end = std::min(outputs.last - term.first, term.b.outputs);
  if (begin >= end) return;
  float *packed = scratch_[member].low_rank_inputs.data(), *results = scratch_[member].low_rank_outputs.data();
  kernels_.pack_tile(sources, rows, term.b, packed);
  for (int first = begin / kPanel; first < panels_in(end); first += kPanelsAtOnce) {
    const int last = std::min(first + kPanelsAtOnce, panels_in(end)), width = (last - first) * kPanel;
    const int from = std::max(begin, first * kPanel), to = std::min(end, last * kPanel);
    kernels_.multiply(packed, rows, term.b, first, last, results, width);
    for (int i = 0; i < rows; ++i) {
      float* y = targets[i] + term.first + from - outputs.first;
      kernels_.add(y, results + i * width + from - first * kPanel, y, to - from);
    }
  }
}

void Program::apply_changes(int member, const MatrixChanges& changes, bool outputs_only, Span outputs, float* y,
                            size_t y_stride) {
  const auto& [rows, tiles] = adapted_[outputs_only];
  if (tiles.empty()) return;
  shrinks_.wait_for(scratch_[member].awaited_shrinks, team_.wait_style());
  for (const AdaptedRows::Tile& tile : tiles) {
    if (size_t(tile.adapter) >= changes.size()) continue;
    const float* sources[kMaxTileRows];
    float* targets[kMaxTileRows];
    for (int i = 0; i < tile.count; ++i) {
      targets[i] = y + rows[tile.first + i] * y_stride;
      scale_and_shift(changes[tile.adapter], outputs, targets[i]);
    }
    for (const LowRank& term : changes[tile.adapter].terms) {
      for (int i = 0; i < tile.count; ++i) sources[i] = shrunk_.data() + size_t(tile.first + i) * shrunk_width_ + term.column;
      expand(member, term, sources, tile.count, outputs, targets);
    }
  }
}

void Program::embed_adapted(Matrix table, MatrixChanges changes, int first, bool by_position, float scale, Rows out) {
  check_fit(changes, table.inputs, fits_table, table);
  for (const MatrixChange& change : changes) {
    for (const LowRank& term : change.terms) {
      reserve_for(term);
      for (MemberScratch& scratch : scratch_) scratch.rows.reserve(padded(term.a.inputs));
    }
  }
  embed(table, first, by_position, 1, out);
  add_row_wise(out, {}, [=](int member, Span own) {
    for (int row = own.first; row < own.last; ++row) {
      const int index = (by_position ? tokens_[row].sight.position : tokens_[row].id) - first;
      const size_t adapter = tokens_[row].chunk->adapter;
      if (index < 0 || index >= table.outputs) continue;
      float* y = out[row];
      if (adapter < changes.size()) {
        scale_and_shift(changes[adapter], {0, table.inputs}, y);
        for (const LowRank& term : changes[adapter].terms) {
          float* shrunk = scratch_[member].rows.data();
          kernels_.lookup(term.a, index, shrunk);
          expand(member, term, &shrunk, 1, {0, table.inputs}, &y);
        }
      }
      std::for_each(y, out[row + 1], [scale](float& value) { value *= scale; });
    }
  });
}

}  // namespace shardwise
