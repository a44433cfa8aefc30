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
constexpr int MOST_WORDS = 1 << 15;  // in a block, whose sum must fit 32 bits

// Each product takes one signed and one unsigned byte. A word is four bytes of one output's levels.
enum Format {
  NIBBLES,  // unsigned, with 8 for zero; the earlier of each pair is in the low half of a byte
  BYTES,    // unsigned, with 128 for zero
  PAIRED,   // signed, in one block, and no pair's magnitudes sum to more than 128
};

struct Weights {
  Format format;
  const std::uint8_t* levels;  // [panels, blocks, words, PANEL, 4]
  const float* scales;         // [panels, blocks, PANEL]
  const float* bias;           // [outputs]
  const std::int32_t* sums;    // [panels, PANEL], of each output's levels if they are PAIRED
  int blocks, words, inputs, outputs;

  int block() const { return words * (format == NIBBLES ? 8 : 4); }
  int panels() const { return (outputs + PANEL - 1) / PANEL; }
};

// The input in 8 bits, with a step for each block of each row. For PAIRED, 128 is zero.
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

// dot(sum, u, s) adds to each 32-bit lane four products of unsigned u and signed s.
// A tile's sums fit the registers. BYTE_ZERO is what dot<BYTES> leaves of the levels' zero.
VOXRT_TARGET("avx2,fma")
namespace avx2 {
constexpr int TILE_ROWS = 4, TILE_VECTORS = 2, BYTE_ZERO = 0;
template <Format FORMAT>
inline Ints dot(const Ints& sum, const Ints& unsigned_bytes, const Ints& signed_bytes) {
  __m256i u = (__m256i)unsigned_bytes, s = (__m256i)signed_bytes;
  if (FORMAT == BYTES) {  // pairs are added in 16 bits, which only hold the magnitudes
    u = _mm256_xor_si256(u, _mm256_set1_epi8(-128));
    s = _mm256_sign_epi8(s, u);
    u = _mm256_abs_epi8(u);
  }
  Ints total = sum + (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16(u, s), _mm256_set1_epi16(1));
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
template <Format>
inline Ints dot(Ints sum, const Ints& u, const Ints& s) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(u), "x"(s));
  return sum;
}
#include "projection_panel.h"
}  // namespace avx_vnni
#endif
VOXRT_END_TARGET

VOXRT_TARGET("avx512vnni,avx512bw,avx512f,avx2,fma")
namespace avx512 {
constexpr int TILE_ROWS = 6, TILE_VECTORS = 4, BYTE_ZERO = 128;
template <Format>
inline Ints dot(Ints sum, const Ints& u, const Ints& s) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s));  // GCC 12's intrinsic copies the sum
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
  unsigned a, b, c, d;
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1) found.push_back(avx_vnni::PROJECTION);
#endif
  if (__builtin_cpu_supports("avx512vnni")) found.push_back(avx512::PROJECTION);
#endif
  return found;
}

// Whether the CPU has AMX, with which an engine multiplies many rows faster than these kernels do.
inline bool has_matrix_unit() {
#ifdef __x86_64__
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d >> 25 & 1;
#else
  return false;
#endif
}

}  // namespace voxrt
