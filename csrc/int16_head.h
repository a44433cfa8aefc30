// The arithmetic of one Head. int16_attention.h includes this once for each vector width W.

// No 32-bit sum can overflow. A query and a key each have this length, which bounds their product;
constexpr float LENGTH = 32000;
// and a block's weighted values come to at most BLOCK * WEIGHT_LEVELS * VALUE_LEVELS.
constexpr float WEIGHT_LEVELS = 8191, VALUE_LEVELS = 4095;
static_assert(BLOCK * WEIGHT_LEVELS * VALUE_LEVELS < 2147483647.f);
constexpr float TINY = 1e-30f, LN_2 = 0.693147181f;  // scores are in powers of 2
constexpr int ROWS = 4;  // of a product at a time; slots are padded to a multiple of it

// Eight floats as eight 16-bit levels.
inline __m128i levels_of(const Narrow& x) {
  const __m256i wide = _mm256_cvtps_epi32(x);
  return _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
}

// WEIGHT_LEVELS * 2^x for x <= 0, by a cubic that is as precise as the levels are.
inline Ints weight_levels(const Vec& x) {
  const float shifter = 12582912.f, top = WEIGHT_LEVELS;  // as in decay
  const Vec floored = x > -16.f ? x : Vec{} - 16.f, shifted = floored + shifter;
  const Vec r = floored - (shifted - shifter);
  const Vec cubic = ((r * (0.05517f * top) + 0.24261f * top) * r + 0.69326f * top) * r + 0.99993f * top;
  return __builtin_convertvector((Vec)((Ints)cubic + ((Ints)shifted - (Ints)(Vec{} + shifter)) * (1 << 23)) + 0.5f, Ints);
}

// Writes size / 2 pairs of levels, and returns their step.
inline float round_by_length(const float* x, int size, std::int32_t* pairs) {
  Narrow squares = {};
  for (int d = 0; d < size; d += 8) squares += narrow(x + d) * narrow(x + d);
  float power = TINY;
  for (int i = 0; i < 8; ++i) power += squares[i];
  const float step = std::sqrt(power) / LENGTH, inverse = 1 / step;
  for (int d = 0; d < size; d += 8)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(pairs + d / 2), levels_of(narrow(x + d) * inverse));
  return step;
}

// A head's keys and values as levels. Each thread keeps one, so that its memory is used again.
struct Rounded {
  int slots;
  std::vector<std::int32_t> keys;    // [slots][size / 2]: pairs of channels
  std::vector<std::int32_t> values;  // [slots / 2][size]: pairs of slots
  std::vector<float> key_steps, bias, value_steps, working;

  void load(const Head& head) {
    const int size = head.size;
    slots = (head.slots + ROWS - 1) / ROWS * ROWS;
    keys.resize(slots * size / 2), values.resize(slots / 2 * size);
    key_steps.assign(slots, 0.f), bias.assign(slots, HIDDEN), value_steps.assign(size, TINY);
    for (int t = 0; t < head.slots; ++t) {
      key_steps[t] = round_by_length(head.keys[t], size, &keys[t * size / 2]);
      bias[t] = head.bias ? head.bias[t] / LN_2 : 0.f;
      for (int d = 0; d < size; d += 8) {
        const Narrow x = narrow(head.values[t] + d);
        _mm256_storeu_ps(&value_steps[d], _mm256_max_ps(_mm256_max_ps(x, -x), narrow(&value_steps[d])));
      }
    }
    working.resize(size);
    for (int d = 0; d < size; ++d) working[d] = 1 / (value_steps[d] /= VALUE_LEVELS);
    for (int t = 0; t < head.slots; t += 2)
      for (int d = 0; d < size; d += 8) {
        const float* next = head.values[std::min(t + 1, head.slots - 1)];
        const __m128i a = levels_of(narrow(head.values[t] + d) * narrow(&working[d]));
        const __m128i b = levels_of(narrow(next + d) * narrow(&working[d]));
        auto* to = reinterpret_cast<__m128i*>(&values[t / 2 * size + d]);
        _mm_storeu_si128(to, _mm_unpacklo_epi16(a, b));
        _mm_storeu_si128(to + 1, _mm_unpackhi_epi16(a, b));
      }
  }
};

