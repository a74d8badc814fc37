// Running a step, and the operations that work row by row.
#include "program.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace shardwise {

Program::Program(const Kernels& kernels, AllReduce all_reduce, Team& team, int max_tokens, int max_outputs,
                 int cache_blocks, int spread)
    : kernels_(kernels),
      all_reduce_(std::move(all_reduce)),
      team_(team),
      max_tokens_(max_tokens),
      max_outputs_(max_outputs),
      cache_blocks_(cache_blocks),
      spread_(spread),
      scratch_(team.size()) {}

Span Program::share(int items, int member) const {
  return {int(team_.share_start(items, member)), int(team_.share_start(items, member + 1))};
}

void Program::embed(Matrix table, int first, bool by_position, float scale, Rows out) {
  for_each_row(out, [=](int row) {
    const int index = (by_position ? tokens_[row].sight.position : tokens_[row].id) - first;
    if (index >= 0 && index < table.outputs) {
      kernels_.lookup(table, index, out[row]);
      std::for_each(out[row], out[row + 1], [scale](float& value) { value *= scale; });
    } else {
      std::fill(out[row], out[row + 1], 0.f);
    }
  });
}

void Program::norm(Rows x, Norm norm, Rows out) {
  for_each_row(out, [=](int row) { kernels_.normalize(norm, x[row], out[row], x.width); });
}

void Program::group_norm(Rows x, GroupNorm norm, Rows out) {
  for_each_row(out, [=](int row) {
    int done = 0;
    for (const NormGroup& group : norm.groups) {
      kernels_.normalize({norm.weight + done, nullptr, norm.epsilon, false}, x[row] + done, out[row] + done, group.size);
      done += group.size;
    }
    std::copy(x[row] + done, x[row] + x.width, out[row] + done);
  });
}

void Program::group_squares(Rows x, GroupNorm norm, Rows sums) {
  for_each_row(sums, [=](int row) {
    float* sum = sums[row];
    for (const NormGroup& group : norm.groups) {
      float lanes[kPanel] = {};  // so that the compiler may add them side by side
      const float* values = x[row] + group.counted.first;
      const int width = group.counted.last - group.counted.first;
      int i = 0;
      for (; i + kPanel <= width; i += kPanel) {
        for (int lane = 0; lane < kPanel; ++lane) lanes[lane] += values[i + lane] * values[i + lane];
      }
      for (; i < width; ++i) lanes[0] += values[i] * values[i];
      *sum++ = std::accumulate(lanes, lanes + kPanel, 0.f);
    }
  });
}

void Program::split_group_norm(Rows x, Rows sums, GroupNorm norm, Rows out) {
  for_each_row(out, [=](int row) {
    const float *values = x[row], *sum = sums[row];
    float* normed = out[row];
    int i = 0;
    for (const NormGroup& group : norm.groups) {
      const float inverse = 1.f / std::sqrt(*sum++ / group.size + norm.epsilon);
      for (; i < group.columns.last; ++i) normed[i] = values[i] * inverse * norm.weight[i];
    }
    std::copy(values + i, values + x.width, normed + i);
  });
}

void Program::scale(Rows x, float factor, Rows out) {
  for_each_row(out, [=](int row) {
    std::transform(x[row], x[row] + x.width, out[row], [factor](float value) { return value * factor; });
  });
}

void Program::multiply(Rows x, Rows gate, Activation activation, Rows out) {
  for_each_row(out, [=](int row) {
    if (gate.width == x.width) {
      std::copy(x[row], x[row + 1], out[row]);
      return kernels_.activate(activation, gate[row], out[row], padded(x.width));
    }
    float factors[kPanel] = {gate[row][0]};
    kernels_.activate(activation, nullptr, factors, kPanel);
    std::transform(x[row], x[row] + x.width, out[row], [factor = factors[0]](float value) { return value * factor; });
  });
}

void Program::add(Rows a, Rows b, Rows out) {
  for_each_row(out, [=](int row) { kernels_.add(a[row], b[row], out[row], a.width); });
}

void Program::join(Rows a, Rows b, Rows out) {
  for_each_row(out, [=](int row) { std::copy_n(b[row], b.width, std::copy_n(a[row], a.width, out[row])); });
}

void Program::place(Rows x, std::vector<Move> moves, Rows out) {
  for_each_row(out, [=](int row) {
    std::fill(out[row], out[row + 1], 0.f);
    for (const Move& move : moves) std::copy_n(x[row] + move.source, move.width, out[row] + move.target);
  });
}

void Program::keep_outputs(Rows x, Rows out) {
  for_each_row(out, [=](int row) { std::copy_n(x[output_rows_[row]], x.width, out[row]); });
}

void Program::reduce(Rows x) {
  add_all_reduce(x.data, [=] { return size_t(x[count(x)] - x.data); });
}

void Program::add_all_reduce(float* values, std::function<size_t()> count) {
  operations_.push_back([=, next = operations_.size() + 1](int member) {
    if (member != 0) return;
    try {
      all_reduce_(values, count(), &scratch_[0].lookahead);
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      stop_ = next;
    }
  });
}

void Program::capture(Rows x) {
  operations_.push_back([=](int member) {
    if (!capturing_ || member != 0) return;
    std::vector<float>& copy = captured_.emplace_back();
    for (int output = 0; output < int(output_rows_.size()); ++output) {
      const float* row = x[x.outputs_only ? output : output_rows_[output]];
      copy.insert(copy.end(), row, row + x.width);
    }
  });
}

std::vector<std::vector<float>> Program::run(std::vector<Chunk> chunks, std::vector<Span> spans, bool capturing) {
  begin_step(std::move(chunks), std::move(spans));
  capturing_ = capturing;
  captured_.clear();
  walk();
  return std::exchange(captured_, {});
}

void Program::walk() {
  stop_ = operations_.size();
  team_.run([this](int member) {
    for (size_t index = 0; index < stop_.load(std::memory_order_relaxed); ++index) {
      operations_[index](member);
      team_.barrier(member, &scratch_[member].lookahead);
    }
  });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

}  // namespace shardwise
