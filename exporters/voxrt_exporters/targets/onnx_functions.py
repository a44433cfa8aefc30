"""What the operators of csrc/onnx_operators.cpp mean, as ONNX functions. An engine that does not
have the operators runs these, so a bundle's graphs need nothing but ONNX Runtime."""

import onnx
import onnx_ir as ir

OPSET = 23  # the first with Attention
SOFTMAX_OUTPUT = 2  # GroupQueryAttention's qk_output

_INT16_ATTENTION = f"""
<domain: "voxrt", opset_import: ["": {OPSET}]>
Int16Attention <heads> (query, keys, values, bias) => (mixed) {{
    tokens = Shape <start = 1, end = 2> (query)
    slots = Shape <start = 1> (bias)
    shape = Concat <axis = 0> (tokens, slots)
    mask = Expand (bias, shape)
    mixed = Attention <q_num_heads: int = @heads, kv_num_heads: int = @heads> (
        query, keys, values, mask
    )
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


def define_own_operators(model: ir.Model) -> None:
    used = {node.op_identifier() for node in model.graph}
    for text in (_INT16_ATTENTION, _INT8_MEMORY_ATTENTION):
        function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
        if function.identifier() in used:
            model.functions[function.identifier()] = function
            model.opset_imports.update(function.opset_imports)
