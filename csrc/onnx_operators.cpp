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
#include "int8.h"

namespace {

using namespace voxrt;
using Shape = std::vector<std::int64_t>;

const ort::Api* api;
const std::vector<Int8Kernels> INT8_KERNELS = int8_kernels();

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

std::size_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::size_t(1), std::multiplies());
}

// One run of an operator.
struct Call {
  void* context;
  int setting;  // the attribute that the operator names as its SETTING

  // A rank of 0 allows any other.
  template <class Element>
  Tensor<Element> input(std::size_t index, std::size_t rank, int shortest = 1) const {
    void *value, *info;
    std::size_t found;
    check(api->call<ort::KernelContext_GetInput>(context, index, &value));
    check(api->call<ort::GetTensorTypeAndShape>(value, &info));
    check(api->call<ort::GetDimensionsCount>(info, &found));
    Shape shape(found);
    check(api->call<ort::GetDimensions>(info, shape.data(), found));
    api->call<ort::ReleaseTensorTypeAndShapeInfo>(info);
    const auto usable = [&](std::int64_t size) { return shortest <= size && size < 1 << 30; };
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

  // The output that holds a state's new value. voxrt binds it to the state's own memory.
  template <class Element>
  char* in_place(std::size_t index, const Tensor<Element>& state) const {
    Element* kept = output<Element>(index, state.shape);
    if (kept != state.data) std::copy_n(state.data, count_of(state.shape), kept);
    return reinterpret_cast<char*>(kept);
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

// qkv [B, T, 3 * W], fixed keys and values [1, G, W], bias [1, G + T] -> [B, T, W]
struct Int8Attention {
  static constexpr const char* NAME = "Int8Attention";
  static constexpr const char* SETTING = "heads";
  static constexpr int INPUTS[] = {ort::FLOAT, ort::FLOAT, ort::FLOAT, ort::FLOAT};
  static constexpr int OUTPUTS[] = {ort::FLOAT};

  static void run(const Call& call) {
    const auto qkv = call.input<float>(0, 3), keys = call.input<float>(1, 3, 0);
    const auto values = call.input<float>(2, 3, 0), bias = call.input<float>(3, 2);
    const int rows = qkv.shape[0], tokens = qkv.shape[1], stride = qkv.shape[2], fixed = keys.shape[1];
    require(keys.shape == Shape{1, fixed, stride / 3} && values.shape == keys.shape &&
                bias.shape == Shape{1, fixed + tokens},
            "wrong shapes");
    attend_in_int8(call, INT8_KERNELS.back().head, {qkv.data, rows, tokens, stride, call.setting},
                   {keys.data, values.data}, fixed, bias.data,
                   call.output<float>(0, {rows, tokens, stride / 3}));
  }
};

// Keys and values side by side [B, T, 2 * W], their steps [2 * W] -> each of them [B, H, T, D]
struct Int8Memory {
  static constexpr const char* NAME = "Int8Memory";
  static constexpr const char* SETTING = "heads";
  static constexpr int INPUTS[] = {ort::FLOAT, ort::FLOAT};
  static constexpr int OUTPUTS[] = {ort::INT8, ort::INT8};

  static void run(const Call& call) {
    const auto both = call.input<float>(0, 3), steps = call.input<float>(1, 1);
    const int heads = call.setting, rows = both.shape[0], slots = both.shape[1], width = both.shape[2];
    const Shape shape{rows, heads, slots, width / 2 / heads};
    require(steps.shape[0] == width, "wrong shapes");
    store_memory(call, {both.data, rows, slots, width, heads},
                 {{call.output<char>(0, shape), call.output<char>(1, shape)}, heads, slots,
                  int(shape[3]), steps.data});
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
    const Cache cache{{call.in_place(1, keys), call.in_place(2, values)}, heads, capacity, size, steps.data};
    const Bias bias(biases.data, biases.shape, queries, 1);
    attend_to_memory(call, queries, cache, bias, lengths.data, call.output<float>(0, query.shape),
                     call.output<float>(3, {rows, heads, tokens, bias.slots}));
  }
};

// qkv [B, Q, 3 * W], keys and values [B, H, C, D], slots [B, Q] -> [B, Q, W], new keys and values
struct CachedAttention {
  static constexpr const char* NAME = "CachedAttention";
  static constexpr const char* SETTING = "heads";
  static constexpr int INPUTS[] = {ort::FLOAT, ort::FLOAT, ort::FLOAT, ort::INT64};
  static constexpr int OUTPUTS[] = {ort::FLOAT, ort::FLOAT, ort::FLOAT};

  static void run(const Call& call) {
    const auto qkv = call.input<float>(0, 3), keys = call.input<float>(1, 4);
    const auto values = call.input<float>(2, 4);
    const auto slots = call.input<std::int64_t>(3, 2);
    const int heads = call.setting, rows = qkv.shape[0], tokens = qkv.shape[1];
    const int capacity = keys.shape[2], size = qkv.shape[2] / 3 / heads;
    require(keys.shape == Shape{rows, heads, capacity, size} && values.shape == keys.shape &&
                slots.shape == Shape{rows, tokens},
            "wrong shapes");
    const Cache cache{{call.in_place(1, keys), call.in_place(2, values)}, heads, capacity, size};
    attend_with_cache(call, {qkv.data, rows, tokens, int(qkv.shape[2]), heads}, nullptr, cache, {},
                      slots.data, call.output<float>(0, {rows, tokens, heads * size}));
  }
};

// x [..., K], then levels, scales, a bias [N], any sums and any GELU's scales, as projection.h has
// them -> [..., N]
void run_projection(const Call& call, Format format, bool gelu = false) {
  auto x = call.input<float>(0, 0);
  const auto levels = call.input<std::uint8_t>(1, 5);
  const auto scales = call.input<float>(2, 3), bias = call.input<float>(3, 1);
  const auto sums = format == PAIRED ? call.input<std::int32_t>(4, 3) : Tensor<std::int32_t>{};
  const auto active = gelu ? call.input<float>(5, 1) : Tensor<float>{};
  const int blocks = levels.shape[1], words = levels.shape[2], inputs = x.shape.back();
  const Weights weights{format, levels.data, scales.data, bias.data,          sums.data,
                        blocks, words,       inputs,      int(bias.shape[0]), active.data};
  const std::size_t rows = count_of(x.shape) / inputs;
  require(words <= MOST_WORDS && blocks == (inputs - 1) / weights.block() + 1 && rows < 1 << 30 &&
              levels.shape == Shape{weights.panels(), blocks, words, PANEL, 4} &&
              scales.shape == Shape{weights.panels(), blocks, PANEL} &&
              (format != PAIRED || sums.shape == scales.shape) && (!gelu || active.shape[0] == inputs),
          "wrong shapes");
  x.shape.back() = weights.outputs;
  project(call, INT8_KERNELS.back().projection, weights, x.data, int(rows),
          call.output<float>(0, x.shape));
}

struct BlockProjection {
  static constexpr const char* NAME = "BlockProjection";
  static constexpr const char* SETTING = "bits";
  static constexpr int INPUTS[] = {ort::FLOAT, ort::UINT8, ort::FLOAT, ort::FLOAT};
  static constexpr int OUTPUTS[] = {ort::FLOAT};

  static void run(const Call& call) { run_projection(call, call.setting == 4 ? NIBBLES : BYTES); }
};

struct RowProjection : BlockProjection {
  static constexpr const char* NAME = "RowProjection";
  static constexpr int INPUTS[] = {ort::FLOAT, ort::INT8, ort::FLOAT, ort::FLOAT, ort::INT32};

  static void run(const Call& call) { run_projection(call, PAIRED); }
};

// For many rows, which may share one step where the engine's own operator stands in.
struct TensorProjection : RowProjection {
  static constexpr const char* NAME = "TensorProjection";
};

struct GeluTensorProjection : BlockProjection {
  static constexpr const char* NAME = "GeluTensorProjection";
  static constexpr int INPUTS[] = {ort::FLOAT, ort::INT8, ort::FLOAT, ort::FLOAT, ort::INT32, ort::FLOAT};

  static void run(const Call& call) { run_projection(call, PAIRED, true); }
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

template <class Own>
void add(void* domain) {
  static const ort::Operator op = describe<Own>();
  check(api->call<ort::CustomOpDomain_Add>(domain, &op));
}

void* new_domain(const ort::ApiBase* base) {
  void* domain;
  api = base->get(ort::VERSION);
  check(api->call<ort::CreateCustomOpDomain>("voxrt", &domain));
  add<CachedAttention>(domain);
  add<Int8MemoryAttention>(domain);
  add<Int8Memory>(domain);
  if (INT8_KERNELS.empty()) return domain;
  add<Int8Attention>(domain);
  add<BlockProjection>(domain);
  add<RowProjection>(domain);
  if (has_matrix_unit()) return domain;
  add<TensorProjection>(domain);
  add<GeluTensorProjection>(domain);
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
