#include "kernels.h"

#include <executorch/runtime/core/event_tracer_hooks.h>
#include <executorch/runtime/kernel/kernel_includes.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <cmath>
#include <memory>
#include <stdexcept>

#include "../attend.h"
#include "../int8.h"

// The wheel exports its thread pool, but ships no header for it.
struct pthreadpool;
extern "C" void pthreadpool_parallelize_1d(pthreadpool*, void (*)(void*, std::size_t), void*,
                                           std::size_t, std::uint32_t);
extern "C" std::size_t pthreadpool_set_threads_count(pthreadpool*, std::size_t);
namespace executorch::extension::threadpool {
pthreadpool* get_pthreadpool();
}

namespace voxrt {

thread_local std::size_t bound_rows = 0;

void use_threads(std::size_t count) {
  static std::size_t current = 0;
  if (count != current)
    pthreadpool_set_threads_count(executorch::extension::threadpool::get_pthreadpool(), count);
  current = count;
}

namespace {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using Arguments = et::Span<et::EValue*>;
using Shape = std::initializer_list<executorch::aten::SizesType>;

const std::vector<Int8Kernels> INT8_KERNELS = int8_kernels();

constexpr auto in_parallel = [](std::size_t count, auto task) {
  pthreadpool_parallelize_1d(
      executorch::extension::threadpool::get_pthreadpool(),
      [](void* context, std::size_t index) { (*static_cast<decltype(task)*>(context))(int(index)); },
      &task, count, 0);
};

// An optional float argument, which must hold `count` values.
const float* floats(const et::EValue* value, ssize_t count) {
  if (value->isNone()) return nullptr;
  const Tensor& tensor = value->toTensor();
  require(tensor.scalar_type() == ScalarType::Float && tensor.numel() == count, "wrong shape");
  return tensor.const_data_ptr<float>();
}

float* output(et::EValue* value, Shape shape) {
  Tensor& tensor = value->toTensor();
  require(et::resize_tensor(tensor, {shape.begin(), shape.size()}) == et::Error::Ok, "too long");
  return tensor.mutable_data_ptr<float>();
}

Cache bound_cache(et::EValue* keys, et::EValue* values, int rows, const et::EValue* steps) {
  const Tensor &k = keys->toTensor(), &v = values->toTensor();
  require(std::size_t(rows) <= bound_rows && k.const_data_ptr() && v.const_data_ptr(),
          "state is not bound for every row");
  require(k.scalar_type() == (steps->isNone() ? ScalarType::Float : ScalarType::Char),
          "state of the wrong type");
  return {{static_cast<char*>(k.mutable_data_ptr()), static_cast<char*>(v.mutable_data_ptr())},
          int(k.size(1)), int(k.size(2)), int(k.size(3)), floats(steps, 2 * k.size(1) * k.size(3))};
}

Bias bias_of(const et::EValue* value, const Queries& queries, int slots) {
  if (value->isNone()) return {};
  const Tensor& tensor = value->toTensor();
  return {floats(value, tensor.numel()), tensor.sizes(), queries, slots};
}

Queries queries_of(const et::EValue* value, int heads) {
  const Tensor& x = value->toTensor();
  require(x.dim() == 3 && x.numel() > 0 && heads > 0, "wrong shape");
  return {floats(value, x.numel()), int(x.size(0)), int(x.size(1)), int(x.size(2)), heads};
}

// qkv, heads, causal, fixed_keys?, fixed_values?, rotation?, bias?, int8 -> out
void attention(Arguments a) {
  const Queries qkv = queries_of(a[0], int(a[1]->toInt()));
  const bool causal = a[2]->toBool();
  const int width = qkv.stride / 3, size = width / qkv.heads;
  const int fixed = a[3]->isNone() ? 0 : int(a[3]->toTensor().numel() / width);
  const int slots = fixed + qkv.tokens;
  const float* const fixed_parts[] = {floats(a[3], fixed * width), floats(a[4], fixed * width)};
  const Bias bias = bias_of(a[6], qkv, slots);
  float* out = output(a[8], {qkv.rows, qkv.tokens, width});
  if (a[7]->toBool() && !INT8_KERNELS.empty())
    return attend_in_int8(in_parallel, INT8_KERNELS.back().head, qkv, fixed_parts, fixed, bias.data, out);
  // Each head's keys lie far apart in qkv, and are read many times, so they are gathered first.
  const std::size_t count = std::size_t(qkv.rows) * slots * width;
  const std::unique_ptr<float[]> gathered(new float[2 * count]);
  const Cache cache{{reinterpret_cast<char*>(&gathered[0]), reinterpret_cast<char*>(&gathered[count])},
                    qkv.heads, slots, size};
  for (int part = 0; part < 2; ++part)
    for (int row = 0; row < qkv.rows; ++row) {
      const float* from = fixed_parts[part];
      for (int slot = 0; slot < fixed; ++slot)
        for (int head = 0; head < qkv.heads; ++head, from += size)
          std::copy_n(from, size, cache.slot(part, row, head, slot));
    }
  const float* rotation = floats(a[5], ssize_t(qkv.rows) * qkv.tokens * size);
  const Queries queries = append(in_parallel, qkv, rotation, cache, [&](int) { return fixed; }, out);
  attend(in_parallel, queries, cache, bias,
         [&](int, int token) { return causal ? fixed + token + 1 : slots; }, out);
}

const std::int64_t* integers(const et::EValue* value, ssize_t count) {
  const Tensor& tensor = value->toTensor();
  require(tensor.scalar_type() == ScalarType::Long && tensor.numel() == count, "wrong shape");
  return tensor.const_data_ptr<std::int64_t>();
}

// qkv, heads, keys, values, slots, rotation?, bias? -> out
void cached_attention(Arguments a) {
  const Queries qkv = queries_of(a[0], int(a[1]->toInt()));
  const et::EValue none;
  const Cache cache = bound_cache(a[2], a[3], qkv.rows, &none);
  float* out = output(a[7], {qkv.rows, qkv.tokens, qkv.heads * cache.size});
  attend_with_cache(in_parallel, qkv, floats(a[5], ssize_t(qkv.rows) * qkv.tokens * cache.size), cache,
                    bias_of(a[6], qkv, 1), integers(a[4], qkv.rows * qkv.tokens), out);
}

// projected, keys, values, steps? -> nothing
void store(Arguments a) {
  const Queries source = queries_of(a[0], 1);
  store_memory(in_parallel, source, bound_cache(a[1], a[2], source.rows, a[3]));
}

// query, keys, values, steps?, bias, lengths -> out, weights
void memory_attention(Arguments a) {
  const Queries query = queries_of(a[0], int(a[1]->toTensor().size(1)));
  const Cache cache = bound_cache(a[1], a[2], query.rows, a[3]);
  const Bias bias = bias_of(a[4], query, 1);
  attend_to_memory(in_parallel, query, cache, bias, integers(a[5], query.rows),
                   output(a[6], {query.rows, query.tokens, query.stride}),
                   output(a[7], {query.rows, query.heads, query.tokens, bias.slots}));
}

// Calls task(from, to) for each row of x and of `out`, whose rows have `width` values.
template <class Task>
void by_rows(const et::EValue* x, et::EValue* out, int width, Task task) {
  const Queries source = queries_of(x, 1);
  float* result = output(out, {source.rows, source.tokens, width});
  const int count = source.rows * source.tokens, batch = 16;
  in_parallel((count + batch - 1) / batch, [&](int part) {
    for (int index = part * batch; index < std::min(count, (part + 1) * batch); ++index)
      task(source.at(0, index), result + std::size_t(index) * width);
  });
}

// x, weight, epsilon -> out
void rms_norm(Arguments a) {
  const int width = queries_of(a[0], 1).stride;
  const float *weight = floats(a[1], width), epsilon = float(a[2]->toDouble());
  by_rows(a[0], a[3], width, [&](const float* from, float* to) {
    KERNELS.rms_norm(from, weight, width, epsilon, to);
  });
}

// x -> out
void gate(Arguments a) {
  const int width = queries_of(a[0], 1).stride / 2;
  by_rows(a[0], a[1], width, [&](const float* from, float* to) { KERNELS.gate(from, width, to); });
}

// x [rows, heads, T, 2 * T + 1] -> out [rows, heads, T, T]
void by_position(Arguments a) {
  const Tensor& x = a[0]->toTensor();
  require(x.dim() == 4 && x.size(3) == 2 * x.size(2) + 1, "wrong shape");
  const int count = int(x.size(2));
  const float* from = floats(a[0], x.numel());
  float* to = output(a[1], {int(x.size(0)), int(x.size(1)), count, count});
  for (ssize_t line = 0; line < x.numel() / x.size(3); ++line)
    std::copy_n(from + line * x.size(3) + count - line % count, count, to + line * count);
}

void run(et::KernelRuntimeContext& context, const char* name, void (*body)(Arguments),
         Arguments arguments) {
  const et::internal::EventTracerProfileOpScope timed(context.internal_event_tracer(), name);
  try {
    body(arguments);
  } catch (const std::exception& error) {  // ExecuTorch itself is built without exceptions
    ET_LOG(Error, "%s: %s", name, error.what());
    context.fail(et::Error::InvalidArgument);
  }
}

}  // namespace

#define VOXRT_KERNEL(body)                                                          \
  et::Kernel("voxrt::" #body ".out", [](et::KernelRuntimeContext& c, Arguments a) { \
    run(c, "native_call_" #body, body, a);                                          \
  })

void register_kernels() {
  static const et::Kernel kernels[] = {VOXRT_KERNEL(attention), VOXRT_KERNEL(cached_attention),
                                       VOXRT_KERNEL(store), VOXRT_KERNEL(memory_attention),
                                       VOXRT_KERNEL(rms_norm), VOXRT_KERNEL(gate),
                                       VOXRT_KERNEL(by_position)};
  static const et::Error registered = et::register_kernels(kernels);
  require(registered == et::Error::Ok, "voxrt's operators could not be registered");
}

}  // namespace voxrt
