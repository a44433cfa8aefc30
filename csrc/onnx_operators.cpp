// voxrt's attention kernel as an operator of ONNX Runtime, which finds RegisterCustomOps here.
// A bundle also defines the operator in standard ones, which run wherever this is not registered.
#include <cstdint>
#include <exception>
#include <memory>
#include <stdexcept>
#include <vector>

#include "int16_attention.h"
#include "onnx_abi.h"

namespace {

using namespace voxrt;

const ort::Api* api;
const HeadKernel KERNEL = int16_kernel();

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

float* data_of(void* value) {
  void* data;
  check(api->call<ort::GetTensorMutableData>(value, &data));
  return static_cast<float*>(data);
}

struct Input {
  Input(void* context, std::size_t index) {
    void *value, *info;
    std::size_t rank;
    check(api->call<ort::KernelContext_GetInput>(context, index, &value));
    check(api->call<ort::GetTensorTypeAndShape>(value, &info));
    check(api->call<ort::GetDimensionsCount>(info, &rank));
    shape.resize(rank);
    check(api->call<ort::GetDimensions>(info, shape.data(), rank));
    api->call<ort::ReleaseTensorTypeAndShapeInfo>(info);
    data = data_of(value);
  }
  std::vector<std::int64_t> shape;
  const float* data;
};

// query [B, Q, W], keys and values [B, T, W], bias [1, T] -> [B, Q, W]
void attend(std::int64_t heads, void* context) {
  const Input query(context, 0), keys(context, 1), values(context, 2), bias(context, 3);
  if (query.shape.size() != 3 || keys.shape.size() != 3) throw std::runtime_error("wrong ranks");
  const std::int64_t rows = query.shape[0], tokens = query.shape[1], width = query.shape[2];
  const std::int64_t slots = keys.shape[1];
  if (keys.shape != std::vector{rows, slots, width} || values.shape != keys.shape ||
      bias.shape != std::vector<std::int64_t>{1, slots} || slots < 1 || heads < 1 ||
      heads > width || width % (heads * 8))
    throw std::runtime_error("wrong shapes");
  void* result;
  check(api->call<ort::KernelContext_GetOutput>(context, 0, query.shape.data(), 3, &result));
  float* out = data_of(result);
  auto task = [&](std::size_t index) {
    const std::size_t row = index / heads, size = width / heads, stride = width;
    const std::size_t own = row * tokens * width + index % heads * size;
    const std::size_t held = row * slots * width + index % heads * size;
    KERNEL({{query.data + own, stride}, {keys.data + held, stride}, {values.data + held, stride},
            bias.data, int(tokens), int(slots), int(size), out + own, stride});
  };
  const auto one = [](void* of, std::size_t index) { (*static_cast<decltype(task)*>(of))(index); };
  check(api->call<ort::KernelContext_ParallelFor>(context, one, rows * heads, 0, &task));
}

ort::Operator attention() {
  ort::Operator op;
  op.name = [](const void*) { return "Int16Attention"; };
  op.input_count = [](const void*) -> std::size_t { return 4; };
  op.create = [](const void*, const void*, const void* info, void** kernel) {
    return reporting([&] {
      auto heads = std::make_unique<std::int64_t>();
      check(api->call<ort::KernelInfoGetAttribute_int64>(info, "heads", heads.get()));
      *kernel = heads.release();
    });
  };
  op.destroy = [](void* kernel) { delete static_cast<std::int64_t*>(kernel); };
  op.compute = [](void* kernel, void* context) {
    return reporting([&] { attend(*static_cast<std::int64_t*>(kernel), context); });
  };
  return op;
}

void* new_domain(const ort::ApiBase* base) {
  static const ort::Operator op = attention();
  void* domain;
  api = base->get(ort::VERSION);
  check(api->call<ort::CreateCustomOpDomain>("voxrt", &domain));
  check(api->call<ort::CustomOpDomain_Add>(domain, &op));
  return domain;
}

}  // namespace

#ifdef _WIN32
#define VOXRT_EXPORT __declspec(dllexport)
#else
#define VOXRT_EXPORT __attribute__((visibility("default")))
#endif

extern "C" VOXRT_EXPORT ort::Status* RegisterCustomOps(void* options, const ort::ApiBase* base) {
  if (!KERNEL) return nullptr;
  return reporting([&] {
    static void* const domain = new_domain(base);  // it must outlive every session
    check(api->call<ort::AddCustomOpDomain>(options, domain));
  });
}
