// voxrt's own operators. exporters/voxrt_exporters/targets/executorch_layers.py declares them.
#pragma once

#include <cstddef>

namespace voxrt {

void register_kernels();

// Run on this many of ExecuTorch's threads. It has one pool for the whole process.
void use_threads(std::size_t count);

// A program declares each state buffer for one row. This many are bound behind it.
extern thread_local std::size_t bound_rows;

}  // namespace voxrt
