// The arithmetic of one Head. int8.h includes this once for each instruction set.
// Keys and values are signed bytes. Queries and weights are unsigned, and at most TOP.

typedef std::uint32_t Words __attribute__((vector_size(4 * W)));
constexpr float TINY = 1e-30f, LN_2 = 0.693147181f;  // scores are in powers of 2
constexpr int ROWS = 4;  // of a product at a time, and the slots in a word of values
constexpr int QUERY_ZERO = (TOP + 1) / 2;

// TOP * 2^x for x <= 0, in the low byte, with zeros in the next two. The quadratic is within 0.3%.
inline Ints weight_levels(const Vec& x) {
  const Vec floored = x > -16.f ? x : Vec{} - 16.f, shifted = floored + SHIFTER;
  const Vec r = floored - (shifted - SHIFTER);
  const Vec quadratic = (r * (0.2398f * TOP) + 0.7029f * TOP) * r + float(TOP);
  return (Ints)((Vec)((Words)quadratic + ((Words)shifted << 23)) + float(1 << 23));
}

// Keys or values as levels, with a centre and a step for each channel.
struct Levels {
  std::vector<std::int8_t> levels;  // [slots][size], and room for a multiple of ROWS
  std::vector<float> centres, steps, times;

  void load(const HeadRows& rows, int slots, int size, std::vector<float>& gathered) {
    gathered.resize(std::size_t(slots) * size), levels.resize(gathered.size() + ROWS * size);
    centres.assign(rows[0], rows[0] + size), steps = times = centres;
    float *__restrict low = centres.data(), *__restrict high = steps.data();
    for (int t = 0; t < slots; ++t) {
      const float *__restrict from = rows[t], *ahead = rows[std::min(t + 8, slots - 1)];
      float* __restrict to = &gathered[std::size_t(t) * size];
      for (int d = 0; d < size; d += 16) __builtin_prefetch(ahead + d);
      for (int d = 0; d < size; ++d) {
        const float x = to[d] = from[d];
        low[d] = x < low[d] ? x : low[d], high[d] = x > high[d] ? x : high[d];
      }
    }
    for (int d = 0; d < size; ++d) {
      const float centre = (low[d] + high[d]) / 2;
      high[d] = std::max({high[d] - centre, centre - low[d], TINY}) / 127;
      low[d] = centre, times[d] = 1 / high[d];
    }
    const float* __restrict by = times.data();
    for (std::size_t at = 0; at < gathered.size(); at += size) {
      const float* __restrict from = &gathered[at];
      std::int8_t* __restrict to = &levels[at];
      for (int d = 0; d < size; ++d) to[d] = nearest((from[d] - low[d]) * by[d]);
    }
  }
};

// What a head's queries attend to. Each thread keeps one, so that its memory is used again.
struct Held {
  int slots;
  Levels keys, values;  // the keys' centre adds the same to all of a query's scores, so is unused
  std::vector<std::int8_t> words;     // the values as [slots / ROWS][size][ROWS]
  std::vector<std::int32_t> offsets;  // less what QUERY_ZERO adds to each slot's product
  std::vector<float> bias, working;

  void load(const Head& head) {
    const int size = head.size;
    slots = (head.slots + ROWS - 1) / ROWS * ROWS;
    keys.load(head.keys, head.slots, size, working), values.load(head.values, head.slots, size, working);
    words.resize(std::size_t(slots) * size), offsets.assign(slots, 0), bias.assign(slots, HIDDEN);
    for (int t = 0; t < head.slots; ++t) {
      const std::int8_t* key = &keys.levels[std::size_t(t) * size];
      offsets[t] = -QUERY_ZERO * std::accumulate(key, key + size, 0);
      bias[t] = head.bias ? head.bias[t] / LN_2 : 0.f;
    }
    for (std::size_t at = 0; at < words.size(); at += ROWS * size) {
      const std::int8_t* __restrict from = &values.levels[at];
      std::int8_t* __restrict to = &words[at];
      for (int d = 0; d < size; ++d)
        for (int i = 0; i < ROWS; ++i) to[d * ROWS + i] = from[i * size + d];
    }
  }
};

// take(r, n, starts[r] + the sum over k of word a(r, k) . b[k][n]) for ROWS rows and N vectors.
template <int N, class Take>
inline void word_product(const std::int32_t* starts, const std::int8_t* a, int a_row, int a_step,
                         const float* b, int steps, Take take) {
  Ints sums[ROWS][N];
  VOXRT_UNROLL for (int r = 0; r < ROWS; ++r)
    VOXRT_UNROLL for (int n = 0; n < N; ++n) sums[r][n] = Ints{} + starts[r];
  for (int k = 0; k < steps; ++k)
    VOXRT_UNROLL for (int r = 0; r < ROWS; ++r) {
      std::int32_t four;
      std::memcpy(&four, a + r * a_row + k * a_step, 4);
      VOXRT_UNROLL for (int n = 0; n < N; ++n)
        sums[r][n] = dot<PAIRED>(sums[r][n], reinterpret_cast<const Ints*>(b)[k * N + n], Ints{} + four);
    }
  VOXRT_UNROLL for (int r = 0; r < ROWS; ++r)
    VOXRT_UNROLL for (int n = 0; n < N; ++n) take(r, n, __builtin_convertvector(sums[r][n], Vec));
}

