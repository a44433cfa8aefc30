// An encoder's attention in 8-bit integers, which x86 multiplies up to four times as fast as floats.
// On Whisper it loses a fiftieth of what the int8 projections do, or a tenth without VNNI.
#pragma once

#include <cstddef>

#include "attend.h"

namespace voxrt {

// One head's keys or values: some fixed ones, then each token's own.
struct HeadRows {
  const float *fixed, *own;
  int fixed_count;
  std::size_t width;  // of all heads

  const float* operator[](int slot) const {
    return slot < fixed_count ? fixed + slot * width : own + (slot - fixed_count) * 3 * width;
  }
};

// One head, in which every query sees every slot.
struct Head {
  HeadRows queries, keys, values;
  const float* bias;  // for each slot, or null
  int tokens, slots, size;
  float* out;  // [tokens, width]
};

using HeadKernel = void (*)(const Head&);

// qkv: [rows, tokens, 3 * W]; fixed keys and values: each [fixed_count, W]; out: [rows, tokens, W].
template <class Parallel>
void attend_in_int8(Parallel in_parallel, HeadKernel kernel, const Queries& qkv,
                    const float* const (&fixed)[2], int fixed_count, const float* bias, float* out) {
  const int width = qkv.stride / 3, size = width / qkv.heads;
  require(size % HEAD_MULTIPLE == 0 && size * qkv.heads * 3 == qkv.stride, "wrong shapes");
  in_parallel(qkv.rows * qkv.heads, [&](int index) {
    const int row = index / qkv.heads, first = index % qkv.heads * size;
    const auto part = [&](int place, int count) {
      return HeadRows{count ? fixed[place - 1] + first : nullptr,
                      qkv.at(row, 0) + place * width + first, count, std::size_t(width)};
    };
    kernel({part(0, 0), part(1, fixed_count), part(2, fixed_count), bias, qkv.tokens,
            fixed_count + qkv.tokens, size, out + std::size_t(row) * qkv.tokens * width + first});
  });
}

}  // namespace voxrt
