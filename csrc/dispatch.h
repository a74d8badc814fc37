// Chooses among the compiled instruction sets at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace shardwise {

// Those that this processor runs, the default first: the fastest whose arithmetic is all fp32.
std::vector<const Kernels*> supported_kernels();
const Kernels& kernels_named(const std::string& name);

}  // namespace shardwise
