// Chooses among the compiled instruction sets at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace shardwise {

// Those that this processor runs, the fastest first.
std::vector<const Kernels*> supported_kernels();
const Kernels& kernels_named(const std::string& name);

}  // namespace shardwise
