// A quantized projection in one pass: it rounds the input, multiplies, scales and adds the bias.
// A decoder step has so few rows that an engine's separate operators take longer than the reading
// of the weights does.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace voxrt {

constexpr int PANEL = 64;  // outputs whose weights lie together, so that they are read as one stream
constexpr int MOST_WORDS = 1 << 15;  // in a block, whose sum must fit 32 bits

// Each product takes one signed and one unsigned byte. A word is four bytes of one output's levels.
enum Format {
  NIBBLES,  // unsigned, with 8 for zero; the earlier of each pair is in the low half of a byte
  BYTES,    // unsigned, with 128 for zero
  PAIRED,   // signed, in one block, and no pair's magnitudes sum to more than 128
};

struct Weights {
  Format format;
  const std::uint8_t* levels;  // [panels, blocks, words, PANEL, 4]
  const float* scales;         // [panels, blocks, PANEL]
  const float* bias;           // [outputs]
  const std::int32_t* sums;    // [panels, PANEL], of each output's levels if they are PAIRED
  int blocks, words, inputs, outputs;
  const float* gelu_scales = nullptr;  // [inputs]: if given, the input is gelu(x) times these

  int block() const { return words * (format == NIBBLES ? 8 : 4); }
  int panels() const { return (outputs + PANEL - 1) / PANEL; }
};

// The input in 8 bits, with a step for each block of each row. For PAIRED, 128 is zero.
struct RoundedRows {
  int rows;
  std::vector<std::int8_t> levels;  // [rows, blocks, block]
  std::vector<float> steps;         // [rows, blocks]
  std::vector<std::int32_t> sums;   // [rows, blocks], of the levels

  RoundedRows(const Weights& weights, int rows)
      : rows(rows),
        levels(std::size_t(rows) * weights.blocks * weights.block()),
        steps(std::size_t(rows) * weights.blocks),
        sums(steps.size()) {}
};

struct ProjectionKernel {
  void (*round_row)(const Weights&, const float* x, int row, RoundedRows&);
  void (*panel)(const Weights&, const RoundedRows&, int panel, float* out);
};

// x [rows, inputs] to out [rows, outputs]. in_parallel(count, task) calls task(index) for each.
template <class Parallel>
void project(Parallel in_parallel, const ProjectionKernel& kernel, const Weights& weights,
             const float* x, int rows, float* out) {
  constexpr int ROWS_A_TASK = 32;
  RoundedRows rounded(weights, rows);
  in_parallel((rows + ROWS_A_TASK - 1) / ROWS_A_TASK, [&](int task) {
    for (int row = task * ROWS_A_TASK; row < std::min(rows, (task + 1) * ROWS_A_TASK); ++row)
      kernel.round_row(weights, x + std::size_t(row) * weights.inputs, row, rounded);
  });
  in_parallel(weights.panels(), [&](int panel) { kernel.panel(weights, rounded, panel, out); });
}

}  // namespace voxrt
