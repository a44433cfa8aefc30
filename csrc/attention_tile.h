// The arithmetic of one Tile. attention.h includes this once for each vector width W.

typedef float Vec __attribute__((vector_size(4 * W), aligned(4), may_alias));
typedef std::int32_t Ints __attribute__((vector_size(4 * W), aligned(4), may_alias));
constexpr int NARROW = W < HEAD_MULTIPLE ? W : HEAD_MULTIPLE;  // divides every head size
typedef float Narrow __attribute__((vector_size(4 * NARROW), aligned(4), may_alias));

constexpr int BLOCK = 64;  // slots at a time, so that their scores stay in the L1 cache
constexpr float HIDDEN = -1e30f;

inline Vec& vec(float* at) { return *reinterpret_cast<Vec*>(at); }
inline const Narrow& narrow(const float* at) { return *reinterpret_cast<const Narrow*>(at); }
inline Vec larger(const Vec& a, const Vec& b) {
  const Ints more = a > b;
  return (Vec)(((Ints)a & more) | ((Ints)b & ~more));
}

// e^x for x <= 0, to float precision. Tiny results are 0, since denormal products are slow.
inline Vec decay(const Vec& x) {
  const Vec shifted = x * 1.44269504f + SHIFTER, n = shifted - SHIFTER;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
  const Vec tail = ((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
  const Vec series = ((tail * r + 0.5f) * r + 1.f) * r + 1.f;
  const Vec power = (Vec)((((Ints)shifted + 127) & 255) << 23);  // 2^n
  return (Vec)((Ints)(series * power) & (x > -60.f));
}

// Slots [first, first + count) as floats, without their steps.
inline const float* block_of(const Slots& slots, int first, int count, int size, float* spare) {
  const std::size_t offset = std::size_t(first) * size;
  if (!slots.steps) return static_cast<const float*>(slots.data) + offset;
  const std::int8_t* __restrict levels = static_cast<const std::int8_t*>(slots.data) + offset;
  float* __restrict floats = spare;
  for (int i = 0; i < count * size; ++i) floats[i] = levels[i];
  return spare;
}

inline float step_of(const Slots& slots, int channel) {
  return slots.steps ? slots.steps[channel] : 1.f;
}

// out[R][N vectors] += sum over k of a(r, k) * b[k][N vectors]
template <int R, int N>
inline void add_product(const float* a, int a_row, int a_step, float* b, int steps, float* out) {
  Vec sums[R][N] = {};
  for (int k = 0; k < steps; ++k)
    for (int r = 0; r < R; ++r)
      for (int n = 0; n < N; ++n) sums[r][n] += a[r * a_row + k * a_step] * vec(b + (k * N + n) * W);
  for (int r = 0; r < R; ++r)
    for (int n = 0; n < N; ++n) vec(out + (r * N + n) * W) += sums[r][n];
}

// Many queries: each takes a vector lane. Keys and values then need no packing, and the softmax
// no sums across a vector.
template <int N>
inline void across_lanes(const Tile& tile, int slots, float* scratch) {
  constexpr int L = N * W;
  const int size = tile.head_size;
  float *queries = scratch, *mixed = queries + size * L, *spare = mixed + size * L;
  float* scores = spare + BLOCK * size;  // [slots][L]
  std::fill(queries, spare, 0.f);
  const float* common_bias = tile.lanes[0].bias;
  for (int l = 0; l < tile.count; ++l) {
    for (int d = 0; d < size; ++d)
      queries[d * L + l] = tile.lanes[l].query[d] * tile.scale * step_of(tile.keys, d);
    if (tile.lanes[l].bias != common_bias) common_bias = nullptr;
  }

  Vec peak[N], total[N] = {};
  for (int n = 0; n < N; ++n) peak[n] = Vec{} + HIDDEN;
  for (int first = 0; first < slots; first += BLOCK) {
    const int count = std::min(BLOCK, slots - first);
    const float* keys = block_of(tile.keys, first, count, size, spare);
    float* block = scores + std::size_t(first) * L;
    for (int t = 0; t < count; ++t)
      for (int n = 0; n < N; ++n)
        vec(block + t * L + n * W) = Vec{} + (common_bias ? common_bias[first + t] : 0.f);
    int t = 0;
    for (; t + 4 <= count; t += 4)
      add_product<4, N>(keys + t * size, size, 1, queries, size, block + t * L);
    for (; t < count; ++t) add_product<1, N>(keys + t * size, size, 1, queries, size, block + t * L);
    for (int l = 0; l < tile.count; ++l) {
      const Lane& lane = tile.lanes[l];
      const int seen = std::clamp(lane.visible - first, 0, count);
      if (lane.bias && !common_bias)
        for (t = 0; t < seen; ++t) block[t * L + l] += lane.bias[first + t];
      for (t = seen; t < count; ++t) block[t * L + l] = HIDDEN;
    }
    for (t = 0; t < count; ++t)
      for (int n = 0; n < N; ++n) peak[n] = larger(peak[n], vec(block + t * L + n * W));
  }

  for (int first = 0; first < slots; first += BLOCK) {
    const int count = std::min(BLOCK, slots - first);
    const float* values = block_of(tile.values, first, count, size, spare);
    float* block = scores + std::size_t(first) * L;
    for (int t = 0; t < count; ++t)
      for (int n = 0; n < N; ++n) {
        Vec& score = vec(block + t * L + n * W);
        total[n] += score = decay(score - peak[n]);
      }
    for (int d = 0; d < size; d += 4)
      add_product<4, N>(values + d, 1, size, block, count, mixed + d * L);
  }

  for (int l = 0; l < tile.count; ++l) {
    const Lane& lane = tile.lanes[l];
    const float share = 1.f / total[l / W][l % W];
    for (int d = 0; d < size; ++d) lane.out[d] = mixed[d * L + l] * share * step_of(tile.values, d);
    if (lane.weights)
      for (int t = 0; t < lane.visible; ++t) lane.weights[t] = scores[std::size_t(t) * L + l] * share;
  }
}

// V's worth of floats, or of int8 levels as floats.
template <class V>
inline V load(const float* at) {
  V floats;
  std::memcpy(&floats, at, sizeof floats);
  return floats;
}

template <class V>
inline V load(const std::int8_t* at) {
  decltype(V{} > 0) levels;
#pragma GCC unroll 16
  for (unsigned i = 0; i < sizeof(V) / 4; ++i) levels[i] = at[i];
  return __builtin_convertvector(levels, V);
}

// scores[R] = query . keys[R], several at once so that their sums overlap in time.
template <class V, int R, class Element>
inline void dot_products(const float* query, const Element* keys, int size, float* scores) {
  V sums[R] = {};
  for (int d = 0; d < size; d += sizeof(V) / 4)
    for (int r = 0; r < R; ++r) sums[r] += load<V>(query + d) * load<V>(keys + r * size + d);
  for (int r = 0; r < R; ++r) {
    typedef float Four __attribute__((vector_size(16)));
    Four parts[sizeof(V) / 16], sum = {};
    std::memcpy(parts, &sums[r], sizeof parts);
    for (const Four& part : parts) sum += part;
    scores[r] = (sum[0] + sum[2]) + (sum[1] + sum[3]);
  }
}

// mixed[N vectors] += sum over t of weights[t] * values[t][N vectors]
template <class V, int N, class Element>
inline void add_weighted(const float* weights, const Element* values, int count, int size,
                         float* mixed) {
  constexpr int width = sizeof(V) / 4;
  V sums[N] = {};
  for (int t = 0; t < count; ++t)
    for (int n = 0; n < N; ++n) sums[n] += weights[t] * load<V>(values + t * size + n * width);
  for (int n = 0; n < N; ++n) {
    sums[n] += load<V>(mixed + n * width);
    std::memcpy(mixed + n * width, &sums[n], sizeof(V));
  }
}

// A few queries, as in a decoder step, which is bound by reading the slots: vectors of type V run
// along the channels.
template <class V, class Element>
inline void along_channels(const Tile& tile, int slots, float* scratch) {
  constexpr int width = sizeof(V) / 4, most = width == 16 ? 4 : 8;
  const int size = tile.head_size, padded = (slots + W - 1) / W * W;
  float *queries = scratch, *mixed = queries + tile.count * size;
  float* scores = mixed + tile.count * size;  // [count][padded]
  std::fill(mixed, scores, 0.f);
  for (int l = 0; l < tile.count; ++l)
    for (int d = 0; d < size; ++d)
      queries[l * size + d] = tile.lanes[l].query[d] * tile.scale * step_of(tile.keys, d);
  const auto* all_values = static_cast<const Element*>(tile.values.data);
  for (int first = 0; first < slots; first += BLOCK) {
    const int count = std::min(BLOCK, slots - first);
    const Element* keys = static_cast<const Element*>(tile.keys.data) + std::size_t(first) * size;
    for (int l = 0; l < tile.count; ++l) {
      const float* query = queries + l * size;
      float* row = scores + l * padded + first;
      int t = 0;
      for (; t + 4 <= count; t += 4) {
        // Meanwhile, the keys that come soon, and these keys' values.
        for (int i = 0; l == 0 && i < 4 * size; i += 64 / sizeof(Element)) {
          __builtin_prefetch(keys + (t + 32) * size + i);
          __builtin_prefetch(all_values + (first + t) * size + i, 0, 2);
        }
        dot_products<V, 4>(query, keys + t * size, size, row + t);
      }
      for (; t < count; ++t) dot_products<V, 1>(query, keys + t * size, size, row + t);
    }
  }
  for (int l = 0; l < tile.count; ++l) {
    const Lane& lane = tile.lanes[l];
    float* row = scores + l * padded;
    if (lane.bias)
      for (int t = 0; t < lane.visible; ++t) row[t] += lane.bias[t];
    std::fill(row + lane.visible, row + padded, HIDDEN);
    Vec peaks = Vec{} + HIDDEN, totals = {};
    for (int t = 0; t < padded; t += W) peaks = larger(peaks, vec(row + t));
    float peak = HIDDEN, total = 0;
    for (int i = 0; i < W; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
    for (int t = 0; t < padded; t += W) totals += vec(row + t) = decay(vec(row + t) - peak);
    for (int i = 0; i < W; ++i) total += totals[i];
    for (int t = 0; t < padded; t += W) vec(row + t) *= 1.f / total;
    if (lane.weights) std::copy(row, row + lane.visible, lane.weights);
  }

  for (int first = 0; first < slots; first += BLOCK) {
    const int count = std::min(BLOCK, slots - first);
    const Element* values = all_values + std::size_t(first) * size;
    for (int l = 0; l < tile.count; ++l) {
      const float* row = scores + l * padded + first;
      int d = 0;
      for (; d + most * width <= size; d += most * width)
        add_weighted<V, most>(row, values + d, count, size, mixed + l * size + d);
      for (; d < size; d += width) add_weighted<V, 1>(row, values + d, count, size, mixed + l * size + d);
    }
  }
  for (int l = 0; l < tile.count; ++l)
    for (int d = 0; d < size; ++d)
      tile.lanes[l].out[d] = mixed[l * size + d] * step_of(tile.values, d);
}

inline void run(const Tile& tile, std::vector<float>& scratch) {
  int slots = 0;
  for (int l = 0; l < tile.count; ++l) slots = std::max(slots, tile.lanes[l].visible);
  const std::size_t lanes = std::max(4, (tile.count + W - 1) / W * W), line = 16;
  const std::size_t needed = (2 * lanes + BLOCK) * tile.head_size + lanes * (slots + W) + line;
  if (scratch.size() < needed) scratch.resize(needed);
  float* aligned = scratch.data() + -reinterpret_cast<std::uintptr_t>(scratch.data()) / 4 % line;
  if (tile.count <= 4) {
    const bool wide = tile.head_size % W == 0;
    if (tile.keys.steps)
      return (wide ? along_channels<Vec, std::int8_t> : along_channels<Narrow, std::int8_t>)(tile, slots, aligned);
    return (wide ? along_channels<Vec, float> : along_channels<Narrow, float>)(tile, slots, aligned);
  }
  if (tile.count <= W) return across_lanes<1>(tile, slots, aligned);
  if (tile.count <= 2 * W) return across_lanes<2>(tile, slots, aligned);
  across_lanes<3>(tile, slots, aligned);
}
