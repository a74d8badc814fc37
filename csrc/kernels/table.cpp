// One instruction set's kernels. Everything here has internal linkage and uses no templates of the
// standard library: the linker could otherwise hand an AVX-512 copy to code that must run anywhere.
#include <math.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../kernels.h"

namespace shardwise {
namespace {

#include ISA_HEADER
#include "vectors.h"
#include "formats.h"
#include "activations.h"
#include "attention.h"
#include "latent.h"
#include "convolution.h"
#include "matmul.h"
#include "quantized.h"
#include "level_table.h"
#include "linear.h"
#include "recurrence.h"
#include "rounding.h"
#include "rows.h"

}  // namespace

const Kernels ISA_TABLE = {
    ISA_NAME, kTileRows, kAttentionRows, pack_tile, multiply, activate, lookup,
    add, normalize, rotate, store, attend, store_vector, attend_part, index_part, blend, convolve, quantize, scan,
};

}  // namespace shardwise
