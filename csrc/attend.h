// Attention over whole tensors, shared out among threads as tiles. It knows no engine.
#pragma once

#include <stdexcept>

#include "attention.h"

namespace voxrt {

inline const Kernels KERNELS = best_kernels();

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// Keys and values, each [rows, heads, capacity, size].
struct Cache {
  char* data[2];
  int heads, capacity, size;
  const float* steps = nullptr;  // [2, heads, size] if they are int8

  Slots slots(int part, int row, int head, int slot = 0) const {
    const std::size_t index = ((std::size_t(row) * heads + head) * capacity + slot) * size;
    return {data[part] + index * (steps ? 1 : sizeof(float)),
            steps ? steps + (part * heads + head) * size : nullptr};
  }

  float* slot(int part, int row, int head, int slot) const {
    return static_cast<float*>(const_cast<void*>(slots(part, row, head, slot).data));
  }
};

// Queries [rows, tokens, stride], whose first heads * size channels attend to a cache.
struct Queries {
  const float* data;
  int rows, tokens, stride, heads;

  const float* at(int row, int token) const {
    return data + (std::size_t(row) * tokens + token) * stride;
  }
};

// Added to the scores: [rows or 1, heads or 1, tokens or 1, slots].
struct Bias {
  const float* data = nullptr;
  std::size_t strides[3] = {};
  int slots = 0;

  Bias() = default;

  template <class Shape>
  Bias(const float* data, const Shape& shape, const Queries& queries, int least_slots) : data(data) {
    require(shape.size() == 4 && shape[3] >= least_slots, "the bias is too short");
    const int sizes[] = {queries.rows, queries.heads, queries.tokens};
    std::size_t stride = slots = int(shape[3]);
    for (int axis = 2; axis >= 0; stride *= shape[axis--]) {
      require(shape[axis] == 1 || shape[axis] == sizes[axis], "wrong bias shape");
      strides[axis] = shape[axis] == 1 ? 0 : stride;
    }
  }

