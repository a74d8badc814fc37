// All of a layer's chosen experts in two passes: up by runs of whole experts, then down by output columns.
// A row's experts are added in the order of their numbers, so its bits depend on neither the batch nor the threads.
#include "program.h"

namespace shardwise {
namespace {

// Of one expert at a time, which bounds each thread's packed copy of its inputs.
constexpr int kMostRows = 144;
// Reading a matrix from memory takes about as long as multiplying this many rows by it.
constexpr int kRowsPerRead = 3;

void add_scaled(const float* __restrict term, float weight, float* __restrict sum, int panels) {
  for (int panel = 0; panel < panels; ++panel, term += kPanel, sum += kPanel) {
    for (int i = 0; i < kPanel; ++i) sum[i] += weight * term[i];
  }
}

}  // namespace

struct Program::Mixture {
  std::vector<Expert> experts;
  Routing routing;
  Rows x, inner, out;  // `inner` has a row for each sorted choice
  std::vector<char> is_held;
  size_t packed_floats = 0;  // the most that a row of `inner` takes
};

// Members take equal runs of the work, so each reads a few long stretches of weights.
template <class Body>
void Program::for_own_panels(int member, int panels, Body body) {
  MemberScratch& own = scratch_[member];
  int64_t total = 0;
  for (const Batch& batch : own.dispatch.batches) total += int64_t(batch.rows + kRowsPerRead) * panels;
  int64_t begin = team_.share_start(total, member), end = team_.share_start(total, member + 1);

  for (const Batch& batch : own.dispatch.batches) {
    const int64_t cost = batch.rows + kRowsPerRead;  // of a panel
    const auto panel_at = [&](int64_t work) { return int(std::clamp<int64_t>(work / cost, 0, panels)); };
    const Span run{panel_at(begin), panel_at(end)};
    begin -= cost * panels;
    end -= cost * panels;
    if (run.first < run.last) body(batch, run);
  }
}

void Program::experts_up(int member, const Mixture& mixture) {
  MemberScratch& own = scratch_[member];
  for_own_panels(member, panels_in(mixture.inner.width), [&](const Batch& batch, Span run) {
    const float* sources[kMostRows];
    for (int i = 0; i < batch.rows; ++i) {
      const Choice& choice = own.dispatch.sorted[batch.first + i];
      sources[i] = mixture.x[choice.row];
      if (!mixture.routing.weighs_inputs) continue;
      float* weighted = own.rows.data() + size_t(i) * padded(mixture.x.width);
      std::transform(sources[i], sources[i] + mixture.x.width, weighted, [&](float x) { return x * choice.weight; });
      sources[i] = weighted;
    }
    const Projection& up = mixture.experts[batch.expert].up;
    float *packed = own.packed[0].data(), *for_gate = own.packed[up.packs_apart()].data();
    pack_tiles(sources, batch.rows, up.matrix, {0, batch.rows}, packed);
    if (up.packs_apart()) pack_tiles(sources, batch.rows, *up.gate, {0, batch.rows}, for_gate);
    project_panels(member, packed, for_gate, batch.rows, up, run, {mixture.inner[batch.first], mixture.inner.width, false});
  });
}

// The tiles of a batch that start in `rows`.
void Program::pack_tiles(const float* const* sources, int count, const Matrix& matrix, Span rows, float* packed) const {
  const int tile_rows = kernels_.tile_rows;
  for (int first = 0; first < std::min(count, rows.last); first += tile_rows) {
    if (first < rows.first) continue;
    kernels_.pack_tile(sources + first, std::min(tile_rows, count - first), matrix, packed + first * packed_floats(matrix));
  }
}

// A member adds up the same columns that it computes, so the experts need no barriers between them.
void Program::experts_down(int member, const Mixture& mixture) {
  MemberScratch& own = scratch_[member];
  const auto shared_place = [&](const Batch& batch) { return packed_[0].data() + batch.first * mixture.packed_floats; };
  const auto pack_inner = [&](const Batch& batch, Span rows, float* packed) {
    const float* sources[kMostRows];
    for (int i = 0; i < batch.rows; ++i) sources[i] = mixture.inner[batch.first + i];
    pack_tiles(sources, batch.rows, mixture.experts[batch.expert].down.matrix, rows, packed);
  };
  const int tokens = count(mixture.x);
  const bool packs_together = tokens > kernels_.tile_rows && team_.size() > 1;  // or a private copy costs less
  if (packs_together) {
    const auto [first, last] = share(int(own.dispatch.sorted.size()), member);
    for (const Batch& batch : own.dispatch.batches) {
      pack_inner(batch, {first - batch.first, last - batch.first}, shared_place(batch));
    }
    team_.barrier(member);
  }

  const auto [begin, end] = share(panels_in(mixture.out.width), member);
  for (int row = 0; row < tokens; ++row) std::fill(mixture.out[row] + begin * kPanel, mixture.out[row] + end * kPanel, 0.f);
  if (begin == end) return;
  for (const Batch& batch : own.dispatch.batches) {
    const Matrix& down = mixture.experts[batch.expert].down.matrix;
    float* packed = packs_together ? shared_place(batch) : own.packed[0].data();
    if (!packs_together) pack_inner(batch, {0, batch.rows}, packed);
    for (int first = begin, block = panels_at_once(down, batch.rows); first < end; first += block) {
      const int panels = std::min(block, end - first);
      kernels_.multiply(packed, batch.rows, down, first, first + panels, own.rows.data(), panels * kPanel);
      for (int i = 0; i < batch.rows; ++i) {
        const Choice& choice = own.dispatch.sorted[batch.first + i];
        const float weight = mixture.routing.weighs_inputs ? 1.f : choice.weight;
        add_scaled(own.rows.data() + i * panels * kPanel, weight, mixture.out[choice.row] + first * kPanel, panels);
      }
    }
  }
}

void Program::experts(Rows x, Rows router_logits, std::vector<Expert> experts, Routing routing, Rows inner, Rows out) {
  const int chosen = routing.chosen, most_rows = std::min(max_tokens_, kMostRows);
  Mixture mixture{std::move(experts), std::move(routing), x, {inner.data, 0, false}, out, {}};
  size_t row_floats = size_t(mixture.routing.weighs_inputs ? most_rows : kernels_.tile_rows) * padded(x.width);
  size_t private_floats[2] = {};
  for (const auto& [up, down] : mixture.experts) {
    mixture.is_held.push_back(up.matrix.outputs > 0);  // with no width, another rank holds it
    mixture.inner.width = std::max(mixture.inner.width, up.matrix.outputs);
    mixture.packed_floats = std::max(mixture.packed_floats, packed_floats(down.matrix));
    reserve_for(up);
    private_floats[0] = std::max(private_floats[0], most_rows * packed_floats(up.matrix));
    if (up.packs_apart()) private_floats[1] = std::max(private_floats[1], most_rows * packed_floats(*up.gate));
    row_floats = std::max(row_floats, size_t(most_rows) * panels_at_once(down.matrix, most_rows) * kPanel);
  }
  if (team_.size() > 1) packed_[0].reserve(size_t(max_tokens_) * chosen * mixture.packed_floats);
  choices_.resize(std::max(choices_.size(), size_t(max_tokens_) * chosen));
  for (MemberScratch& scratch : scratch_) {
    scratch.packed[0].reserve((team_.size() > 1 ? kernels_.tile_rows : most_rows) * mixture.packed_floats);
    for (int slot : {0, 1}) scratch.packed[slot].reserve(private_floats[slot]);
    scratch.rows.reserve(row_floats);
    scratch.dispatch.reserve(router_logits.width, max_tokens_ * chosen);
  }

  add_row_wise(router_logits, {}, [=, routing = mixture.routing](int member, Span own) {
    for (int row = own.first; row < own.last; ++row) {
      scratch_[member].dispatch.choose(routing, router_logits[row], router_logits.width, row, &choices_[row * chosen]);
    }
  });
  operations_.push_back([=, mixture = std::move(mixture), next = matrices_.size()](int member) {
    Dispatch& dispatch = scratch_[member].dispatch;
    dispatch.sort(choices_.data(), count(x) * chosen, mixture.is_held, kMostRows);
    experts_up(member, mixture);
    Lookahead lookahead;
    if (!dispatch.batches.empty()) lookahead = first_reads(mixture.experts[dispatch.batches[0].expert].down.matrix, member);
    team_.barrier(member, &lookahead);
    experts_down(member, mixture);
    if (!matrices_.empty()) scratch_[member].lookahead = first_reads(matrices_[next % matrices_.size()], member);
  });
}

MatrixStack::MatrixStack(std::vector<Matrix> given) : matrices(std::move(given)), is_held(matrices.size(), true) {
  is_held.push_back(false);
  for (const Matrix& matrix : matrices) packed_floats = std::max(packed_floats, shardwise::packed_floats(matrix));
}

void Program::linear_chosen(Rows x, const MatrixStack& stack, const int64_t* choices, Rows out) {
  const int experts = int(stack.matrices.size()), most_rows = std::min(x.count, kMostRows);
  choices_.resize(std::max(choices_.size(), size_t(x.count)));
  for (MemberScratch& scratch : scratch_) {
    scratch.packed[0].reserve(most_rows * stack.packed_floats);
    scratch.rows.reserve(size_t(most_rows) * padded(out.width));
    scratch.dispatch.reserve(experts + 1, x.count);
  }
  operations_.push_back([=, &stack](int member) {
    MemberScratch& own = scratch_[member];
    const auto [first, last] = share(x.count, member);
    for (int row = first; row < last; ++row) {
      const bool is_inside = choices[row] >= 0 && choices[row] < experts;
      choices_[row] = {is_inside ? int(choices[row]) : experts, row, 1.f};
      if (!is_inside) std::fill(out[row], out[row + 1], 0.f);
    }
    team_.barrier(member);
    own.dispatch.sort(choices_.data(), x.count, stack.is_held, kMostRows);
    for_own_panels(member, panels_in(out.width), [&](const Batch& batch, Span run) {
      const Matrix& matrix = stack.matrices[batch.expert];
      const Choice* chosen = &own.dispatch.sorted[batch.first];
      const float* sources[kMostRows];
      for (int i = 0; i < batch.rows; ++i) sources[i] = x[chosen[i].row];
      pack_tiles(sources, batch.rows, matrix, {0, batch.rows}, own.packed[0].data());
      for (int start = run.first, block = panels_at_once(matrix, batch.rows); start < run.last; start += block) {
        const int stop = std::min(start + block, run.last), width = (stop - start) * kPanel;
        kernels_.multiply(own.packed[0].data(), batch.rows, matrix, start, stop, own.rows.data(), width);
        for (int i = 0; i < batch.rows; ++i) std::copy_n(own.rows.data() + i * width, width, out[chosen[i].row] + start * kPanel);
      }
    });
  });
}

}  // namespace shardwise
