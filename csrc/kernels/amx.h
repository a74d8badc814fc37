// Intel's tile instructions. A tile register holds up to 16 rows of 64 bytes. They are in assembly because GCC's
// intrinsics don't tell the compiler which memory they read, and take a register's number only as a literal.
#pragma once

constexpr int kTileBytes = 64;  // of a row

// Four tiles of sums, two of inputs and two of weights. Sums 0 and 1 go with inputs 0, and sums 2 and 3 with inputs 1.
constexpr int kSumTile = 0, kInputTile = 4, kWeightTile = 6;

// `depth_bytes` is what a row of inputs takes in one product. Every tile becomes zeros.
inline void configure_tiles(int first_rows, int second_rows, int depth_bytes) {
  struct alignas(64) {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t bytes[16] = {};
    uint8_t rows[16] = {};
  } config;
  for (int i = 0; i < 2; ++i) {
    const int rows = i ? second_rows : first_rows;
    for (int sum = kSumTile + 2 * i; sum < kSumTile + 2 * i + 2; ++sum) config.rows[sum] = rows, config.bytes[sum] = kTileBytes;
    config.rows[kInputTile + i] = rows, config.bytes[kInputTile + i] = depth_bytes;
    config.rows[kWeightTile + i] = depth_bytes / 4, config.bytes[kWeightTile + i] = kTileBytes;
  }
  asm volatile("ldtilecfg %0" : : "m"(config));
}

inline void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
inline void load_tile(const void* from, size_t stride_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride_bytes), "i"(Tile) : "memory");
}

template <int Tile>
inline void save_tile(void* to, size_t stride_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride_bytes), "i"(Tile) : "memory");
}

// float [row][16] += bfloat16 [row][input] times bfloat16 [input / 2][16][2]
template <int Sums, int Inputs, int Weights>
inline void add_bfloat16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}

// int32 [row][16] += int8 [row][input] times int8 [input / 4][16][4]
template <int Sums, int Inputs, int Weights>
inline void add_int8_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Inputs), "i"(Weights));
}
