// What a model's own code needs: running operations as they come, keeping a run of them, and torch's small operations.
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "program.h"

namespace shardwise {
namespace {

constexpr size_t kSerialItems = 8192;  // one thread is done with these before the others would have fetched them

template <class Function>
void apply(Function function, int64_t count, const float* a, int64_t a_step, const float* b, int64_t b_step, float* out,
           int64_t out_step) {
  if (a_step == 1 && out_step == 1 && b_step == 1) {
    for (int64_t i = 0; i < count; ++i) out[i] = function(a[i], b[i]);
  } else if (a_step == 1 && out_step == 1 && b_step == 0) {
    const float second = *b;
    for (int64_t i = 0; i < count; ++i) out[i] = function(a[i], second);
  } else {
    for (int64_t i = 0; i < count; ++i) out[i * out_step] = function(a[i * a_step], b[i * b_step]);
  }
}

template <class... Operands>
void apply_arithmetic(Arithmetic arithmetic, Operands... operands) {
  switch (arithmetic) {
    case Arithmetic::copy: return apply([](float a, float) { return a; }, operands...);
    case Arithmetic::add: return apply([](float a, float b) { return a + b; }, operands...);
    case Arithmetic::subtract: return apply([](float a, float b) { return a - b; }, operands...);
    case Arithmetic::multiply: return apply([](float a, float b) { return a * b; }, operands...);
    case Arithmetic::divide: return apply([](float a, float b) { return a / b; }, operands...);
    case Arithmetic::inverse_root: return apply([](float a, float) { return 1.f / std::sqrt(a); }, operands...);
  }
}

}  // namespace

Routine Program::take() {
  last_linear_ = {};
  return {std::exchange(operations_, {}), std::exchange(matrices_, {})};
}

void Program::play(Routine& routine) {
  struct Swapped {
    Program& program;
    Routine& routine;
    void swap() { program.operations_.swap(routine.operations), program.matrices_.swap(routine.matrices); }
    ~Swapped() { swap(); }
  } swapped{*this, routine};
  swapped.swap();
  walk();
}

void Program::flush() {
  Routine routine = take();
  play(routine);
}

void Program::add_eager(int rows, size_t items, std::function<void(Span rows)> body) {
  if (team_.size() > 1 && items > kSerialItems) {
    operations_.push_back([=](int member) { body(share(rows, member)); });
    return;
  }
  add_row_wise({nullptr, 0, false, 1}, {}, [=](int, Span) { body({0, rows}); });  // as if it had one row
}

void Program::look_up(Matrix table, const int64_t* ids, Rows out) {
  for_each_row(out, {}, [=](int row) {
    if (ids[row] >= 0 && ids[row] < table.outputs) {
      kernels_.lookup(table, int(ids[row]), out[row]);
    } else {
      std::fill(out[row], out[row + 1], 0.f);
    }
  });
}

void Program::dequantize(Matrix matrix, int first_panel, Rows out) {
  const Span panels{first_panel, first_panel + panels_in(out.width)};
  if (!is_quantized(matrix.dtype) || out.count != matrix.inputs || first_panel < 0 || panels.last > panels_in(matrix.outputs)) {
    throw std::invalid_argument("the rows don't fit a quantized matrix");
  }
  add_eager(matrix.depth / kGroup, size_t(out.count) * out.width,
            [=](Span groups) { kernels_.dequantize(matrix, panels, groups, out.data, padded(out.width)); });
}

void Program::elementwise(Arithmetic arithmetic, std::vector<int64_t> shape, Strided a, Strided b, Strided out) {
  if (shape.empty() || a.strides.size() != shape.size() || b.strides.size() != shape.size() ||
      out.strides.size() != shape.size()) {
    throw std::invalid_argument("the strides don't fit the shape");
  }
  const int64_t rows = std::accumulate(shape.begin(), shape.end() - 1, int64_t(1), std::multiplies<>());
  add_eager(int(rows), rows * shape.back(), [=](Span own) {
    for (int row = own.first; row < own.last; ++row) {
      float *from_a = a.data, *from_b = b.data, *to = out.data;
      for (int axis = int(shape.size()) - 2, rest = row; axis >= 0; rest /= int(shape[axis--])) {
        const int index = rest % int(shape[axis]);
        from_a += index * a.strides[axis], from_b += index * b.strides[axis], to += index * out.strides[axis];
      }
      apply_arithmetic(arithmetic, shape.back(), from_a, a.strides.back(), from_b, b.strides.back(), to, out.strides.back());
    }
  });
}

void Program::activate(Rows x, Activation activation) {
  add_eager(x.count, size_t(x.count) * x.width, [=](Span own) {
    kernels_.activate(activation, nullptr, x[own.first], int(x[own.last] - x[own.first]));
  });
}

void Program::mean(const float* x, int rows, int width, float* out) {
  add_eager(rows, size_t(rows) * width, [=](Span own) {
    for (int row = own.first; row < own.last; ++row) {
      float lanes[kPanel] = {};  // so that the compiler may add them side by side
      const float* values = x + size_t(row) * width;
      int i = 0;
      for (; i + kPanel <= width; i += kPanel) {
        for (int lane = 0; lane < kPanel; ++lane) lanes[lane] += values[i + lane];
      }
      for (; i < width; ++i) lanes[0] += values[i];
      out[row] = std::accumulate(lanes, lanes + kPanel, 0.f) / float(width);
    }
  });
}

}  // namespace shardwise
