// Gated delta net and Mamba-2: each token's gates, and dealing strips of the heads' states to the threads.
#include <cmath>

#include "program.h"

namespace shardwise {
namespace {

constexpr float kUnitEpsilon = 1e-6f;  // under the root of a query's or a key's sum of squares

float softplus(float x) { return x > 20.f ? x : std::log1p(std::exp(x)); }

// A decay and a gain for each head.
void compute_gates(const Recurrence& recurrence, const float* steps, float* gates) {
  for (int head = 0, heads = recurrence.heads(); head < heads; ++head) {
    const float step = std::clamp(softplus(steps[head] + recurrence.step_biases[head]), recurrence.least_step,
                                  recurrence.most_step);
    const float exponent = recurrence.rates[head] * step;
    gates[2 * head] = exponent > 70.f ? 0.f : std::exp(-exponent);  // subnormals are slow
    gates[2 * head + 1] = recurrence.delta_rule ? 1.f / (1.f + std::exp(-steps[head - heads])) : step;
  }
}

}  // namespace

void Program::recur(Rows qkv, Rows steps, Recurrence recurrence, Rows gates, Rows out) {
  add_state(recurrence.state);
  const int dim = recurrence.key_dim;
  for (MemberScratch& scratch : scratch_) scratch.strip.reserve(size_t(dim) * kStripColumns);
  // A unit vector is an RMSNorm's result over the root of its length, and queries are divided by that root again.
  const std::vector<float> query_weight(dim, 1.f / dim), key_weight(dim, 1.f / std::sqrt(float(dim)));
  for_each_row(qkv, {steps, gates}, [=](int row) {
    compute_gates(recurrence, steps[row] + steps.width - recurrence.heads(), gates[row]);
    for (int index = 0; recurrence.delta_rule && index < 2 * recurrence.groups(); ++index) {
      const float* weight = (index < recurrence.groups() ? query_weight : key_weight).data();
      float* vector = qkv[row] + index * dim;
      kernels_.normalize({weight, nullptr, kUnitEpsilon / dim, false}, vector, vector, dim);
    }
  });
  operations_.push_back([=](int member) { scan_heads(member, qkv, gates, recurrence, out); });
}

// A member has the same strips of every sequence, so long and short chunks are shared out evenly.
void Program::scan_heads(int member, Rows qkv, Rows gates, const Recurrence& recurrence, Rows out) {
  const int key_dim = recurrence.key_dim, value_dim = recurrence.value_dim, groups = recurrence.groups();
  const int strips = (value_dim + kStripColumns - 1) / kStripColumns;
  const auto [first, last] = share(recurrence.heads() * strips, member);
  const auto state = [&](int slot, int head) {
    return slot == kNoState ? nullptr : recurrence.state[slot] + size_t(head) * key_dim * value_dim;
  };
  Scan scan{};
  scan.key_dim = key_dim, scan.value_dim = value_dim, scan.delta_rule = recurrence.delta_rule;
  scan.input_stride = padded(qkv.width), scan.gate_stride = padded(gates.width), scan.out_stride = padded(out.width);
  scan.scratch = scratch_[member].strip.data();
  for (const Chunk& chunk : chunks_) {
    for (int head = first / strips, group = 0; first < last && head * strips < last; ++head) {
      while (head >= recurrence.group_starts[group + 1]) ++group;
      scan.columns = {std::max(first - head * strips, 0) * kStripColumns,
                      std::min((last - head * strips) * kStripColumns, value_dim)};
      scan.skip = recurrence.delta_rule ? 0.f : recurrence.skips[head];
      for (const Segment& segment : chunk.segments) {
        const float* row = qkv[segment.row];
        scan.tokens = segment.tokens;
        scan.source = state(segment.source, head), scan.target = state(segment.target, head);
        scan.ahead = &segment != &chunk.segments.back() ? state((&segment + 1)->target, head)
                     : (head + 1) * strips < last       ? state(chunk.segments[0].source, head + 1)
                                                        : nullptr;
        scan.queries = row + group * key_dim, scan.keys = row + (groups + group) * key_dim;
        scan.values = row + 2 * groups * key_dim + head * value_dim;
        scan.gates = gates[segment.row] + 2 * head, scan.out = out[segment.row] + head * value_dim;
        kernels_.scan(scan);
      }
    }
  }
}

}  // namespace shardwise
