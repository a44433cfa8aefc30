// Prints the attention kernel's worst error against plain arithmetic, over seeded shapes.
// Then the same for the 8-bit kernels: the worst error, and the worst mean error of a case.
// Then those two for sharper attention.
#include "int8.h"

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
  std::vector<std::int8_t> rounded(width);
  const std::vector<float> fine(width, 1 / 99.7f);
  kernel.round(x.data(), fine.data(), width, rounded.data());
  for (int d = 0; d < width; ++d)
    if (std::abs(rounded[d] - std::clamp(x[d] * 99.7, -128., 127.)) > 0.501) worst = 1e9;
  double power = 0;
  for (int d = 0; d < width; ++d) power += x[d] * x[d] / width;
  for (int d = 0; d < width; ++d) {
    compare(normed[d], x[d] * weight[d] / std::sqrt(power + 0.1));
    compare(gated[d], x[d] * x[width + d] / (1 + std::exp(-x[d])));
  }
  return worst;
}

// peak: of the queries. A large one makes the attention sharp, and 0 spreads it evenly.
void note_errors(HeadKernel kernel, float peak, double& worst, double& worst_mean) {
  const int size = 8 * pick(1, 17), heads = pick(1, 2), width = size * heads, tokens = pick(1, 90);
  const int fixed = pick(0, 1) * pick(1, 70), slots = fixed + tokens, rows = pick(1, 2);
  std::vector<float> qkv = noise(rows * tokens * 3 * width), bias = noise(slots);
  std::vector<float> held[] = {noise(fixed * width), noise(fixed * width)}, out(rows * tokens * width);
  const auto at = [&](int part, int row, int slot) {
    return slot < fixed ? &held[part - 1][slot * width]
                        : &qkv[((row * tokens + slot - fixed) * 3 + part) * width];
  };
  // Channels differ widely in centre and in range, as real ones do.
  for (int row = 0; row < rows; ++row)
    for (int slot = row ? fixed : 0; slot < slots; ++slot)
      for (int d = 0; d < width; ++d) {
        const float range = d % 5 ? 1 : 20;
        if (slot >= fixed) at(0, row, slot)[d] *= peak / 2 / range;
        at(1, row, slot)[d] = at(1, row, slot)[d] * range + d % 3 * 30;
        float& value = at(2, row, slot)[d];
        value = (peak || slot == 0 ? value : 2) + d % 4 * 10;  // 2 gives the largest sums
      }
  std::fill_n(bias.begin(), pick(0, slots - 1), -1e4f);
  const bool biased = peak > 0 && pick(0, 1);
  const auto in_turn = [](int count, auto task) {
    for (int index = 0; index < count; ++index) task(index);
  };
  attend_in_int8(in_turn, kernel, {qkv.data(), rows, tokens, 3 * width, heads},
                 {held[0].data(), held[1].data()}, fixed, biased ? bias.data() : nullptr, out.data());
  double mean = 0;
  for (std::size_t first = 0; first < out.size(); first += size) {
    const int row = first / width / tokens, token = first / width % tokens, head = first % width;
    std::vector<double> mixed(size);
    double total = 0;
    for (int t = 0; t < slots; ++t) {
      double score = 0;
      for (int d = head; d < head + size; ++d)
        score += at(0, row, fixed + token)[d] * (at(1, row, t)[d] - d % 3 * 30);
      const double share = std::exp(score / std::sqrt(size) + biased * bias[t]);
      total += share;
      for (int d = 0; d < size; ++d) mixed[d] += share * at(2, row, t)[head + d];
    }
    for (int d = 0; d < size; ++d) {
      const double error = std::abs(out[first + d] - mixed[d] / total);
      worst = std::isfinite(error) ? std::max(worst, error) : 1e9;
      mean += error / out.size();
    }
  }
  worst_mean = std::max(worst_mean, mean);
}

int main() {
  double worst = 0, rounded = 0, rounded_mean = 0, sharp = 0, sharp_mean = 0;
  for (const Kernels& kernel : {baseline::KERNELS, widest::KERNELS, best_kernels()})
    for (int round = 0; round < 150; ++round) worst = std::max(worst, worst_error(kernel));
  for (const Int8Kernels& kernels : int8_kernels())
    for (int round = 0; round < 30; ++round)
      note_errors(kernels.head, round % 3 * 2.f, rounded, rounded_mean);
  for (const Int8Kernels& kernels : int8_kernels())
    for (int round = 0; round < 15; ++round) note_errors(kernels.head, 8, sharp, sharp_mean);
  std::printf("%g %g %g %g %g\n", worst, rounded, rounded_mean, sharp, sharp_mean);
}
