// Adds up the time of each operator, from ExecuTorch's profiling events.
#pragma once

#include <executorch/runtime/core/event_tracer.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace voxrt {

namespace et = executorch::runtime;

class OpTimes final : public et::EventTracer {
 public:
  using Totals = std::map<std::string, std::pair<long, double>>;  // calls and milliseconds

  Totals take() { return std::exchange(totals_, {}); }

  et::EventTracerEntry start_profiling(const char* name, et::ChainID, et::DebugHandle) override {
    et::EventTracerEntry entry{};
    entry.event_id = reinterpret_cast<std::intptr_t>(name);  // always a literal
    entry.start_time = et::pal_current_ticks();
    return entry;
  }

  // Other events enclose these, and would count their time twice.
  void end_profiling(et::EventTracerEntry entry) override {
    constexpr std::string_view prefix = "native_call_";
    const std::string_view name = reinterpret_cast<const char*>(entry.event_id);
    if (name.substr(0, prefix.size()) == prefix)
      add(name.substr(prefix.size(), name.find('.') - prefix.size()), entry.start_time,
          et::pal_current_ticks());
  }

  // XNNPACK numbers the operators of a kind, as "Add (ND) #2".
  void log_profiling_delegate(const char* name, et::DelegateDebugIntId, et_timestamp_t start,
                              et_timestamp_t end, const void*, size_t) override {
    const std::string_view text = name ? name : "delegate";
    add(text.substr(0, text.find(" #")), start, end);
  }

  void create_event_block(const char*) override {}
  et::EventTracerEntry start_profiling_delegate(const char*, et::DelegateDebugIntId) override {
    return {};
  }
  void end_profiling_delegate(et::EventTracerEntry, const void*, size_t) override {}
  void track_allocation(et::AllocatorID, size_t) override {}
  et::AllocatorID track_allocator(const char*) override { return 0; }
  et::Result<bool> log_evalue(const et::EValue&, et::LoggedEValueType) override { return false; }
  void set_delegation_intermediate_output_filter(et::EventTracerFilterBase*) override {}
#define VOXRT_IGNORED(Value)                                                                 \
  et::Result<bool> log_intermediate_output_delegate(const char*, et::DelegateDebugIntId, Value) \
      override {                                                                             \
    return false;                                                                            \
  }
  VOXRT_IGNORED(const executorch::aten::Tensor&)
  VOXRT_IGNORED(const et::ArrayRef<executorch::aten::Tensor>)
  VOXRT_IGNORED(const int&)
  VOXRT_IGNORED(const bool&)
  VOXRT_IGNORED(const double&)

 private:
  void add(std::string_view name, et_timestamp_t start, et_timestamp_t end) {
    const et_tick_ratio_t to_ns = et::pal_ticks_to_ns_multiplier();
    auto& [calls, total_ms] = totals_[std::string(name)];
    calls += 1;
    total_ms += double(end - start) * to_ns.numerator / to_ns.denominator / 1e6;
  }

  Totals totals_;
};

}  // namespace voxrt
