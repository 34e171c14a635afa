"""Vectors of float32 for Numba, which LLVM maps onto the registers of any processor.

Numba vectorises simple loops by itself, but does not keep a block of running sums in registers, which a
matrix multiply needs. Positions count the elements of a contiguous array of any shape, and are not checked.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

TILE = 64
"""Cells that are worked on together, one to a vector lane."""

BLOCK = 8
"""The side of the blocks that `transpose_block` transposes."""

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
PANEL = 32 if "+avx512f" in _FEATURES else 16
"""Lanes of which six running sums fit in the registers: 12 with AVX2 or AVX-512, and 24 with NEON."""

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


def allocate_aligned(*shape: int) -> np.ndarray:
    """Float32 zeros that start on a cache line."""
    size = math.prod(shape)
    memory = np.zeros(size + 16, np.float32)
    skip = -memory.__array_interface__["data"][0] % 64 // 4
    return memory[skip : skip + size].reshape(shape)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _get_pointer(context: Any, builder: Any, kind: Any, array: Any, position: Any, lanes: int) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [position]), ir.VectorType(_FLOAT, lanes).as_pointer())


def _call_llvm(builder: Any, name: str, result: Any, arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, position: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            _get_pointer(
                context, builder, signature.args[0], arguments[0], arguments[1], lanes.literal_value
            ),
            align=4,
        )

    return Vector(lanes.literal_value)(array, types.intp, lanes), emit


@intrinsic
def store(typing: Any, array: Any, position: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2],
            _get_pointer(context, builder, signature.args[0], arguments[0], arguments[1], vector.lanes),
            align=4,
        )

    return types.void(array, types.intp, vector), emit


@intrinsic(prefer_literal=True)
def splat(typing: Any, value: Any, lanes: Any) -> Any:
    """A vector with `value` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty = ir.Constant(ir.VectorType(_FLOAT, lanes.literal_value), ir.Undefined)
        first = builder.insert_element(empty, arguments[0], _INT(0))
        return builder.shuffle_vector(
            first, empty, ir.Constant(ir.VectorType(_INT, lanes.literal_value), None)
        )

    return Vector(lanes.literal_value)(types.float32, lanes), emit


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call_llvm(builder, f"llvm.fmuladd.v{a.lanes}f32", arguments[0].type, arguments)

    return a(a, b, c), emit


def _define_elementwise(operation: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(typing: Any, a: Any, b: Any) -> Any:
        return a(a, b), lambda context, builder, signature, arguments: operation(builder, *arguments)

    return apply


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


subtract = _define_elementwise(lambda builder, a, b: builder.fsub(a, b))
maximum = _define_elementwise(_emit_maximum)
minimum = _define_elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@intrinsic
def select_if_greater(typing: Any, a: Any, b: Any, x: Any, y: Any) -> Any:
    """`x` in the lanes in which `a > b`, and `y` in the others."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return x(a, b, x, y), emit


def _shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT, len(lanes)), list(lanes)))


def _define_reduction(operation: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def apply(typing: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            left = arguments[0]
            while (half := left.type.count // 2) > 0:
                halves = (_shuffle(builder, left, left, range(at, at + half)) for at in (0, half))
                left = operation(builder, *halves)
            return builder.extract_element(left, _INT(0))

        return types.float32(vector), emit

    return apply


reduce_sum = _define_reduction(lambda builder, a, b: builder.fadd(a, b))
reduce_max = _define_reduction(_emit_maximum)


@intrinsic
def transpose_block(
    typing: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, step: Any
) -> Any:
    """Transpose the BLOCK rows `source[start + i * stride]` into the rows `target[to + i * step]`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def row(side: int, number: int) -> Any:
            array, first, apart = arguments[side : side + 3]
            at = builder.add(first, builder.mul(apart, apart.type(number)))
            return _get_pointer(context, builder, signature.args[side], array, at, BLOCK)

        rows = [builder.load(row(0, number), align=4) for number in range(BLOCK)]
        for bit in (1, 2, 4):  # Swap the off-diagonal blocks of each size.
            low = [lane + BLOCK - bit if lane & bit else lane for lane in range(BLOCK)]
            for i in (number for number in range(BLOCK) if not number & bit):
                pair = rows[i], rows[i + bit]
                rows[i] = _shuffle(builder, *pair, low)
                rows[i + bit] = _shuffle(builder, *pair, [lane + bit for lane in low])
        for number in range(BLOCK):
            builder.store(rows[number], row(3, number), align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


@intrinsic
def compare_less_equal(typing: Any, a: Any, b: Any) -> Any:
    """A bit for each lane in which `a <= b`, the first lane lowest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<=", *arguments), ir.IntType(a.lanes))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(a, b), emit


@intrinsic
def prefetch(typing: Any, array: Any, position: Any) -> Any:
    """Request the cache line of an element that will soon be read. Any `position` is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        element = _get_pointer(context, builder, signature.args[0], arguments[0], arguments[1], 1)
        pointer = builder.bitcast(element, cgutils.voidptr_t)
        _call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, _INT(0), _INT(2), _INT(1)])

    return types.void(array, types.intp), emit


@intrinsic
def count_trailing_zeros(typing: Any, bits: Any) -> Any:
    """The index of the lowest bit that is set."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), emit
