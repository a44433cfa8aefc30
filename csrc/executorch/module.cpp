// Python bindings: voxrt._executorch. Types are in runtime/voxrt/_executorch.pyi.
#include <executorch/extension/module/module.h>
#include <executorch/runtime/platform/runtime.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <mutex>
#include <numeric>

#include "kernels.h"
#include "op_times.h"

namespace py = pybind11;
namespace et = executorch::runtime;
using namespace py::literals;
using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::aten::TensorImpl;
using executorch::extension::Module;

namespace {

// Programs take turns: they share one thread pool, and XNNPACK's workspace.
std::mutex engine;

// ExecuTorch returns bare error codes, and prints the cause. The first one is kept instead.
thread_local std::string cause;

void keep_cause(et_timestamp_t, et_pal_log_level_t level, const char*, const char*, size_t,
                const char* message, size_t length) {
  if (level == kFatal) std::fprintf(stderr, "ExecuTorch: %s\n", message);  // its last words
  if (level == kError && cause.empty()) cause.assign(message, length);
}

void check(et::Error error) {
  const std::string logged = std::exchange(cause, "");
  if (error != et::Error::Ok)
    throw std::runtime_error(logged.empty() ? et::to_string(error) : logged);
}

template <class Value>
Value checked(et::Result<Value> result) {
  check(result.error());
  return std::move(*result);
}

// Memory is planned for the longest input. A page of this costs nothing until it is written.
struct Mapping {
  explicit Mapping(std::size_t bytes) : size(bytes + 64) {  // XNNPACK reads a little past the end
    data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data, size); }

  std::size_t size;
  void* data;
};

constexpr std::pair<ScalarType, const char*> TYPES[] = {{ScalarType::Float, "float32"},
                                                        {ScalarType::Long, "int64"},
                                                        {ScalarType::Int, "int32"},
                                                        {ScalarType::Char, "int8"},
                                                        {ScalarType::Bool, "bool"}};

py::dtype numpy_type(ScalarType type) {
  for (const auto& [own, name] : TYPES)
    if (own == type) return py::dtype(name);
  throw std::runtime_error(std::string("an output has the type ") + et::toString(type));
}

// What a tensor needs of an array, which can be read without the GIL.
struct View {
  explicit View(const py::array& array)
      : data(const_cast<void*>(array.data())), sizes(array.shape(), array.shape() + array.ndim()) {
    if (!(array.flags() & py::array::c_style)) throw std::runtime_error("an array is not contiguous");
    const char kind = array.dtype().kind();
    for (const auto& [own, name] : TYPES)
      if (name[0] == kind && py::ssize_t(et::elementSize(own)) == array.itemsize()) type = own;
    if (type == ScalarType::Undefined) throw std::runtime_error("an array has an unknown type");
  }

  void* data;
  std::vector<executorch::aten::SizesType> sizes;
  ScalarType type = ScalarType::Undefined;
};

// One method of a program. Its state buffers have no memory of their own: each run is given some.
class Method {
 public:
  Method(const std::string& path, const std::vector<std::string>& data_paths,
         const std::string& name, const std::vector<std::string>& state, std::size_t threads,
         bool time_ops)
      : threads_(threads) {
    const py::gil_scoped_release released;
    const std::lock_guard<std::mutex> held(engine);
    module_ = std::make_unique<Module>(path, data_paths, Module::LoadMode::Mmap);
    check(module_->load(et::Program::Verification::InternalConsistency));
    const et::MethodMeta meta = checked(module_->method_meta(name));
    for (std::size_t i = 0; i < meta.num_memory_planned_buffers(); ++i) {
      const auto& arena = arenas_.emplace_back(
          std::make_unique<Mapping>(checked(meta.memory_planned_buffer_size(i))));
      spans_.emplace_back(static_cast<std::uint8_t*>(arena->data), arena->size);
    }
    planned_.emplace(et::Span<et::Span<std::uint8_t>>(spans_.data(), spans_.size()));
    voxrt::use_threads(threads_);
    check(module_->load_method(name, &*planned_, time_ops ? &op_times_ : nullptr));
    // The one way to a method's named buffers.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    method_ = checked(module_->method(name));
    for (const std::string& buffer : state) state_.push_back(checked(method_->get_attribute(buffer)));
    for (std::size_t i = 0; i < meta.num_outputs(); ++i) {
      const et::TensorInfo info = checked(meta.output_tensor_meta(i));
      outputs_.push_back({info.nbytes(), info.is_memory_planned(), {}});
    }
  }

  ~Method() {
    const std::lock_guard<std::mutex> held(engine);
    module_.reset();
  }

