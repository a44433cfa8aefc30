// Power spectra of real frames, several frames at a time.
//
// Every value is a group of lanes, one for each frame, so the compiler vectorises plain loops
// for whatever CPU it targets, and a frame's result does not depend on its neighbours.
#pragma once

#include <cmath>
#include <cstddef>
#include <stdexcept>
#include <vector>

namespace voxrt {

constexpr std::size_t kLanes = 16;

struct Lanes {
  float at[kLanes];
};

class PowerSpectrum {
 public:
  explicit PowerSpectrum(std::size_t n_fft) : half_(n_fft / 2), data_(half_), spare_(half_) {
    if (n_fft < 2 || n_fft % 2 != 0) throw std::invalid_argument("the FFT size must be even");
    const double turn = -2.0 * std::acos(-1.0) / static_cast<double>(n_fft);
    for (std::size_t k = 0; k < n_fft; ++k) {
      const double angle = turn * static_cast<double>(k);
      roots_.push_back({static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))});
    }
  }

  // frames: [n_fft] windowed samples. power: [n_fft / 2 + 1].
  void compute(const Lanes* frames, Lanes* power) {
    // Even and odd samples travel as one complex signal of half the length.
    for (std::size_t n = 0; n < half_; ++n) data_[n] = {frames[2 * n], frames[2 * n + 1]};
    transform();
    for (std::size_t k = 0; k <= half_; ++k) {
      const Complex a = data_[k % half_], b = data_[(half_ - k) % half_];
      const Root w = roots_[k];
      for (std::size_t l = 0; l < kLanes; ++l) {
        const float odd_re = a.im.at[l] + b.im.at[l], odd_im = b.re.at[l] - a.re.at[l];
        const float re = a.re.at[l] + b.re.at[l] + w.re * odd_re - w.im * odd_im;
        const float im = a.im.at[l] - b.im.at[l] + w.re * odd_im + w.im * odd_re;
        power[k].at[l] = 0.25f * (re * re + im * im);
      }
    }
  }

 private:
  struct Complex {
    Lanes re, im;
  };
  struct Root {
    float re, im;
  };

  // Stockham's self-sorting FFT: each pass joins `radix` transforms of length `done`.
  void transform() {
    for (std::size_t done = 1; done < half_;) {
      std::size_t radix = 2;
      while ((half_ / done) % radix != 0) ++radix;
      const std::size_t length = done * radix, groups = half_ / length;
      for (std::size_t k = 0; k < length; ++k) {
        const Complex* from = &data_[(k % done) * radix * groups];
        Complex* to = &spare_[k * groups];
        for (std::size_t g = 0; g < groups; ++g) to[g] = from[g];
        for (std::size_t r = 1; r < radix; ++r) {
          const Root w = roots_[2 * groups * (k * r % length)];
          for (std::size_t g = 0; g < groups; ++g) add_product(to[g], from[r * groups + g], w);
        }
      }
      data_.swap(spare_);
      done = length;
    }
  }

  static void add_product(Complex& __restrict sum, const Complex& __restrict x, Root w) {
    for (std::size_t l = 0; l < kLanes; ++l) {
      sum.re.at[l] += w.re * x.re.at[l] - w.im * x.im.at[l];
      sum.im.at[l] += w.re * x.im.at[l] + w.im * x.re.at[l];
    }
  }

  std::size_t half_;
  std::vector<Complex> data_, spare_;
  std::vector<Root> roots_;  // exp(-2 pi i k / n_fft)
};

}  // namespace voxrt
