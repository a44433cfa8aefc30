// Prints the attention kernel's worst error against plain arithmetic, over seeded shapes.
// Then the same for the 16-bit kernel.
#include "attention.h"
#include "int16_attention.h"

#include <cmath>
#include <cstdio>
#include <random>

namespace voxrt::widest {  // AVX-512's width, in whatever instructions this machine has
constexpr int W = 16;
#include "attention_tile.h"
#include "row_kernels.h"
}  // namespace voxrt::widest

using namespace voxrt;

std::mt19937 seeded(0);

int pick(int low, int high) { return low + int(seeded() % (high - low + 1)); }

std::vector<float> noise(int count) {
  std::vector<float> values(count);
  for (float& value : values) value = pick(-2000, 2000) / 1000.f;
  return values;
}

double worst_error(const Kernels& kernel) {
  const int size = 8 * pick(1, 17), slots = pick(1, 200), biases = pick(0, 2);
  const int count = pick(1, pick(0, 1) ? 5 : kernel.lanes);
  std::vector<float> kv[] = {noise(slots * size), noise(slots * size)}, steps = noise(size);
  std::vector<float> queries = noise(count * size), bias = noise(count * slots);
  std::vector<float> out(count * size), weights(count * slots);
  std::vector<std::int8_t> levels[2];
  Tile tile{{kv[0].data()}, {kv[1].data()}, size, 1 / std::sqrt(float(size)), count};
  if (pick(0, 1)) {
    for (float& step : steps) step /= 127;
    for (int part = 0; part < 2; ++part) {
      for (int i = 0; i < slots * size; ++i)
        kv[part][i] = levels[part].emplace_back(pick(-128, 127)) * steps[i % size];
      (part ? tile.values : tile.keys) = {levels[part].data(), steps.data()};
    }
  }
  bias[pick(0, count * slots - 1)] = -1e4f * (slots > 1);
  for (int l = 0; l < count; ++l)
    tile.lanes[l] = {&queries[l * size], &out[l * size], pick(std::min(2, slots), slots),
                     biases ? &bias[(biases - 1) * l * slots] : nullptr, &weights[l * slots]};
  std::vector<float> scratch;
  kernel.attend(tile, scratch);

  double worst = 0;
  const auto compare = [&](double found, double expected) {
    worst = std::isfinite(found) ? std::max(worst, std::abs(found - expected)) : 1e9;
  };
  for (int l = 0; l < count; ++l) {
    const Lane& lane = tile.lanes[l];
    std::vector<double> shares(lane.visible), mixed(size);
    double total = 0;
    for (int t = 0; t < lane.visible; ++t) {
      double score = lane.bias ? lane.bias[t] : 0;
      for (int d = 0; d < size; ++d) score += lane.query[d] * kv[0][t * size + d] * tile.scale;
      total += shares[t] = std::exp(score);
    }
    for (int t = 0; t < lane.visible; ++t) {
      compare(lane.weights[t], shares[t] / total);
      for (int d = 0; d < size; ++d) mixed[d] += shares[t] / total * kv[1][t * size + d];
    }
    for (int d = 0; d < size; ++d) compare(lane.out[d], mixed[d]);
  }

  const int width = pick(1, 70);
  const std::vector<float> x = noise(2 * width), weight = noise(width);
  std::vector<float> normed(width), gated(width);
  kernel.rms_norm(x.data(), weight.data(), width, 0.1f, normed.data());
  kernel.gate(x.data(), width, gated.data());
  double power = 0;
  for (int d = 0; d < width; ++d) power += x[d] * x[d] / width;
  for (int d = 0; d < width; ++d) {
    compare(normed[d], x[d] * weight[d] / std::sqrt(power + 0.1));
    compare(gated[d], x[d] * x[width + d] / (1 + std::exp(-x[d])));
  }
  return worst;
}

// peak: of the queries. A large one makes the attention sharp, and 0 spreads it evenly.
double worst_error(HeadKernel kernel, float peak) {
  const int size = 8 * pick(1, 17), slots = pick(1, 200), tokens = pick(1, 90);
  const std::size_t stride = size + pick(0, 3);
  std::vector<float> queries = noise(tokens * stride), keys = noise(slots * stride);
  std::vector<float> values = noise(slots * stride), bias = noise(slots), out(tokens * stride);
  for (float& x : queries) x *= peak / 2;
  if (peak == 0) std::fill(values.begin(), values.end(), 2.f);  // the largest sums there can be
  std::fill_n(bias.begin(), pick(0, slots - 1), -1e4f);
  const bool biased = peak > 0 && pick(0, 1);
  kernel({{queries.data(), stride}, {keys.data(), stride}, {values.data(), stride},
          biased ? bias.data() : nullptr, tokens, slots, size, out.data(), stride});
  double worst = 0;
  for (int q = 0; q < tokens; ++q) {
    std::vector<double> mixed(size);
    double total = 0;
    for (int t = 0; t < slots; ++t) {
      double score = 0;
      for (int d = 0; d < size; ++d) score += queries[q * stride + d] * keys[t * stride + d];
      const double share = std::exp(score / std::sqrt(size) + biased * bias[t]);
      total += share;
      for (int d = 0; d < size; ++d) mixed[d] += share * values[t * stride + d];
    }
    for (int d = 0; d < size; ++d) {
      const double error = std::abs(out[q * stride + d] - mixed[d] / total);
      worst = std::isfinite(error) ? std::max(worst, error) : 1e9;
    }
  }
  return worst;
}

int main() {
  double worst = 0, rounded = 0;
  for (const Kernels& kernel : {baseline::KERNELS, widest::KERNELS, best_kernels()})
    for (int round = 0; round < 150; ++round) worst = std::max(worst, worst_error(kernel));
#ifdef __x86_64__
  if (int16_kernel())
    for (const HeadKernel kernel : {HeadKernel(avx2::attend_head), int16_kernel()})
      for (int round = 0; round < 45; ++round)
        rounded = std::max(rounded, worst_error(kernel, round % 3 * 4.f));
#endif
  std::printf("%g %g\n", worst, rounded);
}
