// voxrt's kernels as operators of ONNX Runtime, which finds RegisterCustomOps here.
// A bundle also defines them in the engine's own operators, which run where these are not.
#include "onnx_abi.h"

#ifdef _MSC_VER  // which lacks the kernels' vector types

extern "C" __declspec(dllexport) void* RegisterCustomOps(void*, const void*) { return nullptr; }

#else

#include <functional>
#include <iterator>
#include <numeric>
#include <vector>

#include "attend.h"
#include "int16_attention.h"
#include "projection.h"

namespace {

using namespace voxrt;
using Shape = std::vector<std::int64_t>;

const ort::Api* api;
const HeadKernel INT16_KERNEL = int16_kernel();
const std::vector<ProjectionKernel> PROJECTIONS = projection_kernels();

void check(ort::Status* status) {
  if (!status) return;
  api->call<ort::ReleaseStatus>(status);
  throw std::runtime_error("a call into ONNX Runtime failed");
}

template <class Body>
ort::Status* reporting(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api->call<ort::CreateStatus>(ort::FAIL, error.what());
  }
}

template <class Element>
struct Tensor {
  Element* data;
  Shape shape;
};

// One run of an operator.
struct Call {
  void* context;
  int setting;  // the attribute that the operator names as its SETTING

  // A rank of 0 allows any other.
  template <class Element>
  Tensor<Element> input(std::size_t index, std::size_t rank) const {
    void *value, *info;
    std::size_t found;
    check(api->call<ort::KernelContext_GetInput>(context, index, &value));
    check(api->call<ort::GetTensorTypeAndShape>(value, &info));
    check(api->call<ort::GetDimensionsCount>(info, &found));
    Shape shape(found);
    check(api->call<ort::GetDimensions>(info, shape.data(), found));
    api->call<ort::ReleaseTensorTypeAndShapeInfo>(info);
    const auto usable = [](std::int64_t size) { return 0 < size && size < 1 << 30; };
    require(rank ? found == rank : found > 0, "wrong shapes");
    require(std::all_of(shape.begin(), shape.end(), usable), "wrong shapes");
    return {data_of<Element>(value), shape};
  }

  template <class Element>
  Element* output(std::size_t index, const Shape& shape) const {
    void* value;
    check(api->call<ort::KernelContext_GetOutput>(context, index, shape.data(), shape.size(), &value));
    return data_of<Element>(value);
  }

  template <class Element>
  static Element* data_of(void* value) {
    void* data;
    check(api->call<ort::GetTensorMutableData>(value, &data));
    return static_cast<Element*>(data);
  }

  // Calls task(index) for each index below count, on the engine's threads.
  template <class Task>
  void operator()(std::size_t count, Task task) const {
    const auto one = [](void* of, std::size_t index) { (*static_cast<Task*>(of))(int(index)); };
    check(api->call<ort::KernelContext_ParallelFor>(context, one, count, 0, &task));
  }
};

// query [B, Q, W], keys and values [B, T, W], bias [1, T] -> [B, Q, W]
struct Int16Attention {
  static constexpr const char* NAME = "Int16Attention";
  static constexpr const char* SETTING = "heads";
  static constexpr int INPUTS[] = {ort::FLOAT, ort::FLOAT, ort::FLOAT, ort::FLOAT};
  static constexpr int OUTPUTS[] = {ort::FLOAT};

  static void run(const Call& call) {
    const int heads = call.setting;
    const auto query = call.input<float>(0, 3), keys = call.input<float>(1, 3);
    const auto values = call.input<float>(2, 3), bias = call.input<float>(3, 2);
    const std::int64_t rows = query.shape[0], tokens = query.shape[1], width = query.shape[2];
    const std::int64_t slots = keys.shape[1], size = width / heads;
    require(keys.shape == Shape{rows, slots, size * heads} && values.shape == keys.shape &&
                keys.shape[2] == width && bias.shape == Shape{1, slots} && size % HEAD_MULTIPLE == 0,
            "wrong shapes");
    float* out = call.output<float>(0, query.shape);
    call(rows * heads, [&](int index) {
      const std::size_t row = index / heads, first = index % heads * size, stride = width;
      const std::size_t own = row * tokens * width + first, held = row * slots * width + first;
      INT16_KERNEL({{query.data + own, stride}, {keys.data + held, stride},
                    {values.data + held, stride}, bias.data, int(tokens), int(slots), int(size),
                    out + own, stride});
    });
  }
};

// query [B, Q, W], keys and values [B, H, C, D], their steps [2 * W], bias [B, 1, 1, T], lengths [B]
// -> [B, Q, W], the same keys and values, weights [B, H, Q, T]
struct Int8MemoryAttention {
  static constexpr const char* NAME = "Int8MemoryAttention";
  static constexpr const char* SETTING = "heads";
  static constexpr int INPUTS[] = {ort::FLOAT, ort::INT8,  ort::INT8,
                                   ort::FLOAT, ort::FLOAT, ort::INT64};
  static constexpr int OUTPUTS[] = {ort::FLOAT, ort::INT8, ort::INT8, ort::FLOAT};

