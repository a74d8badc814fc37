// One instruction set's kernels for weights.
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
#include "fp8_weights.h"
#include "linear.h"
#include "rounding.h"

}  // namespace

const MatrixKernels ISA_TABLE = {kTileRows, pack_tile, multiply, lookup, dequantize, quantize};

}  // namespace shardwise