// N vectors of queries, one to a lane. Each block of weights is rounded against its own peak, so
// attention that is spread thinly over many slots is not rounded away.
template <int N>
inline void attend_lanes(const Head& head, Held& held, int first_token) {
  constexpr int L = N * W;
  constexpr std::int32_t ZEROS[ROWS] = {};
  const int size = head.size, count = std::min(L, head.tokens - first_token);
  held.working.assign((size / 4 + size + BLOCK + 1) * L + 2 * size + W, 0.f);
  float* queries = held.working.data();  // [size / 4][L] words
  queries += -reinterpret_cast<std::uintptr_t>(queries) / 4 % W;
  float *mixed = queries + size / 4 * L, *scores = mixed + size * L, *steps = scores + BLOCK * L;
  for (int l = 0; l < count; ++l) {
    const float *__restrict query = head.queries[first_token + l], *key_steps = held.keys.steps.data();
    const float* ahead = head.queries[std::min(first_token + l + 8, head.tokens - 1)];
    float* __restrict scaled = steps + L;
    auto* __restrict levels = reinterpret_cast<std::int8_t*>(steps + L + size);
    for (int d = 0; d < size; d += 16) __builtin_prefetch(ahead + d);
    for (int d = 0; d < size; ++d) scaled[d] = query[d] * key_steps[d];
    const float step = std::max(peak_of(scaled, size), TINY) / (QUERY_ZERO - 1), times = 1 / step;
    for (int d = 0; d < size; ++d) levels[d] = nearest(scaled[d] * times + QUERY_ZERO);
    for (int d = 0; d < size; d += 4) std::memcpy(queries + d / 4 * L + l, levels + d, 4);
    steps[l] = step / std::sqrt(float(size)) / LN_2;
  }

  Vec peak[N], total[N] = {};
  for (int n = 0; n < N; ++n) peak[n] = Vec{} + HIDDEN;
  for (int first = 0; first < held.slots; first += BLOCK) {
    const int slots = std::min(BLOCK, held.slots - first);
    Vec own_peak[N], kept[N], share[N];
    for (int n = 0; n < N; ++n) own_peak[n] = Vec{} + HIDDEN;
    for (int t = 0; t < slots; t += ROWS) {
      const float* bias = &held.bias[first + t];
      word_product<N>(&held.offsets[first + t], &held.keys.levels[std::size_t(first + t) * size], size,
                      4, queries, size / 4, [&](int r, int n, const Vec& sum) {
                        const Vec score = sum * vec(steps + n * W) + bias[r];
                        vec(scores + (t + r) * L + n * W) = score;
                        own_peak[n] = own_peak[n] > score ? own_peak[n] : score;
                      });
    }
    for (int n = 0; n < N; ++n) {
      Ints own_total = {};
      for (int t = 0; t < slots; t += ROWS) {  // words of weights take the place of the scores
        Words word = {};
        VOXRT_UNROLL for (int i = 0; i < ROWS; ++i) {
          const Words levels = (Words)weight_levels(vec(scores + (t + i) * L + n * W) - own_peak[n]);
          word |= i ? levels << 8 * i : levels & 255;
        }
        vec(scores + t / ROWS * L + n * W) = (Vec)word;
        own_total = dot<PAIRED>(own_total, (Ints)word, Ints{} + 0x01010101);
      }
      const Vec higher = larger(peak[n], own_peak[n]);
      kept[n] = decay((peak[n] - higher) * LN_2), share[n] = decay((own_peak[n] - higher) * LN_2);
      peak[n] = higher;
      total[n] = total[n] * kept[n] + __builtin_convertvector(own_total, Vec) * share[n];
    }
    for (int d = 0; d < size; d += ROWS)
      word_product<N>(ZEROS, &held.words[std::size_t(first) * size + d * ROWS], ROWS, ROWS * size,
                      scores, slots / ROWS, [&](int r, int n, const Vec& sum) {
                        Vec& so_far = vec(mixed + (d + r) * L + n * W);
                        so_far = so_far * kept[n] + sum * share[n];
                      });
  }

  for (int n = 0; n < N; ++n) total[n] = 1.f / total[n];
  for (int d = 0; d < size; ++d)
    for (int n = 0; n < N; ++n) {
      Vec& result = vec(mixed + d * L + n * W);
      result = result * total[n] * held.values.steps[d] + held.values.centres[d];
    }
  for (int l = 0; l < count; ++l) {
    float* __restrict out = head.out + (first_token + l) * head.queries.width;
    for (int d = 0; d < size; ++d) out[d] = mixed[d * L + l];
  }
}

inline void attend_head(const Head& head) {
  thread_local Held held;
  held.load(head);
  int token = 0;
  for (; head.tokens - token > (TILE_VECTORS - 1) * W; token += TILE_VECTORS * W)
    attend_lanes<TILE_VECTORS>(head, held, token);
  for (; token < head.tokens; token += W) attend_lanes<1>(head, held, token);
}