  static void run(const Call& call) {
    const int heads = call.setting;
    const auto query = call.input<float>(0, 3), steps = call.input<float>(3, 1);
    const auto keys = call.input<char>(1, 4), values = call.input<char>(2, 4);
    const auto biases = call.input<float>(4, 4);
    const auto lengths = call.input<std::int64_t>(5, 1);
    const int rows = query.shape[0], tokens = query.shape[1], width = query.shape[2];
    const int capacity = keys.shape[2], size = width / heads;
    require(keys.shape == Shape{rows, heads, capacity, size} && values.shape == keys.shape &&
                steps.shape[0] == 2 * width && lengths.shape[0] == rows,
            "wrong shapes");
    const Queries queries{query.data, rows, tokens, width, heads};
    const Cache cache{{keys.data, values.data}, heads, capacity, size, steps.data};
    const Bias bias(biases.data, biases.shape, queries, 1);
    attend_to_memory(call, queries, cache, bias, lengths.data, call.output<float>(0, query.shape),
                     call.output<float>(3, {rows, heads, tokens, bias.slots}));
    for (int part = 0; part < 2; ++part)  // voxrt binds each to its own input
      if (char* kept = call.output<char>(1 + part, keys.shape); kept != cache.data[part])
        std::copy_n(cache.data[part], std::size_t(rows) * capacity * width, kept);
  }
};

// x [..., K], and levels, scales and a bias [N] as projection.h has them -> [..., N]
struct BlockProjection {
  static constexpr const char* NAME = "BlockProjection";
  static constexpr const char* SETTING = "bits";
  static constexpr int INPUTS[] = {ort::FLOAT, ort::UINT8, ort::FLOAT, ort::FLOAT};
  static constexpr int OUTPUTS[] = {ort::FLOAT};

  static void run(const Call& call) {
    auto x = call.input<float>(0, 0);
    const auto levels = call.input<std::uint8_t>(1, 5);
    const auto scales = call.input<float>(2, 3), bias = call.input<float>(3, 1);
    const Weights weights{levels.data,          scales.data,          bias.data,
                          call.setting,         int(levels.shape[1]), int(levels.shape[2]),
                          int(x.shape.back()),  int(bias.shape[0])};
    const auto rows = std::accumulate(x.shape.begin(), x.shape.end() - 1, 1.0, std::multiplies());
    require((weights.bits == 4 || weights.bits == 8) && weights.words <= MOST_WORDS &&
                weights.blocks == (weights.inputs - 1) / weights.block() + 1 && rows < 1 << 30 &&
                levels.shape == Shape{weights.panels(), weights.blocks, weights.words, PANEL, 4} &&
                scales.shape == Shape{weights.panels(), weights.blocks, PANEL},
            "wrong shapes");
    x.shape.back() = weights.outputs;
    project(call, PROJECTIONS.back(), weights, x.data, int(rows), call.output<float>(0, x.shape));
  }
};

// The same, in one block. It has a name of its own because other operators stand in for it.
struct RowProjection : BlockProjection {
  static constexpr const char* NAME = "RowProjection";
};

template <class Own>
ort::Operator describe() {
  ort::Operator op;
  op.name = [](const void*) { return Own::NAME; };
  op.input_type = [](const void*, std::size_t index) { return Own::INPUTS[index]; };
  op.input_count = [](const void*) { return std::size(Own::INPUTS); };
  op.output_type = [](const void*, std::size_t index) { return Own::OUTPUTS[index]; };
  op.output_count = [](const void*) { return std::size(Own::OUTPUTS); };
  op.create = [](const void*, const void*, const void* info, void** kernel) {
    return reporting([&] {
      std::int64_t setting;
      check(api->call<ort::KernelInfoGetAttribute_int64>(info, Own::SETTING, &setting));
      require(0 < setting && setting < 1 << 16, "an attribute is out of range");
      *kernel = new int(setting);
    });
  };
  op.destroy = [](void* kernel) { delete static_cast<int*>(kernel); };
  op.compute = [](void* kernel, void* context) {
    return reporting([&] { Own::run({context, *static_cast<int*>(kernel)}); });
  };
  return op;
}

void* new_domain(const ort::ApiBase* base) {
  static const ort::Operator memory = describe<Int8MemoryAttention>();
  static const ort::Operator int16 = describe<Int16Attention>();
  static const ort::Operator projections[] = {describe<BlockProjection>(), describe<RowProjection>()};
  void* domain;
  api = base->get(ort::VERSION);
  check(api->call<ort::CreateCustomOpDomain>("voxrt", &domain));
  check(api->call<ort::CustomOpDomain_Add>(domain, &memory));
  if (INT16_KERNEL) check(api->call<ort::CustomOpDomain_Add>(domain, &int16));
  for (const ort::Operator& projection : projections)
    if (!PROJECTIONS.empty()) check(api->call<ort::CustomOpDomain_Add>(domain, &projection));
  return domain;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) ort::Status* RegisterCustomOps(
    void* options, const ort::ApiBase* base) {
  return reporting([&] {
    static void* const domain = new_domain(base);  // it must outlive every session
    check(api->call<ort::AddCustomOpDomain>(options, domain));
  });
}

#endif
