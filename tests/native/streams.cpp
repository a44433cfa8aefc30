// The mel stream under any split, and the ring between two threads. Built with sanitizers.
#include <cstdio>
#include <random>
#include <thread>

#include "mel.h"
#include "ring.h"

using Floats = std::vector<float>;

bool any_split_gives_the_same_frames(unsigned seed) {
  std::mt19937 random(seed);
  const std::size_t size = 2 * (1 + random() % 260), hop = 1 + random() % size;
  Floats audio(random() % 3000), found;
  for (float& sample : audio) sample = random() % 2001 / 1000.f - 1;
  voxrt::MelStream stream(Floats(size, 1), Floats(3 * (size / 2 + 1), 0.5f), hop);
  const auto add = [](Floats& to, const Floats& more) { to.insert(to.end(), more.begin(), more.end()); };
  Floats expected = stream.push(audio.data(), audio.size());
  add(expected, stream.finish());
  for (std::size_t at = 0, count; at < audio.size(); at += count)
    add(found, stream.push(&audio[at], count = std::min<std::size_t>(random() % 400, audio.size() - at)));
  add(found, stream.finish());
  return found == expected;
}

bool the_ring_keeps_order_and_counts_what_it_drops() {
  constexpr int TOTAL = 700'000, BLOCK = 7;
  voxrt::RingBuffer ring(100);
  std::thread writer([&] {
    float block[BLOCK];
    for (int next = 0; next < TOTAL;) {
      for (float& value : block) value = next++;
      ring.write(block, BLOCK);
    }
  });
  bool ordered = true;
  float last = -1;
  for (std::size_t seen = 0; seen < TOTAL; seen += ring.take_dropped())
    for (const float value : ring.read(33)) ordered &= value > last, last = value, ++seen;
  writer.join();
  return ordered && ring.size() == 0;
}

int main() {
  bool right = any_split_gives_the_same_frames(0);
  std::thread other([] { any_split_gives_the_same_frames(1); });
  for (unsigned seed = 1; seed < 100; ++seed) right &= any_split_gives_the_same_frames(seed);
  other.join();
  std::puts(right && the_ring_keeps_order_and_counts_what_it_drops() ? "ok" : "wrong");
}
