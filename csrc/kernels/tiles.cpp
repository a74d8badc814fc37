// The kernels for weights that use AMX. What they don't do is left to TWIN, the table that matrices.cpp makes from the
// same ISA_HEADER. Each call configures the tiles and releases them, since other libraries use them on the same threads.
#include "../matrix.h"
#include "prelude.h"

namespace shardwise {
namespace {

#include ISA_HEADER
#include "vectors.h"
#include "formats.h"
#include "matmul.h"
#include "blocks.h"
#include "rounded_inputs.h"
#include "integer_matmul.h"
#include "amx.h"
#include "amx_bfloat16.h"
#include "amx_integers.h"

void pack_tile(const float* const* rows, int count, const Matrix& matrix, float* packed) {
  (matrix.dtype == DType::bfloat16 ? pack_bfloat16 : TWIN.pack_tile)(rows, count, matrix, packed);
}

void multiply(const float* packed, int rows, const Matrix& matrix, int first, int last, float* y, size_t y_stride) {
  if (matrix.depth == 0) return TWIN.multiply(packed, rows, matrix, first, last, y, y_stride);
  if (matrix.dtype == DType::bfloat16) return multiply_bfloat16(packed, rows, matrix, first, last, y, y_stride);
  const int done = rows_for_tiles(matrix, rows);
  if (done) multiply_integer_tiles(packed, done, matrix, first, last, y, y_stride);
  if (done < rows) TWIN.multiply(packed + done * packed_floats(matrix), rows - done, matrix, first, last, y + done * y_stride, y_stride);
}

}  // namespace

MatrixKernels ISA_TABLE() {
  MatrixKernels table = TWIN;
  table.pack_tile = pack_tile, table.multiply = multiply;
  return table;
}

}  // namespace shardwise
