// Prints how many projection kernels this CPU has, and their worst error against plain arithmetic,
// over seeded shapes in every format.
#include "int8.h"

#include <cmath>
#include <cstdio>
#include <random>

using namespace voxrt;

std::mt19937 seeded(0);

int pick(int low, int high) { return low + int(seeded() % (high - low + 1)); }

// extreme: every level and input is as large as it may be, so that any sum that can saturate does.
double worst_error(const ProjectionKernel& kernel, Format format, bool extreme) {
  const int rows = pick(0, 3) ? pick(1, 13) : 40;
  Weights weights{format};
  weights.blocks = format == PAIRED ? 1 : pick(1, 3);
  weights.words = pick(1, 20), weights.outputs = pick(1, 150);
  const int block = weights.block(), blocks = weights.blocks, outputs = weights.outputs;
  const int inputs = weights.inputs = blocks * block - pick(0, block - 1);
  std::vector<std::uint8_t> levels(weights.panels() * blocks * weights.words * PANEL * 4);
  std::vector<float> scales(weights.panels() * blocks * PANEL), bias(outputs);
  std::vector<std::int32_t> sums(scales.size());
  std::vector<double> plain(outputs * inputs);
  const int reach = format == NIBBLES ? 8 : format == BYTES ? 128 : 64;
  for (int n = 0; n < outputs; ++n) {
    bias[n] = pick(-9, 9) / 9.f;
    for (int k = 0; k < inputs; ++k) {
      const int place = (n / PANEL * blocks + k / block), at = place * PANEL + n % PANEL;
      if (k % block == 0) scales[at] = pick(1, 9) / (9.f * reach);
      const int level = extreme ? (n % 2 ? -reach : reach - 1) : pick(-reach, reach - 1);
      const int byte = k % block / (format == NIBBLES ? 2 : 1);
      levels[((place * weights.words + byte / 4) * PANEL + n % PANEL) * 4 + byte % 4] |=
          format == PAIRED ? level : (level + reach) << (format == NIBBLES ? k % 2 * 4 : 0);
      sums[at] += level;
      plain[n * inputs + k] = level * scales[at];
    }
  }
  // Each block has a peak of 127 steps, so rounding loses nothing.
  std::vector<float> x(rows * inputs), out(rows * outputs);
  for (int r = 0; r < rows; ++r)
    for (int k = 0; k < inputs; ++k) {
      const int level = extreme || k % block == 0 ? (r % 2 ? -127 : 127) : pick(-127, 127);
      x[r * inputs + k] = level * ((r + k / block) % 3 / 256.f);
    }
  weights.levels = levels.data(), weights.scales = scales.data();
  weights.bias = bias.data(), weights.sums = sums.data();
  const auto in_turn = [](int count, auto task) {
    for (int index = 0; index < count; ++index) task(index);
  };
  project(in_turn, kernel, weights, x.data(), rows, out.data());

  double worst = 0;
  for (int r = 0; r < rows; ++r)
    for (int n = 0; n < outputs; ++n) {
      double error = bias[n] - out[r * outputs + n];
      for (int k = 0; k < inputs; ++k) error += x[r * inputs + k] * plain[n * inputs + k];
      worst = std::isfinite(error) ? std::max(worst, std::abs(error)) : 1e9;
    }
  return worst;
}

int main() {
  double worst = 0;
  for (const Int8Kernels& kernels : int8_kernels())
    for (const Format format : {NIBBLES, BYTES, PAIRED})
      for (int round = 0; round < 40; ++round)
        worst = std::max(worst, worst_error(kernels.projection, format, round % 4 == 0));
  std::printf("%zu %g\n", int8_kernels().size(), worst);
}
