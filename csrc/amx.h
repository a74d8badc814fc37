// Whether this process may use Intel's Advanced Matrix Extensions.
#pragma once

#include "matrix.h"

namespace shardwise {

// From kernels/tiles.cpp. Calling it takes AVX-512.
MatrixKernels amx_tiles();

bool has_amx();
// Whether the processor has it, and Linux lets all of this process's threads use it from now on. Forks inherit that.
// Exported, so that a preloaded emulator can answer instead.
__attribute__((visibility("default"))) bool request_amx();

// Whether both give the same bits for a few small products, which reach every shape of tile.
bool passes_self_check(const MatrixKernels& tiles, const MatrixKernels& twin);

}  // namespace shardwise