  std::vector<py::array> run(const std::vector<py::array>& inputs,
                             const std::vector<py::array>& state) {
    std::vector<View> in(inputs.begin(), inputs.end()), bound(state.begin(), state.end());
    std::vector<Result> results;
    {
      const py::gil_scoped_release released;
      const std::lock_guard<std::mutex> held(engine);
      bind(bound);
      results = execute(in);
    }
    std::vector<py::array> arrays;
    for (Result& result : results) {
      void* data = result.memory->data;
      const py::capsule owner(new Shared(std::move(result.memory)),
                              [](void* held) { delete static_cast<Shared*>(held); });
      arrays.emplace_back(numpy_type(result.type), result.shape, data, owner);
    }
    return arrays;
  }

  voxrt::OpTimes::Totals op_times() {
    const py::gil_scoped_release released;
    const std::lock_guard<std::mutex> held(engine);
    return op_times_.take();
  }

 private:
  using Shared = std::shared_ptr<Mapping>;

  struct Result {
    Shared memory;
    ScalarType type;
    std::vector<py::ssize_t> shape;
  };

  // Results are written straight into the memory that NumPy gets, and which is used again once
  // NumPy has let go of it. There are two, since a caller often still holds the last result.
  struct Output {
    std::size_t longest_bytes;
    bool planned;
    Shared recent[2];

    Shared memory() {
      std::swap(recent[0], recent[1]);
      if (recent[0].use_count() != 1) recent[0] = std::make_shared<Mapping>(longest_bytes);
      return recent[0];
    }
  };

  void bind(const std::vector<View>& state) {
    if (state.size() != state_.size()) throw std::runtime_error("the wrong number of states");
    voxrt::bound_rows = SIZE_MAX;
    for (std::size_t i = 0; i < state.size(); ++i) {
      const auto& given = state[i].sizes;
      const auto row = state_[i].sizes();
      if (state[i].type != state_[i].scalar_type() || given.empty() ||
          !std::equal(given.begin() + 1, given.end(), row.begin() + 1, row.end()))
        throw std::runtime_error("a state has the wrong type or shape");
      state_[i].unsafeGetTensorImpl()->set_data(state[i].data);
      voxrt::bound_rows = std::min<std::size_t>(voxrt::bound_rows, given[0]);
    }
  }

  std::vector<Result> execute(std::vector<View>& inputs) {
    if (inputs.size() != method_->inputs_size()) throw std::runtime_error("the wrong number of inputs");
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      View& view = inputs[i];
      std::vector<executorch::aten::DimOrderType> order(view.sizes.size());
      std::iota(order.begin(), order.end(), 0);
      TensorImpl tensor(view.type, view.sizes.size(), view.sizes.data(), view.data, order.data());
      check(method_->set_input(Tensor(&tensor), i));
    }
    std::vector<Result> results(outputs_.size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Mapping& memory = *(results[i].memory = outputs_[i].memory());
      if (!outputs_[i].planned) check(method_->set_output_data_ptr(memory.data, memory.size, i));
    }
    voxrt::use_threads(threads_);
    check(method_->execute());
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Tensor& tensor = method_->get_output(i).toTensor();
      if (tensor.const_data_ptr() != results[i].memory->data)  // a constant, or a view
        std::memcpy(results[i].memory->data, tensor.const_data_ptr(), tensor.nbytes());
      results[i].type = tensor.scalar_type();
      results[i].shape.assign(tensor.sizes().begin(), tensor.sizes().end());
    }
    return results;
  }

  std::size_t threads_;
  voxrt::OpTimes op_times_;
  std::vector<std::unique_ptr<Mapping>> arenas_;
  std::vector<et::Span<std::uint8_t>> spans_;
  std::optional<et::HierarchicalAllocator> planned_;
  std::unique_ptr<Module> module_;
  et::Method* method_;
  std::vector<Tensor> state_;
  std::vector<Output> outputs_;
};

}  // namespace

PYBIND11_MODULE(_executorch, m) {
  et::register_pal(et::PalImpl::create(keep_cause, __FILE__));
  et::runtime_init();
  voxrt::register_kernels();
  py::class_<Method>(m, "Method")
      .def(py::init<const std::string&, const std::vector<std::string>&, const std::string&,
                    const std::vector<std::string>&, std::size_t, bool>(),
           "path"_a, "data_paths"_a, "name"_a, "state"_a, "threads"_a, "time_ops"_a)
      .def("run", &Method::run, "inputs"_a, "state"_a)
      .def("op_times", &Method::op_times);
}
