// As much of ONNX Runtime's C interface as voxrt's operators need, since its wheel has no headers.
// Its tables of functions only ever grow, so each function keeps the place that it has here.
#pragma once

#include <cstddef>
#include <cstdint>

namespace voxrt::ort {

constexpr std::uint32_t VERSION = 17;  // the first with KernelContext_ParallelFor
constexpr int FAIL = 1;
constexpr int FLOAT = 1, UINT8 = 2, INT8 = 3, INT32 = 6, INT64 = 7;
struct Status;  // null for success

template <int Place, class Signature>
struct Function {
  static constexpr int place = Place;
  using Pointer = Signature*;
};

using std::int64_t, std::size_t;
using CreateStatus = Function<0, Status*(int, const char*)>;
using CreateCustomOpDomain = Function<26, Status*(const char*, void**)>;
using CustomOpDomain_Add = Function<27, Status*(void*, const void*)>;
using AddCustomOpDomain = Function<28, Status*(void*, void*)>;
using GetTensorMutableData = Function<51, Status*(void*, void**)>;
using GetDimensionsCount = Function<61, Status*(const void*, size_t*)>;
using GetDimensions = Function<62, Status*(const void*, int64_t*, size_t)>;
using GetTensorTypeAndShape = Function<65, Status*(const void*, void**)>;
using KernelInfoGetAttribute_int64 = Function<86, Status*(const void*, const char*, int64_t*)>;
using KernelContext_GetInput = Function<90, Status*(const void*, size_t, void**)>;
using KernelContext_GetOutput = Function<91, Status*(void*, size_t, const int64_t*, size_t, void**)>;
using ReleaseStatus = Function<93, void(Status*)>;
using ReleaseTensorTypeAndShapeInfo = Function<99, void(void*)>;
using KernelContext_ParallelFor =
    Function<274, Status*(const void*, void (*)(void*, size_t), size_t, size_t, void*)>;

// OrtApi
struct Api {
  template <class Wanted, class... Arguments>
  auto call(Arguments... arguments) const {
    return reinterpret_cast<typename Wanted::Pointer>(table[Wanted::place])(arguments...);
  }
  void (*table[KernelContext_ParallelFor::place + 1])();
};

// OrtApiBase
struct ApiBase {
  const Api* (*get)(std::uint32_t version);
};

// OrtCustomOp, for the CPU, with no optional inputs or outputs.
struct Operator {
  using ByIndex = int (*)(const void* op, size_t);
  using Property = int (*)(const void* op);
  static int zero(const void*, size_t) { return 0; }
  static int one(const void*) { return 1; }

  std::uint32_t version = VERSION;
  void* create_without_status = nullptr;
  const char* (*name)(const void* op);
  const char* (*provider)(const void* op) = [](const void*) -> const char* { return nullptr; };
  ByIndex input_type;
  size_t (*input_count)(const void* op);
  ByIndex output_type;
  size_t (*output_count)(const void* op);
  void* compute_without_status = nullptr;
  void (*destroy)(void* kernel);
  ByIndex input_optional = zero, output_optional = zero, input_memory = zero;
  Property variadic_settings[4] = {one, one, one, one};
  Status* (*create)(const void* op, const void* api, const void* info, void** kernel);
  Status* (*compute)(void* kernel, void* context);
  void* infer_shapes = nullptr;
  Property first_opset = one, last_opset = one;
};

}  // namespace voxrt::ort
