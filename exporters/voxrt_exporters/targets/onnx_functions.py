"""What the operators of csrc/onnx_operators.cpp mean, as ONNX functions. An engine that does not
have the operators runs these, so a bundle's graphs need nothing but ONNX Runtime."""

import onnx
import onnx_ir as ir

OPSET = 23  # the first with Attention
SOFTMAX_OUTPUT = 2  # GroupQueryAttention's qk_output
_INT8_ACTIVATIONS = 4  # MatMulNBits' accuracy_level

_INT8_ATTENTION = f"""
<domain: "voxrt", opset_import: ["": {OPSET}]>
Int8Attention <heads> (qkv, fixed_keys, fixed_values, bias) => (mixed) {{
    query, own_keys, own_values = Split <axis = 2, num_outputs = 3> (qkv)
    rows = Shape <end = 1> (qkv)
    ones = Constant <value_ints = [1, 1]> ()
    times = Concat <axis = 0> (rows, ones)
    first_keys = Tile (fixed_keys, times)
    first_values = Tile (fixed_values, times)
    keys = Concat <axis = 1> (first_keys, own_keys)
    values = Concat <axis = 1> (first_values, own_values)
    tokens = Shape <start = 1, end = 2> (query)
    slots = Shape <start = 1> (bias)
    shape = Concat <axis = 0> (tokens, slots)
    mask = Expand (bias, shape)
    mixed = Attention <q_num_heads: int = @heads, kv_num_heads: int = @heads> (
        query, keys, values, mask
    )
}}"""

_INT8_MEMORY = f"""
<domain: "voxrt", opset_import: ["": {OPSET}]>
Int8Memory <heads, shape> (both, steps) => (keys, values) {{
    one = Constant <value_float = 1.0> ()
    zero = Constant <value = int8 {{0}}> ()
    shape = Constant <value_ints: ints = @shape> ()
    scaled = Div (both, steps)
    levels = QuantizeLinear (scaled, one, zero)
    by_slot = Reshape (levels, shape)
    by_head = Transpose <perm = [0, 2, 1, 3]> (by_slot)
    keys, values = Split <axis = 1, num_outputs = 2> (by_head)
}}"""

_INT8_MEMORY_ATTENTION = f"""
<domain: "voxrt", opset_import: ["": {OPSET}, "com.microsoft": 1]>
Int8MemoryAttention <heads> (query, keys, values, steps, bias, lengths)
    => (mixed, same_keys, same_values, weights) {{
    zero = Constant <value = int64[1] {{0}}> ()
    one = Constant <value = int64[1] {{1}}> ()
    two = Constant <value = int64[1] {{2}}> ()
    nothing_new = Slice (query, zero, zero, one)
    counts = Cast <to = 6> (lengths)
    unit = Constant <value = int32 {{1}}> ()
    last = Sub (counts, unit)
    longest = ReduceMax <keepdims = 0> (counts)
    heads = Shape <start = 1, end = 2> (keys)
    size = Shape <start = 3> (keys)
    steps_shape = Concat <axis = 0> (two, heads, one, size)
    both_steps = Reshape (steps, steps_shape)
    key_steps, value_steps = Split <num_outputs = 2> (both_steps)
    tokens = Shape <start = 1, end = 2> (query)
    mask_shape = Concat <axis = 0> (tokens, one)
    mask = Expand (bias, mask_shape)
    mixed, same_keys, same_values, weights = com.microsoft.GroupQueryAttention <
        num_heads: int = @heads, kv_num_heads: int = @heads, causal = 0,
        qk_output = {SOFTMAX_OUTPUT}, kv_cache_bit_width = 8,
        k_quant_type = "PER_CHANNEL", v_quant_type = "PER_CHANNEL"
    > (
        query, nothing_new, nothing_new, keys, values, last, longest,
        "", "", "", mask, "", key_steps, value_steps
    )
}}"""

_CACHED_ATTENTION = f"""
<domain: "voxrt", opset_import: ["": {OPSET}, "com.microsoft": 1]>
CachedAttention <heads> (qkv, keys, values, slots) => (mixed, new_keys, new_values) {{
    end = Constant <value_int = -1> ()
    wide_last = Gather <axis = 1> (slots, end)
    last = Cast <to = 6> (wide_last)
    unit = Constant <value = int32 {{1}}> ()
    counts = Add (last, unit)
    longest = ReduceMax <keepdims = 0> (counts)
    mixed, new_keys, new_values = com.microsoft.GroupQueryAttention <
        num_heads: int = @heads, kv_num_heads: int = @heads
    > (qkv, "", "", keys, values, last, longest)
}}"""

