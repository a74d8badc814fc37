// The operations that work row by row.
#include <cmath>
#include <numeric>

#include "program.h"

namespace shardwise {

void Program::embed(Matrix table, int first, bool by_position, float scale, Rows out) {
  for_each_row(out, {}, [=](int row) {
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
  for_each_row(out, {x}, [=](int row) { kernels_.normalize(norm, x[row], out[row], x.width); });
}

void Program::group_norm(Rows x, GroupNorm norm, Rows out) {
  for_each_row(out, {x}, [=](int row) {
    int done = 0;
    for (const NormGroup& group : norm.groups) {
      kernels_.normalize({norm.weight + done, nullptr, norm.epsilon, false}, x[row] + done, out[row] + done, group.size);
      done += group.size;
    }
    std::copy(x[row] + done, x[row] + x.width, out[row] + done);
  });
}

void Program::group_squares(Rows x, GroupNorm norm, Rows sums) {
  for_each_row(sums, {x}, [=](int row) {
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
  for_each_row(out, {x, sums}, [=](int row) {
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
  for_each_row(out, {x}, [=](int row) {
    std::transform(x[row], x[row] + x.width, out[row], [factor](float value) { return value * factor; });
  });
}

void Program::multiply(Rows x, Rows gate, Activation activation, Rows out) {
  for_each_row(out, {x, gate}, [=](int row) {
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
  for_each_row(out, {a, b}, [=](int row) { kernels_.add(a[row], b[row], out[row], a.width); });
}

void Program::join(Rows a, Rows b, Rows out) {
  for_each_row(out, {a, b}, [=](int row) { std::copy_n(b[row], b.width, std::copy_n(a[row], a.width, out[row])); });
}

void Program::place(Rows x, std::vector<Move> moves, Rows out) {
  for_each_row(out, {x}, [=](int row) {
    std::fill(out[row], out[row + 1], 0.f);
    for (const Move& move : moves) std::copy_n(x[row] + move.source, move.width, out[row] + move.target);
  });
}

void Program::keep_outputs(Rows x, Rows out) {
  for_each_row(out, {x}, [=](int row) { std::copy_n(x[output_rows_[row]], x.width, out[row]); });
}

void Program::capture(Rows x) {
  for_each_row(x, {}, [=, index = capture_widths_.size()](int row) {
    if (!capturing_) return;
    const auto found = std::lower_bound(output_rows_.begin(), output_rows_.end(), token_in(x, row));
    if (found == output_rows_.end() || *found != token_in(x, row)) return;
    std::copy_n(x[row], x.width, captured_[index].data() + (found - output_rows_.begin()) * x.width);
  });
  capture_widths_.push_back(x.width);
}

}  // namespace shardwise
