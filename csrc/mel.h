// Streaming mel energies. Frame f is centred on sample f * hop; the start is reflected and the
// end is padded with zeros. Any split of the audio gives bit-identical frames.
#pragma once

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <utility>
#include <vector>

#include "fft.h"

namespace voxrt {

class MelStream {
 public:
  // window: [n_fft]. filters: [n_mels, n_fft / 2 + 1], row-major.
  MelStream(std::vector<float> window, const std::vector<float>& filters, std::size_t hop)
      : window_(std::move(window)),
        hop_(hop),
        spectrum_(window_.size()),
        frames_(window_.size()),
        power_(window_.size() / 2 + 1) {
    if (hop == 0 || hop > window_.size()) throw std::invalid_argument("hop must be 1..n_fft");
    if (filters.empty() || filters.size() % power_.size() != 0)
      throw std::invalid_argument("filters must have n_fft / 2 + 1 columns");
    filters_.resize(filters.size() / power_.size());
    for (std::size_t i = 0; i < filters.size(); ++i)
      if (filters[i] != 0.0f) filters_[i / power_.size()].push_back({i % power_.size(), filters[i]});
  }

  std::size_t n_mels() const { return filters_.size(); }

  // Returns the frames that these samples complete: [F, n_mels].
  std::vector<float> push(const float* samples, std::size_t count) {
    pending_.insert(pending_.end(), samples, samples + count);
    const std::size_t half = window_.size() / 2;
    if (!started_) {
      if (pending_.size() <= half) return {};
      const std::vector<float> head(pending_.begin() + 1, pending_.begin() + 1 + half);
      pending_.insert(pending_.begin(), head.rbegin(), head.rend());
      started_ = true;
    }
    if (pending_.size() < window_.size()) return {};
    const std::size_t n_frames = (pending_.size() - window_.size()) / hop_ + 1;
    std::vector<float> mel(n_frames * n_mels());
    for (std::size_t f = 0; f < n_frames; f += kLanes)
      compute(&pending_[f * hop_], std::min(kLanes, n_frames - f), &mel[f * n_mels()]);
    pending_.erase(pending_.begin(), pending_.begin() + n_frames * hop_);
    return mel;
  }

  // Returns the remaining frames that overlap the audio, and starts a new stream.
  std::vector<float> finish() {
    const std::vector<float> zeros(pending_.empty() ? 0 : window_.size() - 1);
    std::vector<float> mel = push(zeros.data(), zeros.size());
    pending_.clear();
    started_ = false;
    return mel;
  }

 private:
  struct Tap {
    std::size_t bin;
    float weight;
  };

  void compute(const float* samples, std::size_t n_frames, float* mel) {
    for (std::size_t l = 0; l < n_frames; ++l)
      for (std::size_t n = 0; n < window_.size(); ++n)
        frames_[n].at[l] = samples[l * hop_ + n] * window_[n];
    spectrum_.compute(frames_.data(), power_.data());
    for (std::size_t m = 0; m < n_mels(); ++m) {
      Lanes sum{};
      for (const Tap& tap : filters_[m])
        for (std::size_t l = 0; l < kLanes; ++l) sum.at[l] += tap.weight * power_[tap.bin].at[l];
      for (std::size_t l = 0; l < n_frames; ++l) mel[l * n_mels() + m] = sum.at[l];
    }
  }

  std::vector<float> window_;
  std::size_t hop_;
  PowerSpectrum spectrum_;
  std::vector<Lanes> frames_, power_;
  std::vector<std::vector<Tap>> filters_;
  std::vector<float> pending_;
  bool started_ = false;
};

}  // namespace voxrt
