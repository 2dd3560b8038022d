"""Rewrites an ONNX graph to hold its weights, and multiply by them, in int8.

ONNX Runtime's `quantize_dynamic` rounds a whole batch on one scale, so a text's result would depend on its neighbours
and on padding. Here each token has its own scale, as with `model.precision=int8` in torch. All operators are standard.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from regraft.engine.cpu.linear import INPUT_LEVELS, WEIGHT_LEVELS

SMALLEST_SCALE = np.float32(1e-12)


def quantize(model: ir.Model) -> None:
    """Quantize the linear layers and the embeddings, in place. What comes after pooling stays in fp32."""
    graph = model.graph
    for node in list(graph):
        tape = ir.tape.Tape()
        rewrite = {"MatMul": _linear, "Gemm": _linear, "Gather": _embedding}.get(node.op_type)
        if rewrite and (output := rewrite(tape, node)):
            ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [output])
    passes.RemoveUnusedNodesPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateHashedInitializersPass()(model)  # Layers may share their weights.
    passes.CommonSubexpressionEliminationPass()(model)  # Queries, keys and values round the same input.


def _linear(tape: Any, node: Any) -> Any:
    inputs, weights, *bias = node.inputs
    weight, attributes = _matrix(weights), node.attributes
    is_pooled = inputs.shape is not None and list(map(str, inputs.shape))[:-1] == ["batch"]
    is_scaled = any(attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
    if weight is None or is_pooled or is_scaled or attributes.get_int("transA", 0):
        return None
    weight, weight_scales = _round(weight.T if attributes.get_int("transB", 0) else weight, WEIGHT_LEVELS, axis=0)
    step, zero = _constant(tape, np.float32(1 / INPUT_LEVELS)), _constant(tape, np.uint8(128))
    largest = tape.op("ReduceMax", [tape.op("Abs", [inputs]), _constant(tape, np.array([-1], np.int64))])
    token_scales = tape.op("Max", [largest, _constant(tape, SMALLEST_SCALE)])
    rounded = tape.op("QuantizeLinear", [tape.op("Div", [inputs, token_scales]), step, zero])
    product = tape.op("MatMulInteger", [rounded, _constant(tape, weight), zero])
    output = tape.op("Cast", [product], {"to": ir.DataType.FLOAT})
    output = tape.op("Mul", [output, _constant(tape, weight_scales[0] / INPUT_LEVELS)])
    output = tape.op("Mul", [output, token_scales])
    return tape.op("Add", [output, *bias]) if bias else output


def _embedding(tape: Any, node: Any) -> Any:
    table, ids = node.inputs
    if (weight := _matrix(table)) is None or node.attributes.get_int("axis", 0):
        return None
    rows, scales = (tape.op("Gather", [_constant(tape, array), ids]) for array in _round(weight, 127, axis=1))
    return tape.op("Mul", [tape.op("Cast", [rows], {"to": ir.DataType.FLOAT}), scales])


def _matrix(value: Any) -> Any:
    """The value's numbers, if it is a constant fp32 matrix or the transpose of one."""
    if (producer := value.producer()) and producer.op_type == "Transpose":
        matrix = _matrix(producer.inputs[0])
        return None if matrix is None else matrix.transpose(producer.attributes.get_ints("perm"))
    tensor = value.const_value
    return (
        tensor.numpy() if tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2 else None
    )


def _round(matrix: Any, levels: int, axis: int) -> tuple[Any, Any]:
    """The matrix in int8, and its scales, each of which is for the numbers along `axis`."""
    scales = np.abs(matrix).max(axis, keepdims=True).clip(SMALLEST_SCALE) / levels
    return np.ascontiguousarray((matrix / scales).round(), np.int8), scales


def _constant(tape: Any, array: Any) -> Any:
    return tape.op("Constant", [], {"value": ir.tensor(np.asarray(array))})