# The engine works these out once, as it loads.
_PAIRED_WEIGHTS = """
    corner = Constant <value_ints = [0, 0]> ()
    shape = Constant <value_ints: ints = @shape> ()
    by_input = Transpose <perm = [1, 2, 4, 0, 3]> (panels)
    padded = Flatten <axis = 3> (by_input)
    levels = Slice (padded, corner, shape)
    last = Constant <value_ints = [-1]> ()
    start = Constant <value_ints = [0]> ()
    outputs = Shape (bias)
    padded_scales = Reshape (panel_scales, last)
    scales = Slice (padded_scales, start, outputs)"""

_TENSOR_PROJECTION = f"""
<domain: "voxrt", opset_import: ["": {OPSET}, "com.microsoft": 1]>
TensorProjection <bits, shape> (x, panels, panel_scales, bias, sums) => (projected) {{
    {_PAIRED_WEIGHTS}
    projected = com.microsoft.DynamicQuantizeMatMul (x, levels, scales, "", bias)
}}"""

_GELU_TENSOR_PROJECTION = f"""
<domain: "voxrt", opset_import: ["": {OPSET}, "com.microsoft": 1]>
GeluTensorProjection <bits, shape> (x, panels, panel_scales, bias, sums, times) => (projected) {{
    {_PAIRED_WEIGHTS}
    active = Gelu (x)
    scaled = Mul (active, times)
    projected = com.microsoft.DynamicQuantizeMatMul (scaled, levels, scales, "", bias)
}}"""

_ROW_PROJECTION = f"""
<domain: "voxrt", opset_import: ["": {OPSET}, "com.microsoft": 1]>
RowProjection <bits, shape> (x, panels, panel_scales, bias, sums) => (projected) {{
    {_PAIRED_WEIGHTS}
    step = Constant <value_float = {1 / 127}> ()
    zero = Constant <value = uint8 {{128}}> ()
    magnitude = Abs (x)
    peak = ReduceMax (magnitude, last)
    # A row of zeros gives NaN here, which rounds to some integer and is multiplied by zero.
    share = Div (x, peak)
    rounded = QuantizeLinear (share, step, zero)
    product = com.microsoft.MatMulIntegerToFloat (rounded, levels, step, scales, zero)
    scaled = Mul (product, peak)
    projected = Add (scaled, bias)
}}"""

_BLOCK_PROJECTION = f"""
<domain: "voxrt", opset_import: ["": {OPSET}, "com.microsoft": 1]>
BlockProjection <bits, block_size, K, N, shape> (x, panels, panel_scales, bias) => (projected) {{
    start = Constant <value_ints = [0]> ()
    outputs = Shape (bias)
    shape = Constant <value_ints: ints = @shape> ()
    by_output = Transpose <perm = [0, 3, 1, 2, 4]> (panels)
    padded = Reshape (by_output, shape)
    levels = Slice (padded, start, outputs)
    scales_by_output = Transpose <perm = [0, 2, 1]> (panel_scales)
    padded_scales = Flatten <axis = 2> (scales_by_output)
    scales = Slice (padded_scales, start, outputs)
    projected = com.microsoft.MatMulNBits <
        bits: int = @bits, block_size: int = @block_size, K: int = @K, N: int = @N,
        accuracy_level = {_INT8_ACTIVATIONS}
    > (x, levels, scales, "", "", bias)
}}"""

_FUNCTIONS = (
    _INT8_ATTENTION,
    _INT8_MEMORY,
    _INT8_MEMORY_ATTENTION,
    _CACHED_ATTENTION,
    _TENSOR_PROJECTION,
    _GELU_TENSOR_PROJECTION,
    _ROW_PROJECTION,
    _BLOCK_PROJECTION,
)


def define_own_operators(model: ir.Model) -> None:
    used = {node.op_identifier() for node in model.graph}
    for text in _FUNCTIONS:
        function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
        if function.identifier() in used:
            model.functions[function.identifier()] = function
            model.opset_imports.update(function.opset_imports)
