// Chooses among the compiled instruction sets at run time.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace shardwise {

// Those that this processor runs, the fastest first. Trying AMX asks Linux for it and runs its self-check, once.
std::vector<const Kernels*> supported_kernels(bool tries_amx = true);
const Kernels& kernels_named(const std::string& name);

}  // namespace shardwise
