// One instruction set's kernels for activations and caches.
#include "../kernels.h"
#include "prelude.h"

namespace shardwise {
namespace {

#include ISA_HEADER
#include "vectors.h"
#include "formats.h"
#include "activations.h"
#include "attention.h"
#include "latent.h"
#include "convolution.h"
#include "recurrence.h"
#include "rows.h"
#include "logits.h"

}  // namespace

const VectorKernels ISA_TABLE = {
    kAttentionRows, activate, add, normalize, rotate, store, attend, store_vector, attend_part, index_part, blend,
    convolve, scan, find_peaks, sum_exponentials,
};

}  // namespace shardwise
