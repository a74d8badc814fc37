// In LD_PRELOAD with amx_emulator.cpp, this makes the module find AMX on any processor with AVX-512 and VNNI.
#include <cstdlib>

#include "../../csrc/amx.h"
#include "amx_emulator.h"

bool shardwise::request_amx() {
  if (const char* opcode = std::getenv("BROKEN_AMX_OPCODE")) broken_opcode = std::strtol(opcode, nullptr, 0);
  emulate_amx();
  return true;
}
