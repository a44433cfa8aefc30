// A quantized projection in one pass: it rounds the input, multiplies, scales and adds the bias.
// A decoder step has so few rows that an engine's separate operators take longer than the reading
// of the weights does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace voxrt {

constexpr int PANEL = 64;  // outputs whose weights lie together, so that they are read as one stream
constexpr int MOST_WORDS = 1 << 14;  // in a block, whose sum must fit 32 bits

// Weights as unsigned levels, with 2^(bits - 1) for zero. A word is four bytes of one output's:
// four levels, or eight with the earlier of each pair in the low half.
struct Weights {
  const std::uint8_t* levels;  // [panels, blocks, words, PANEL, 4]
  const float* scales;         // [panels, blocks, PANEL]
  const float* bias;           // [outputs]
  int bits, blocks, words, inputs, outputs;

  int block() const { return words * 32 / bits; }
  int panels() const { return (outputs + PANEL - 1) / PANEL; }
};

// The input in 8 bits, with a step for each block of each row.
struct RoundedRows {
  int rows;
  std::vector<std::int8_t> levels;  // [rows, blocks, block]
  std::vector<float> steps;         // [rows, blocks]
  std::vector<std::int32_t> sums;   // [rows, blocks], of the levels

  RoundedRows(const Weights& weights, int rows)
      : rows(rows),
        levels(std::size_t(rows) * weights.blocks * weights.block()),
        steps(std::size_t(rows) * weights.blocks),
        sums(steps.size()) {}
};

struct ProjectionKernel {
  void (*round_row)(const Weights&, const float* x, int row, RoundedRows&);
  void (*panel)(const Weights&, const RoundedRows&, int panel, float* out);
};

// x [rows, inputs] to out [rows, outputs]. in_parallel(count, task) calls task(index) for each.
template <class Parallel>
void project(Parallel in_parallel, const ProjectionKernel& kernel, const Weights& weights,
             const float* x, int rows, float* out) {
  constexpr int ROWS_A_TASK = 32;
  RoundedRows rounded(weights, rows);
  in_parallel((rows + ROWS_A_TASK - 1) / ROWS_A_TASK, [&](int task) {
    for (int row = task * ROWS_A_TASK; row < std::min(rows, (task + 1) * ROWS_A_TASK); ++row)
      kernel.round_row(weights, x + std::size_t(row) * weights.inputs, row, rounded);
  });
  in_parallel(weights.panels(), [&](int panel) { kernel.panel(weights, rounded, panel, out); });
}

}  // namespace voxrt

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#include "attention.h"

#define VOXRT_UNROLL _Pragma("GCC unroll 8")

namespace voxrt {

// dot<BITS>(sum, w, x) adds to each 32-bit lane four products of unsigned w and signed x.
// TILE_ROWS x TILE_VECTORS sums fit in the registers. BYTE_ZERO is what dot<8> leaves of the levels' zero.
VOXRT_TARGET("avx2,fma")
namespace avx2 {
constexpr int TILE_ROWS = 4, TILE_VECTORS = 2, BYTE_ZERO = 0;
template <int BITS>
inline Ints dot(const Ints& sum, const Ints& levels, const Ints& inputs) {
  __m256i w = (__m256i)levels, x = (__m256i)inputs;
  if (BITS == 8) {  // pairs are added in 16 bits, which only hold the magnitudes
    w = _mm256_xor_si256(w, _mm256_set1_epi8(-128));
    x = _mm256_sign_epi8(x, w);
    w = _mm256_abs_epi8(w);
  }
  Ints total = sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(w, x), _mm256_set1_epi16(1));
  asm("" : "+x"(total));  // or GCC puts the sums off, and runs out of registers
  return total;
}
#include "projection_panel.h"
}  // namespace avx2

#if __has_include(<avxvnniintrin.h>)
#define VOXRT_AVX_VNNI
namespace avx_vnni {
using avx2::Ints, avx2::Vec, avx2::W;
constexpr int TILE_ROWS = 6, TILE_VECTORS = 2, BYTE_ZERO = 128;
template <int>
inline Ints dot(Ints sum, const Ints& w, const Ints& x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
  return sum;
}
#include "projection_panel.h"
}  // namespace avx_vnni
#endif
VOXRT_END_TARGET

VOXRT_TARGET("avx512vnni,avx512bw,avx512f,avx2,fma")
namespace avx512 {
constexpr int TILE_ROWS = 6, TILE_VECTORS = 4, BYTE_ZERO = 128;
template <int>
inline Ints dot(Ints sum, const Ints& w, const Ints& x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));  // GCC 12's intrinsic copies the sum
  return sum;
}
#include "projection_panel.h"
}  // namespace avx512
VOXRT_END_TARGET

}  // namespace voxrt
#endif

namespace voxrt {

// Those that this CPU can run, the fastest last.
inline std::vector<ProjectionKernel> projection_kernels() {
  std::vector<ProjectionKernel> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back(avx2::PROJECTION);
#ifdef VOXRT_AVX_VNNI
  unsigned features, other;
  if (__get_cpuid_count(7, 1, &features, &other, &other, &other) && features >> 4 & 1)
    found.push_back(avx_vnni::PROJECTION);
#endif
  if (__builtin_cpu_supports("avx512vnni")) found.push_back(avx512::PROJECTION);
#endif
  return found;
}

}  // namespace voxrt
