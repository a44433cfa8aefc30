// The kernels that multiply bytes, compiled for each of x86's ways of doing so.
#pragma once

#include <numeric>

#include "int8_attention.h"
#include "projection.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define VOXRT_UNROLL _Pragma("GCC unroll 8")

namespace voxrt {

// dot(sum, u, s) adds to each 32-bit lane four products of unsigned u and signed s.
// A tile's sums fit the registers. BYTE_ZERO is what dot<BYTES> leaves of the levels' zero.
// dot<PAIRED> is exact for any s if no u is above TOP.
VOXRT_TARGET("avx2,fma")
namespace avx2 {
constexpr int TILE_ROWS = 4, TILE_VECTORS = 2, BYTE_ZERO = 0, TOP = 127;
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
#include "int8_head.h"
}  // namespace avx2

#if __has_include(<avxvnniintrin.h>)
#define VOXRT_AVX_VNNI
namespace avx_vnni {
using avx2::BLOCK, avx2::decay, avx2::HIDDEN, avx2::Ints, avx2::larger, avx2::Vec, avx2::vec, avx2::W;
constexpr int TILE_ROWS = 6, TILE_VECTORS = 2, BYTE_ZERO = 128, TOP = 255;
template <Format>
inline Ints dot(Ints sum, const Ints& u, const Ints& s) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(u), "x"(s));
  return sum;
}
#include "projection_panel.h"
#include "int8_head.h"
}  // namespace avx_vnni
#endif
VOXRT_END_TARGET

VOXRT_TARGET("avx512vnni,avx512bw,avx512f,avx2,fma")
namespace avx512 {
constexpr int TILE_ROWS = 6, TILE_VECTORS = 4, BYTE_ZERO = 128, TOP = 255;
template <Format>
inline Ints dot(Ints sum, const Ints& u, const Ints& s) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(u), "v"(s));  // GCC 12's intrinsic copies the sum
  return sum;
}
#include "projection_panel.h"
#include "int8_head.h"
}  // namespace avx512
VOXRT_END_TARGET

}  // namespace voxrt
#endif

namespace voxrt {

struct Int8Kernels {
  ProjectionKernel projection;
  HeadKernel head;
};

// Those that this CPU can run, the fastest last.
inline std::vector<Int8Kernels> int8_kernels() {
  std::vector<Int8Kernels> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({avx2::PROJECTION, avx2::attend_head});
#ifdef VOXRT_AVX_VNNI
  unsigned a, b, c, d;
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1)
    found.push_back({avx_vnni::PROJECTION, avx_vnni::attend_head});
#endif
  if (__builtin_cpu_supports("avx512vnni"))
    found.push_back({avx512::PROJECTION, avx512::attend_head});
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
