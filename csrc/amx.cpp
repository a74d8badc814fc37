#include "amx.h"

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

namespace shardwise {
namespace {

constexpr int kPanels = 5;

// Eighths up to 4. They are exact in bfloat16, and the sums of their products are exact in any order.
std::vector<float> eighths(size_t count, std::minstd_rand& random) {
  std::vector<float> values(count);
  for (float& value : values) value = float(int(random() % 65) - 32) / 8;
  return values;
}

void fill_with_bfloat16(char* bytes, size_t count, std::minstd_rand& random) {
  for (const float value : eighths(count, random)) std::memcpy(bytes, reinterpret_cast<const char*>(&value) + 2, 2), bytes += 2;
}

std::vector<float> product(const MatrixKernels& kernels, const std::vector<float>& x, int rows, const Matrix& matrix) {
  std::vector<float> packed(rows * packed_floats(matrix)), y(rows * matrix.outputs);
  std::vector<const float*> sources;
  for (int row = 0; row < rows; ++row) sources.push_back(&x[row * matrix.inputs]);
  for (int row = 0; row < rows; row += kernels.tile_rows) {
    kernels.pack_tile(&sources[row], std::min(kernels.tile_rows, rows - row), matrix, &packed[row * packed_floats(matrix)]);
  }
  kernels.multiply(packed.data(), rows, matrix, 0, kPanels, y.data(), matrix.outputs);
  return y;
}

// The inputs are more than a span of bfloat16 or a strip of blocks, and end inside a tile.
bool agree_on(Matrix matrix, const MatrixKernels& tiles, const MatrixKernels& twin) {
  std::minstd_rand random;
  const bool has_blocks = is_quantized(matrix.dtype);
  const int most_rows = 3 * tiles.tile_rows + 1;
  matrix.outputs = kPanels * kPanel, matrix.inputs = has_blocks ? 590 : 1035;
  matrix.depth = has_blocks ? (matrix.inputs + kGroup - 1) / kGroup * kGroup : padded(matrix.inputs);
  std::vector<char> panels(kPanels * panel_bytes(matrix));
  if (has_blocks) {
    std::generate(panels.begin(), panels.end(), [&] { return char(random() >> 8); });
    for (size_t at = code_bytes(matrix.dtype) * kPanel; at < panels.size(); at += block_bytes(matrix)) fill_with_bfloat16(&panels[at], kPanel, random);
  } else {
    fill_with_bfloat16(panels.data(), panels.size() / 2, random);
  }
  const std::vector<float> bias = eighths(matrix.outputs, random), x = eighths(most_rows * matrix.inputs, random);
  matrix.panels = panels.data();
  for (const int rows : {1, most_rows}) {
    matrix.bias = rows > 1 ? bias.data() : nullptr;
    if (product(tiles, x, rows, matrix) != product(twin, x, rows, matrix)) return false;
  }
  return true;
}

}  // namespace

bool has_amx() {
  constexpr unsigned kFeatures = 1u << 22 | 1u << 24 | 1u << 25;  // AMX-BF16, AMX-TILE and AMX-INT8
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kFeatures) == kFeatures;
}

// Linux refuses before 5.16, or if some thread's signal stack is too small to take the tiles.
bool request_amx() {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  return has_amx() && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

bool passes_self_check(const MatrixKernels& tiles, const MatrixKernels& twin) {
  return agree_on({nullptr, nullptr, 0, 0, 0, DType::bfloat16}, tiles, twin) &&
         agree_on({nullptr, nullptr, 0, 0, 0, DType::int8, Scales::bfloat16, 128, false, true}, tiles, twin) &&
         agree_on({nullptr, nullptr, 0, 0, 0, DType::int4, Scales::bfloat16, 8, true, true}, tiles, twin);
}

}  // namespace shardwise