  const float* at(int row, int head, int token) const {
    return data ? data + row * strides[0] + head * strides[1] + token * strides[2] : nullptr;
  }
};

// in_parallel(count, task) calls task(index) for each index below count.
// out: [rows, tokens, heads * size]; weights: [rows, heads, tokens, weights_slots], or null.
template <class Parallel, class Visible>
void attend(Parallel in_parallel, const Queries& queries, const Cache& cache, const Bias& bias,
            Visible visible, float* out, float* weights = nullptr, int weights_slots = 0) {
  require(cache.size % HEAD_MULTIPLE == 0 && queries.heads % cache.heads == 0, "wrong head size");
  const int group = queries.heads / cache.heads, lanes = queries.tokens * group;
  const int tiles = (lanes + KERNELS.lanes - 1) / KERNELS.lanes;
  in_parallel(std::size_t(queries.rows) * cache.heads * tiles, [&](int index) {
    const int row = index / tiles / cache.heads, shared = index / tiles % cache.heads;
    Tile tile{cache.slots(0, row, shared), cache.slots(1, row, shared), cache.size,
              1 / std::sqrt(float(cache.size))};
    for (int l = index % tiles * KERNELS.lanes; l < lanes && tile.count < KERNELS.lanes; ++l) {
      const int token = l / group, head = shared * group + l % group;
      const std::size_t place = (std::size_t(row) * queries.tokens + token) * queries.heads + head;
      const std::size_t line = (std::size_t(row) * queries.heads + head) * queries.tokens + token;
      tile.lanes[tile.count++] = {queries.at(row, token) + head * cache.size,
                                  out + place * cache.size, visible(row, token),
                                  bias.at(row, head, token),
                                  weights ? weights + line * weights_slots : nullptr};
    }
    thread_local std::vector<float> scratch;
    KERNELS.attend(tile, scratch);
  });
}

// Rotary positions: turn each pair of channels (d, d + size / 2). turn: the cosines, then the sines.
inline void rotate(const float* from, const float* turn, int size, float* to) {
  const int half = size / 2;
  for (int d = 0; d < half; ++d) {
    const float a = from[d], b = from[d + half];
    to[d] = a * turn[d] - b * turn[d + half];
    to[d + half] = b * turn[d] + a * turn[d + half];
  }
}

// Write the keys and values of qkv into the cache from slot first(row), and return its queries.
// Rotated queries are kept in `out`, where each is read before its own result replaces it.
template <class Parallel, class First>
Queries append(Parallel in_parallel, const Queries& qkv, const float* rotation, const Cache& cache,
               First first, float* out) {
  const int size = cache.size, width = qkv.heads * size;
  const auto one = [&](int index) {
    const int row = index / qkv.tokens, token = index % qkv.tokens;
    const float* from = qkv.at(row, token);
    const float* turn = rotation ? rotation + std::size_t(index) * size : nullptr;
    if (turn)
      for (int d = 0; d < width; d += size)
        rotate(from + d, turn, size, out + std::size_t(index) * width + d);
    from += width;
    for (int part = 0; part < 2; ++part)
      for (int head = 0; head < cache.heads; ++head, from += size) {
        float* to = cache.slot(part, row, head, first(row) + token);
        if (turn && part == 0) rotate(from, turn, size, to);
        else std::copy_n(from, size, to);
      }
  };
  const int count = qkv.rows * qkv.tokens, batch = 32;
  in_parallel((count + batch - 1) / batch, [&](int part) {
    for (int index = part * batch; index < std::min(count, (part + 1) * batch); ++index) one(index);
  });
  return rotation ? Queries{out, qkv.rows, qkv.tokens, width, qkv.heads} : qkv;
}

// Each token attends to the slots up to its own, once it is in the cache. slots: [rows, tokens].
template <class Parallel>
void attend_with_cache(Parallel in_parallel, const Queries& qkv, const float* rotation,
                       const Cache& cache, const Bias& bias, const std::int64_t* slots, float* out) {
  require(qkv.stride == (qkv.heads + 2 * cache.heads) * cache.size, "wrong shape");
  for (int row = 0; row < qkv.rows; ++row) {
    const std::int64_t slot = slots[row * qkv.tokens];
    require(slot >= 0 && slot <= cache.capacity - qkv.tokens, "the tokens do not fit the cache");
    require(!bias.data || slot + qkv.tokens <= bias.slots, "the bias is too short");
  }
  const auto first = [&](int row) { return int(slots[row * qkv.tokens]); };
  attend(in_parallel, append(in_parallel, qkv, rotation, cache, first, out), cache, bias,
         [&](int row, int token) { return first(row) + token + 1; }, out);
}

// Write keys and values, which lie side by side in `source`, from slot 0.
template <class Parallel>
void store_memory(Parallel in_parallel, const Queries& source, const Cache& cache) {
  const int size = cache.size;
  require(source.tokens <= cache.capacity && source.stride == 2 * cache.heads * size, "wrong shape");
  in_parallel(source.rows * source.tokens, [&](int index) {
    const int row = index / source.tokens, token = index % source.tokens;
    const float* from = source.at(row, token);
    for (int part = 0; part < 2; ++part)
      for (int head = 0; head < cache.heads; ++head, from += size) {
        const Slots slot = cache.slots(part, row, head, token);
        void* to = const_cast<void*>(slot.data);
        if (slot.steps) KERNELS.round(from, slot.steps, size, static_cast<std::int8_t*>(to));
        else std::copy_n(from, size, static_cast<float*>(to));
      }
  });
}

// Each row attends to its first lengths[row] slots. weights: [rows, heads, tokens, bias.slots].
template <class Parallel>
void attend_to_memory(Parallel in_parallel, const Queries& query, const Cache& cache,
                      const Bias& bias, const std::int64_t* lengths, float* out, float* weights) {
  const int slots = bias.slots;
  require(slots <= cache.capacity && query.stride == cache.heads * cache.size, "wrong shape");
  for (int row = 0; row < query.rows; ++row)
    require(lengths[row] > 0 && lengths[row] <= slots, "a memory length is out of range");
  const std::size_t lines = std::size_t(query.heads) * query.tokens;
  for (std::size_t line = 0; line < query.rows * lines; ++line)
    std::fill(weights + line * slots + lengths[line / lines], weights + (line + 1) * slots, 0.f);
  attend(in_parallel, query, cache, bias, [&](int row, int) { return int(lengths[row]); }, out,
         weights, slots);
}

}  // namespace voxrt
