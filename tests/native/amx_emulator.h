// Runs AMX's instructions on a processor that lacks them, from a handler of SIGILL.
#pragma once

void emulate_amx();

constexpr int kBfloat16Opcode = 0x5c, kInt8Opcode = 0x5e;

// Volatile, since the compiler cannot know that an instruction calls the handler.
extern thread_local volatile bool tiles_are_configured;
extern volatile int broken_opcode;  // products of this kind get one wrong sum
