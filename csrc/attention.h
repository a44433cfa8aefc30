// Attention on the CPU, for engines that have no fast one. It reads caches where they lie.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace voxrt {

constexpr int MAX_LANES = 48;  // three of the widest vectors
constexpr int HEAD_MULTIPLE = 8;
constexpr float SHIFTER = 12582912.f;  // 1.5 * 2^23: adding it rounds to an integer

// One head's keys or values: [slots, head_size], in float, or in int8 with a step for each channel.
struct Slots {
  const void* data;
  const float* steps = nullptr;
};

// One query, of one head.
struct Lane {
  const float* query;
  float* out;
  int visible;  // it sees the slots before this one
  const float* bias = nullptr;
  float* weights = nullptr;  // where to write its attention to the visible slots, if wanted
};

// Queries that share their keys and values.
struct Tile {
  Slots keys, values;
  int head_size;  // a multiple of HEAD_MULTIPLE
  float scale;
  int count = 0;
  Lane lanes[MAX_LANES];
};

struct Kernels {
  void (*attend)(const Tile&, std::vector<float>& scratch);
  int lanes;  // the most that one tile may have
  void (*rms_norm)(const float* x, const float* weight, int width, float epsilon, float* out);
  void (*gate)(const float* x, int width, float* out);
  void (*round)(const float* x, const float* steps, int width, std::int8_t* levels);
};

// The same source is compiled for each instruction set, with W floats to a vector.
#define VOXRT_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define VOXRT_TARGET(isa) \
  VOXRT_PRAGMA(clang attribute push(__attribute__((target(isa))), apply_to = function))
#define VOXRT_END_TARGET VOXRT_PRAGMA(clang attribute pop)
#else
#define VOXRT_TARGET(isa) VOXRT_PRAGMA(GCC push_options) VOXRT_PRAGMA(GCC target(isa))
#define VOXRT_END_TARGET VOXRT_PRAGMA(GCC pop_options)
#endif

namespace baseline {  // NEON, or SSE2
constexpr int W = 4;
#include "attention_tile.h"
#include "row_kernels.h"
}  // namespace baseline

#ifdef __x86_64__
VOXRT_TARGET("avx2,fma")
namespace avx2 {
constexpr int W = 8;
#include "attention_tile.h"
#include "row_kernels.h"
}  // namespace avx2
VOXRT_END_TARGET

VOXRT_TARGET("avx512f,avx2,fma")
namespace avx512 {
constexpr int W = 16;
#include "attention_tile.h"
#include "row_kernels.h"
}  // namespace avx512
VOXRT_END_TARGET
#endif

inline Kernels best_kernels() {
#ifdef __x86_64__
  __builtin_cpu_init();  // since this may run before the library that would call it has started
  if (__builtin_cpu_supports("avx512f")) return avx512::KERNELS;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2::KERNELS;
#endif
  return baseline::KERNELS;
}

}  // namespace voxrt
