// The small operators between a decoder's projections. Decomposed, each would be five calls.
// attention.h includes this once for each vector width W.

inline void rms_norm(const float* x, const float* weight, int width, float epsilon, float* out) {
  Narrow sums = {};
  float total = 0;
  int d = 0;
  for (; d + NARROW <= width; d += NARROW) sums += narrow(x + d) * narrow(x + d);
  for (; d < width; ++d) total += x[d] * x[d];
  for (int i = 0; i < NARROW; ++i) total += sums[i];
  const float scale = 1 / std::sqrt(total / width + epsilon);
  for (d = 0; d < width; ++d) out[d] = x[d] * scale * weight[d];
}

inline Vec gated(const Vec& by, const Vec& x) {
  const Vec below = -larger(-by, Vec{}), above = larger(by, Vec{});
  return by * x * decay(below) / (1.f + decay(below - above));
}

// out[d] = silu(x[d]) * x[width + d]
inline void gate(const float* x, int width, float* out) {
  const Vec* passed = reinterpret_cast<const Vec*>(x + width);
  int d = 0;
  for (; d + W <= width; d += W) vec(out + d) = gated(*reinterpret_cast<const Vec*>(x + d), passed[d / W]);
  for (; d < width; ++d) out[d] = gated(Vec{} + x[d], Vec{} + x[width + d])[0];
}

inline void round_to_steps(const float* x, const float* steps, int width, std::int8_t* __restrict levels) {
  for (int d = 0; d < width; ++d) {
    // Written so that it vectorises, and so that NaN lands inside the range.
    float level = x[d] / steps[d] + 128.5f;
    level = level > 0.f ? level : 0.f;
    levels[d] = std::int8_t(int(level < 255.f ? level : 255.f) - 128);
  }
}

constexpr Kernels KERNELS = {run, 3 * W, rms_norm, gate, round_to_steps};
