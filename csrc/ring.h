// A lock-free queue of samples from one writer (the audio callback) to one reader.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace voxrt {

class RingBuffer {
 public:
  explicit RingBuffer(std::size_t capacity) : data_(capacity) {
    if (capacity == 0) throw std::invalid_argument("capacity must be positive");
  }

  // Never waits. A block that does not fit is dropped whole, so that interleaved channels stay
  // in step, and is counted.
  void write(const float* samples, std::size_t count) {
    if (count > data_.size() - size()) {
      dropped_ += count;
      return;
    }
    const std::size_t slot = written_ % data_.size();
    const std::size_t first = std::min(count, data_.size() - slot);
    std::copy_n(samples, first, data_.begin() + slot);
    std::copy_n(samples + first, count - first, data_.begin());
    written_ += count;
  }

  // Takes the oldest samples, at most `limit` of them.
  std::vector<float> read(std::size_t limit) {
    std::vector<float> out(std::min(limit, size()));
    const std::size_t slot = read_ % data_.size();
    const std::size_t first = std::min(out.size(), data_.size() - slot);
    std::copy_n(data_.begin() + slot, first, out.begin());
    std::copy_n(data_.begin(), out.size() - first, out.begin() + first);
    read_ += out.size();
    return out;
  }

  std::size_t size() const { return static_cast<std::size_t>(written_ - read_); }

  // The number of samples dropped since the last call.
  std::uint64_t take_dropped() { return dropped_.exchange(0); }

 private:
  std::vector<float> data_;
  std::atomic<std::uint64_t> written_{0}, read_{0}, dropped_{0};
};

}  // namespace voxrt
