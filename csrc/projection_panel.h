// The arithmetic of a projection. int8.h includes this once for each instruction set.

constexpr int WORD_BYTES = 4 * PANEL;
constexpr int READ_AHEAD = 16 * WORD_BYTES;

// The low byte of the nearest integer.
inline std::int8_t nearest(float x) {
  std::int32_t bits;
  x += SHIFTER;
  std::memcpy(&bits, &x, 4);
  return std::int8_t(bits);
}

// The largest magnitude. They are compared as integers, among which NaN is the largest and lives on.
inline float peak_of(const float* values, int count) {
  std::int32_t largest = 0, bits;
  for (int i = 0; i < count; ++i) {
    std::memcpy(&bits, values + i, 4);
    largest = std::max(largest, bits & INT32_MAX);
  }
  float peak;
  std::memcpy(&peak, &largest, 4);
  return peak;
}

// By the normal distribution's tail in Abramowitz and Stegun, 26.2.19, which is within 1.5e-7.
inline float gelu(float x) {
  const float a = std::abs(x), high = ((5.3830e-6f * a + 4.88906e-5f) * a + 3.80036e-5f) * a;
  float tail = (((high + 3.2776263e-3f) * a + 2.11410061e-2f) * a + 4.98673470e-2f) * a + 1;
  tail *= tail, tail *= tail, tail *= tail, tail *= tail;
  return (x + a - a / tail) / 2;
}

inline void round_row(const Weights& weights, const float* x, int row, RoundedRows& rounded) {
  if (const float* __restrict scales = weights.gelu_scales) {
    thread_local std::vector<float> kept;
    kept.resize(weights.inputs);
    float* __restrict active = kept.data();
    for (int i = 0, count = weights.inputs; i < count; ++i) active[i] = gelu(x[i]) * scales[i];
    x = active;
  }
  const int block = weights.block();
  const float zero = weights.format == PAIRED ? 128 : 0;
  for (int b = 0; b < weights.blocks; ++b) {
    const std::size_t place = std::size_t(row) * weights.blocks + b;
    const int count = std::min(block, weights.inputs - b * block);
    const float* __restrict values = x + b * block;
    std::int8_t* __restrict levels = &rounded.levels[place * block];
    const float step = std::max(peak_of(values, count), 1e-12f) / 127, times = 1 / step;
    std::int32_t sum = 0;
    for (int i = 0; i < count; ++i) sum += levels[i] = nearest(values[i] * times + zero);
    rounded.steps[place] = step;
    rounded.sums[place] = sum;
    for (int i = 0; weights.format == NIBBLES && i < block; i += 8) {  // for the low halves, then the high
      const std::int8_t* at = levels + i;
      const std::int8_t sorted[] = {at[0], at[2], at[4], at[6], at[1], at[3], at[5], at[7]};
      std::memcpy(levels + i, sorted, 8);
    }
  }
}

// Adds R rows' products with TILE_VECTORS of a panel's, from `column` on, to out.
template <Format FORMAT, int R>
inline void add_tile(const Weights& weights, const RoundedRows& x, int panel, int row, int column,
                     float (*out)[PANEL]) {
  constexpr int HALVES = FORMAT == NIBBLES ? 2 : 1, ZERO = FORMAT == NIBBLES ? 8 : BYTE_ZERO;
  const std::size_t blocks = weights.blocks, words = weights.words, block = 4 * HALVES * words;
  const std::uint8_t* levels = weights.levels + panel * blocks * words * WORD_BYTES + 4 * column;
  const std::int8_t* inputs = &x.levels[row * blocks * block];
  for (std::size_t b = 0; b < blocks; ++b) {
    const std::size_t own = row * blocks + b, held = (panel * blocks + b) * PANEL + column;
    Ints sums[R][TILE_VECTORS];
    VOXRT_UNROLL for (int r = 0; r < R; ++r)
      VOXRT_UNROLL for (int c = 0; c < TILE_VECTORS; ++c)
        sums[r][c] = FORMAT == PAIRED ? reinterpret_cast<const Ints*>(weights.sums + held)[c] * -128
                                      : Ints{} - ZERO * x.sums[own + r * blocks];
    for (std::size_t word = 0; word < words; ++word, levels += WORD_BYTES) {
      if (row == 0 && column == 0)
        VOXRT_UNROLL for (int line = 0; line < WORD_BYTES; line += 64)
          __builtin_prefetch(levels + READ_AHEAD + line);
      VOXRT_UNROLL for (int half = 0; half < HALVES; ++half, inputs += 4) {
        Ints w[TILE_VECTORS];
        VOXRT_UNROLL for (int c = 0; c < TILE_VECTORS; ++c) {
          w[c] = reinterpret_cast<const Ints*>(levels)[c];
          if (FORMAT == NIBBLES) w[c] = w[c] >> 4 * half & 0x0F0F0F0F;
        }
        VOXRT_UNROLL for (int r = 0; r < R; ++r) {
          std::int32_t four;
          std::memcpy(&four, inputs + r * blocks * block, 4);
          VOXRT_UNROLL for (int c = 0; c < TILE_VECTORS; ++c)
            sums[r][c] = FORMAT == PAIRED ? dot<FORMAT>(sums[r][c], Ints{} + four, w[c])
                                          : dot<FORMAT>(sums[r][c], w[c], Ints{} + four);
        }
      }
    }
    const Vec* scales = reinterpret_cast<const Vec*>(weights.scales + held);
    VOXRT_UNROLL for (int r = 0; r < R; ++r)
      VOXRT_UNROLL for (int c = 0; c < TILE_VECTORS; ++c)
        reinterpret_cast<Vec*>(out[r] + column)[c] +=
            __builtin_convertvector(sums[r][c], Vec) * (scales[c] * x.steps[own + r * blocks]);
  }
}

// The rows from `row` on: R at a time, then the rest.
template <Format FORMAT, int R>
inline void project_rows(const Weights& weights, const RoundedRows& x, int panel, int row, float* out) {
  const int first = panel * PANEL, count = std::min(PANEL, weights.outputs - first);
  for (; row + R <= x.rows; row += R) {
    alignas(64) float products[R][PANEL] = {};
    for (int r = 0; r < R; ++r)  // the lines lie too far apart for the CPU to foresee
      for (int i = 0; i < count; i += 16)
        __builtin_prefetch(out + std::size_t(row + r) * weights.outputs + first + i, 1);
    for (int column = 0; column < PANEL; column += TILE_VECTORS * W)
      add_tile<FORMAT, R>(weights, x, panel, row, column, products);
    for (int r = 0; r < R; ++r) {
      float* __restrict line = out + std::size_t(row + r) * weights.outputs + first;
      for (int i = 0; i < count; ++i) line[i] = products[r][i] + weights.bias[first + i];
    }
  }
  if constexpr (R > 1)
    if (row < x.rows) project_rows<FORMAT, R - 1>(weights, x, panel, row, out);
}

inline void project_panel(const Weights& weights, const RoundedRows& x, int panel, float* out) {
  constexpr decltype(&project_rows<BYTES, 1>) BY_FORMAT[] = {
      project_rows<NIBBLES, TILE_ROWS>, project_rows<BYTES, TILE_ROWS>, project_rows<PAIRED, TILE_ROWS>};
  BY_FORMAT[weights.format](weights, x, panel, 0, out);
}

constexpr ProjectionKernel PROJECTION = {round_row, project_panel};
