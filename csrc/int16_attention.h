// An encoder's attention in 16-bit integers, which x86 multiplies twice as fast as floats.
// Its error is about a ten-thousandth of the values' range, far below that of int8 projections.
#pragma once

#include <cstddef>

namespace voxrt {

// Rows of floats that need not be next to each other.
struct Strided {
  const float* data;
  std::size_t stride;
  const float* operator[](int row) const { return data + row * stride; }
};

// One head, in which every query sees every slot.
struct Head {
  Strided queries, keys, values;
  const float* bias;  // for each slot, or null
  int tokens, slots, size;  // the size is a multiple of 8
  float* out;
  std::size_t out_stride;
};

using HeadKernel = void (*)(const Head&);

}  // namespace voxrt

#ifdef __x86_64__
#include <immintrin.h>

#include "attention.h"

namespace voxrt {

// dot(sum, a, b) adds to each 32-bit lane the products of its two 16-bit halves.
VOXRT_TARGET("avx2,fma")
namespace avx2 {
inline Ints dot(const Ints& sum, const Ints& a, const Ints& b) {
  Ints total = sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+x"(total));  // or GCC puts the sums off, and runs out of registers
  return total;
}
#include "int16_head.h"
}  // namespace avx2
VOXRT_END_TARGET

VOXRT_TARGET("avx512vnni,avx512f,avx2,fma")
namespace avx512 {
inline Ints dot(Ints sum, const Ints& a, const Ints& b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // GCC 12's intrinsic copies the sum
  return sum;
}
#include "int16_head.h"
}  // namespace avx512
VOXRT_END_TARGET

}  // namespace voxrt
#endif

namespace voxrt {

// Null where floats are as fast.
inline HeadKernel int16_kernel() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vnni")) return avx512::attend_head;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2::attend_head;
#endif
  return nullptr;
}

}  // namespace voxrt
