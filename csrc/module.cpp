// Python bindings: voxrt._native. Types are in runtime/voxrt/_native.pyi.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <memory>
#include <mutex>

#include "mel.h"
#include "ring.h"

namespace py = pybind11;
using namespace py::literals;

namespace {

using Floats = py::array_t<float, py::array::c_style | py::array::forcecast>;

std::vector<float> to_vector(const Floats& array) {
  return {array.data(), array.data() + array.size()};
}

// The lock makes it safe to release the GIL even if two threads share a stream.
struct LockedMelStream {
  LockedMelStream(const Floats& window, const Floats& filters, std::size_t hop)
      : stream(to_vector(window), to_vector(filters), hop) {
    if (filters.ndim() != 2 || filters.shape(1) != window.size() / 2 + 1)
      throw py::value_error("filters must have shape [n_mels, n_fft / 2 + 1]");
  }

  template <class Call>
  Floats frames(Call call) {
    std::vector<float> mel;
    {
      py::gil_scoped_release released;
      const std::lock_guard<std::mutex> held(lock);
      mel = call();
    }
    return Floats({mel.size() / stream.n_mels(), stream.n_mels()}, mel.data());
  }

  voxrt::MelStream stream;
  std::mutex lock;
};

}  // namespace

PYBIND11_MODULE(_native, m) {
  py::class_<LockedMelStream>(m, "MelStream")
      .def(py::init<const Floats&, const Floats&, std::size_t>(), "window"_a, "filters"_a,
           "hop_samples"_a)
      .def("push",
           [](LockedMelStream& self, const Floats& samples) {
             if (samples.ndim() != 1) throw py::value_error("samples must have one axis");
             const float* data = samples.data();
             const auto count = static_cast<std::size_t>(samples.size());
             return self.frames([&] { return self.stream.push(data, count); });
           })
      .def("finish",
           [](LockedMelStream& self) { return self.frames([&] { return self.stream.finish(); }); });

  // These calls are short copies, so they keep the GIL: giving it up in an audio callback would
  // mean waiting to get it back.
  py::class_<voxrt::RingBuffer>(m, "RingBuffer")
      .def(py::init<std::size_t>(), "capacity"_a)
      .def("write",
           [](voxrt::RingBuffer& self, const Floats& samples) {
             self.write(samples.data(), static_cast<std::size_t>(samples.size()));
           })
      .def("read",
           [](voxrt::RingBuffer& self, std::size_t limit) {
             const std::vector<float> samples = self.read(limit);
             return Floats(static_cast<py::ssize_t>(samples.size()), samples.data());
           })
      .def("take_dropped", &voxrt::RingBuffer::take_dropped)
      .def("__len__", &voxrt::RingBuffer::size);
}
