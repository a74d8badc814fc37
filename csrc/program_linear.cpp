// Linear layers: which thread multiplies what, and in which order.
#include <utility>

#include "program.h"

namespace shardwise {
namespace {

// With many rows, this much of the weights stays in L2 while every tile passes over it.
constexpr size_t kBlockBytes = 256 << 10;
// Each run of rows reads the weights again, which takes this many rows to hide.
constexpr int kLeastSentRows = 64, kMostSentRuns = 8;

int panels_per_block(const Matrix& matrix) {
  Matrix span = matrix;
  span.depth = std::clamp(matrix.depth, kGroup, span_inputs(matrix));
  return std::clamp(int(kBlockBytes / panel_bytes(span)) / 2 * 2, 2, 16);
}

}  // namespace

bool Projection::packs_apart() const { return gate && !packs_alike(matrix, *gate); }

int Program::panels_at_once(const Matrix& matrix, int rows) const {
  return rows <= kernels_.tile_rows ? panels_in(matrix.outputs) : panels_per_block(matrix);
}

void Program::reserve_packed(const Matrix& matrix, int slot) {
  packed_[slot].reserve(max_tokens_ * packed_floats(matrix));
  for (MemberScratch& scratch : scratch_) scratch.packed[slot].reserve(kernels_.tile_rows * packed_floats(matrix));
}

void Program::reserve_for(const Projection& projection) {
  const Matrix& matrix = projection.matrix;
  reserve_packed(matrix, 0);
  if (projection.packs_apart()) reserve_packed(*projection.gate, 1);
  if (!projection.gate) return;
  for (MemberScratch& scratch : scratch_) {
    scratch.gate.reserve(size_t(kernels_.tile_rows) * padded(matrix.outputs));
    scratch.gate.reserve(size_t(max_tokens_) * panels_per_block(matrix) * kPanel);
  }
}

const float* Program::pack(int member, Rows x, int rows, const Matrix& matrix, int slot) {
  const int tile_rows = kernels_.tile_rows;
  const auto pack_tile = [&](int first, float* packed) {
    const float* sources[kMaxTileRows];
    const int size = std::min(tile_rows, rows - first);
    for (int i = 0; i < size; ++i) sources[i] = x[first + i];
    kernels_.pack_tile(sources, size, matrix, packed + first * packed_floats(matrix));
  };
  if (rows <= tile_rows) {  // a private copy costs less than a barrier
    pack_tile(0, scratch_[member].packed[slot].data());
    return scratch_[member].packed[slot].data();
  }
  const auto [first, last] = share((rows + tile_rows - 1) / tile_rows, member);
  for (int tile = first; tile < last; ++tile) pack_tile(tile * tile_rows, packed_[slot].data());
  team_.barrier(member);
  return packed_[slot].data();
}

void Program::project(int member, Rows x, int rows, const Projection& projection, Rows out) {
  const float* packed = pack(member, x, rows, projection.matrix, 0);
  const float* for_gate = projection.packs_apart() ? pack(member, x, rows, *projection.gate, 1) : packed;
  project_panels(member, packed, for_gate, rows, projection, share(panels_in(out.width), member), out);
}

// In runs of rows, each of which travels to the other hosts while the next is computed.
void Program::project_and_send(int member, Rows x, const Projection& projection, Rows out) {
  const int rows = count(x), runs = std::clamp(rows / kLeastSentRows, 1, kMostSentRuns);
  const int run_rows = ((rows + runs - 1) / runs + kernels_.tile_rows - 1) / kernels_.tile_rows * kernels_.tile_rows;
  const auto from = [](Rows all, int row) { return all.data = all[row], all; };
  int done = 0;
  for (int end = run_rows; end < rows; end += run_rows) {
    if (!NetworkGroup::is_worth_sending_ahead(out[end] - out[done])) continue;
    project(member, from(x, done), end - done, projection, from(out, done));
    team_.barrier(member);
    if (member == 0) std::get<NetworkGroup*>(group_)->send_ahead(out.data, out[rows] - out.data, out[end] - out.data);
    done = end;
  }
  project(member, from(x, done), rows - done, projection, from(out, done));
}

void Program::project_panels(int member, const float* packed, const float* for_gate, int rows,
                             const Projection& projection, Span panels, Rows out) {
  const auto [begin, end] = panels;
  const int block = panels_at_once(projection.matrix, rows);
  float* gate = projection.gate ? scratch_[member].gate.data() : nullptr;
  for (int first = begin; first < end; first += block) {
    const int last = std::min(first + block, end), width = (last - first) * kPanel;
    kernels_.multiply(packed, rows, projection.matrix, first, last, out.data + first * kPanel, padded(out.width));
    if (gate) kernels_.multiply(for_gate, rows, *projection.gate, first, last, gate, width);
    const Span outputs{first * kPanel, std::min(last * kPanel, projection.matrix.outputs)};
    if (!projection.changes.empty()) {
      apply_changes(member, projection.changes, out.outputs_only, outputs, out.data + first * kPanel, padded(out.width));
    }
    if (!projection.gate_changes.empty()) apply_changes(member, projection.gate_changes, out.outputs_only, outputs, gate, width);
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
  LowRanks terms;
  place_terms(projection.matrix, projection.changes, terms);
  if (projection.gate) place_terms(*projection.gate, projection.gate_changes, terms);
  const auto is_sent = std::make_shared<bool>(false);  // `reduce` sets it, if that comes next
  operations_.push_back([=, next = matrices_.size()](int member) {
    if (!terms.empty()) shrink(member, x, terms);
    if (*is_sent && projection.changes.empty() && projection.gate_changes.empty()) {
      project_and_send(member, x, projection, out);
    } else {
      project(member, x, count(x), projection, out);
    }
    scratch_[member].lookahead = first_reads(matrices_[next % matrices_.size()], member);
  });
  last_linear_ = {out.data, operations_.size(), is_sent};
}

// The slots take turns, so the barrier that ends one packing also frees the other slot for the next.
void Program::linears(Rows x, std::vector<Projection> projections, Rows out) {
  for (size_t i = 0; i < projections.size(); ++i) reserve_packed(projections[i].matrix, i % 2);
  matrices_.push_back(projections.front().matrix);
  LowRanks terms;
  for (Projection& projection : projections) place_terms(projection.matrix, projection.changes, terms);
  operations_.push_back([=, next = matrices_.size()](int member) {
    if (!terms.empty()) shrink(member, x, terms);
    Rows own = out;
    for (size_t i = 0; i < projections.size(); ++i) {
      const Matrix& matrix = projections[i].matrix;
      const float* packed = pack(member, x, count(x), matrix, i % 2);
      project_panels(member, packed, packed, count(x), projections[i], share(panels_in(matrix.outputs), member), own);
      own.data += matrix.outputs;
    }
    scratch_[member].lookahead = first_reads(matrices_[next % matrices_.size()], member);
  });
}

}  // namespace shardwise
