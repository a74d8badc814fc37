// The encodings, the arithmetic and the faults are those of Intel's Software Developer's Manual, volume 2.
#include "amx_emulator.h"

#include <signal.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

thread_local volatile bool tiles_are_configured;
volatile int broken_opcode;

namespace {

struct Tile {
  int rows, bytes;
  uint8_t data[16][64];
};

thread_local Tile tiles[8];

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "a processor with AMX would fault: %s\n", what);
  std::abort();
}

template <class T>
T read(const uint8_t* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

Tile& tile(int number) {
  require(tiles_are_configured && number < 8 && tiles[number].rows && tiles[number].bytes % 4 == 0, "the tile is not configured");
  return tiles[number];
}

void configure(const uint8_t* config) {
  require(config[0] == 1 && std::count(config + 1, config + 16, 0) == 15, "the palette, the start row or a reserved byte");
  for (int i = 0; i < 16; ++i) {
    const int bytes = read<uint16_t>(config + 16 + 2 * i), rows = config[48 + i];
    require(bytes <= 64 && rows <= (i < 8 ? 16 : 0) && !bytes == !rows, "the shape of a tile");
    if (i < 8) tiles[i] = {rows, bytes, {}};
  }
  tiles_are_configured = true;
}

float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

float bfloat16_at(const uint8_t* p) {
  const uint8_t bytes[] = {0, 0, p[0], p[1]};
  return flushed(read<float>(bytes));
}

// The even and the odd inputs have a sum each, which starts from zero.
void add_bfloat16(uint8_t* sum, const uint8_t* row, const Tile& b, int column) {
  float halves[2] = {};
  for (int k = 0; k < 2 * b.rows; ++k) {
    const float weight = bfloat16_at(b.data[k / 2] + column + k % 2 * 2);
    halves[k % 2] = flushed(std::fma(bfloat16_at(row + 2 * k), weight, halves[k % 2]));
  }
  const float total = flushed(flushed(read<float>(sum)) + flushed(halves[0] + halves[1]));
  std::memcpy(sum, &total, 4);
}

void add_int8(uint8_t* sum, const uint8_t* row, const Tile& b, int column) {
  uint32_t total = read<uint32_t>(sum);
  for (int k = 0; k < 4 * b.rows; ++k) total += int8_t(row[k]) * int8_t(b.data[k / 4][column + k % 4]);
  std::memcpy(sum, &total, 4);
}

void multiply(int opcode, Tile& c, const Tile& a, const Tile& b) {
  require(&c != &a && &c != &b && &a != &b, "one tile is two operands");
  require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows, "the shapes of a product");
  for (int row = 0; row < c.rows; ++row) {
    for (int column = 0; column < c.bytes; column += 4) {
      (opcode == kInt8Opcode ? add_int8 : add_bfloat16)(c.data[row] + column, a.data[row], b, column);
    }
  }
  if (opcode == broken_opcode) c.data[c.rows - 1][c.bytes - 2] ^= 1;
}

// C4, [R X B map], [W vvvv L prefix], opcode, ModRM, and then any SIB byte and displacement.
struct Instruction {
  int prefix, opcode, reg, rm, third, length = 5;
  bool has_memory, has_sib;
  int64_t base = 0, index = 0;  // with the displacement, and scaled

  explicit Instruction(const greg_t* registers) {
    constexpr int kByNumber[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                 REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    const auto* code = reinterpret_cast<const uint8_t*>(registers[REG_RIP]);
    require(code[0] == 0xc4 && (code[1] & 0x1f) == 2 && (code[2] & 0x84) == 0, "not a tile instruction");
    const auto extended = [&](int bits, int flag) { return (bits & 7) | (code[1] & flag ? 0 : 8); };
    const int mode = code[4] >> 6;
    prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3];
    reg = extended(code[4] >> 3, 0x80), rm = extended(code[4], 0x20);
    has_memory = mode != 3, has_sib = has_memory && rm % 8 == 4;
    if (!has_memory) return;
    int base_number = rm;
    if (has_sib) {
      const int sib = code[length++], index_number = extended(sib >> 3, 0x40);
      base_number = extended(sib, 0x20);
      if (index_number != 4) index = registers[kByNumber[index_number]] << (sib >> 6);
    }
    const bool has_base = mode != 0 || base_number % 8 != 5;
    if (mode == 1) base = int8_t(code[length]), length += 1;
    if (mode == 2 || !has_base) base = read<int32_t>(code + length), length += 4;
    base += has_base ? registers[kByNumber[base_number]] : has_sib ? 0 : registers[REG_RIP] + length;
  }

  uint8_t* address(int row) const { return reinterpret_cast<uint8_t*>(base + row * index); }
};

void execute(int, siginfo_t*, void* context) {
  constexpr int kNone = 0, kF3 = 2, kF2 = 3;
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const Instruction in(registers);
  const auto is = [&](int prefix, int opcode, bool has_memory) {
    return in.prefix == prefix && in.opcode == opcode && in.has_memory == has_memory;
  };
  if (is(kNone, 0x49, true)) {  // LDTILECFG
    configure(in.address(1));
  } else if (is(kNone, 0x49, false)) {  // TILERELEASE
    tiles_are_configured = false;
  } else if (is(kF2, 0x49, false)) {  // TILEZERO
    std::memset(tile(in.reg).data, 0, sizeof(Tile::data));
  } else if (is(kF2, 0x4b, true) && in.has_sib) {  // TILELOADD
    Tile& to = tile(in.reg);
    for (int row = 0; row < to.rows; ++row) std::memcpy(to.data[row], in.address(row), to.bytes);
  } else if (is(kF3, 0x4b, true) && in.has_sib) {  // TILESTORED
    const Tile& from = tile(in.reg);
    for (int row = 0; row < from.rows; ++row) std::memcpy(in.address(row), from.data[row], from.bytes);
  } else {
    require(is(kF3, kBfloat16Opcode, false) || is(kF2, kInt8Opcode, false), "an unknown instruction");  // TDPBF16PS, TDPBSSD
    multiply(in.opcode, tile(in.reg), tile(in.rm), tile(in.third));
  }
  registers[REG_RIP] += in.length;
}

}  // namespace

void emulate_amx() {
  struct sigaction action = {};
  action.sa_sigaction = execute, action.sa_flags = SA_SIGINFO;
  sigaction(SIGILL, &action, nullptr);
}