// take(r, n, the sum over k of a(r, k) . b[k][n]) for each of ROWS rows and N vectors.
template <int N, class Take>
inline void pair_product(const std::int32_t* a, int a_row, int a_step, const float* b, int steps,
                         Take take) {
  Ints sums[ROWS][N] = {};
  for (int k = 0; k < steps; ++k)
#pragma GCC unroll 4
    for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n)
        sums[r][n] = dot(sums[r][n], Ints{} + a[r * a_row + k * a_step],
                         *reinterpret_cast<const Ints*>(b + (k * N + n) * W));
#pragma GCC unroll 4
  for (int r = 0; r < ROWS; ++r)
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) take(r, n, __builtin_convertvector(sums[r][n], Vec));
}

// N vectors of queries, one to a lane. Each block of weights is rounded against its own peak, so
// attention that is spread thinly over many slots is not rounded away.
template <int N>
inline void attend_lanes(const Head& head, Rounded& held, int first_token) {
  constexpr int L = N * W;
  const int size = head.size, count = std::min(L, head.tokens - first_token);
  held.working.assign((size / 2 + size + BLOCK + 1) * L + size + W, 0.f);
  float* queries = held.working.data();  // [size / 2][L] pairs
  queries += -reinterpret_cast<std::uintptr_t>(queries) / 4 % W;
  float *mixed = queries + size / 2 * L, *scores = mixed + size * L, *steps = scores + BLOCK * L;
  std::vector<std::int32_t> pairs(size / 2);
  for (int l = 0; l < count; ++l) {
    const float step = round_by_length(head.queries[first_token + l], size, pairs.data());
    steps[l] = step / std::sqrt(float(size)) / LN_2;
    for (int d = 0; d < size / 2; ++d) std::memcpy(queries + d * L + l, &pairs[d], 4);
  }

  Vec peak[N], total[N] = {};
  for (int n = 0; n < N; ++n) peak[n] = Vec{} + HIDDEN;
  for (int first = 0; first < held.slots; first += BLOCK) {
    const int slots = std::min(BLOCK, held.slots - first);
    Vec own_peak[N], kept[N], share[N];
    for (int n = 0; n < N; ++n) own_peak[n] = Vec{} + HIDDEN;
    for (int t = 0; t < slots; t += ROWS) {
      const float *key_steps = &held.key_steps[first + t], *bias = &held.bias[first + t];
      pair_product<N>(&held.keys[(first + t) * size / 2], size / 2, 1, queries, size / 2,
                      [&](int r, int n, const Vec& sum) {
                        const Vec score = sum * vec(steps + n * W) * key_steps[r] + bias[r];
                        vec(scores + (t + r) * L + n * W) = score;
                        own_peak[n] = own_peak[n] > score ? own_peak[n] : score;
                      });
    }
    for (int n = 0; n < N; ++n) {
      Ints own_total = {};
      for (int t = 0; t < slots; t += 2) {  // pairs of weights take the place of the scores
        Ints levels[2];
        for (int i = 0; i < 2; ++i)
          own_total += levels[i] = weight_levels(vec(scores + (t + i) * L + n * W) - own_peak[n]);
        vec(scores + t / 2 * L + n * W) = (Vec)(levels[0] | levels[1] << 16);
      }
      const Vec higher = larger(peak[n], own_peak[n]);
      kept[n] = decay((peak[n] - higher) * LN_2), share[n] = decay((own_peak[n] - higher) * LN_2);
      peak[n] = higher;
      total[n] = total[n] * kept[n] + __builtin_convertvector(own_total, Vec) * share[n];
    }
    for (int d = 0; d < size; d += ROWS)
      pair_product<N>(&held.values[first / 2 * size + d], 1, size, scores, slots / 2,
                      [&](int r, int n, const Vec& sum) {
                        Vec& so_far = vec(mixed + (d + r) * L + n * W);
                        so_far = so_far * kept[n] + sum * share[n];
                      });
  }

  for (int l = 0; l < count; ++l) {
    float* out = head.out + (first_token + l) * head.out_stride;
    const float inverse = 1 / total[l / W][l % W];
    for (int d = 0; d < size; ++d) out[d] = mixed[d * L + l] * inverse * held.value_steps[d];
  }
}

inline void attend_head(const Head& head) {
  constexpr int MOST = W == 16 ? 4 : 2;  // vectors, whose sums must fit the registers
  thread_local Rounded held;
  held.load(head);
  int token = 0;
  for (; head.tokens - token > (MOST - 1) * W; token += MOST * W) attend_lanes<MOST>(head, held, token);
  for (; token < head.tokens; token += W) attend_lanes<1>(head, held, token);
}
