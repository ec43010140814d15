"""A vector type for block products: the 64 bytes of a row of a block that share a cache line.

Dense products hold sixteen vectors at once, so they take half lines, which fit AVX2's registers.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LINE_BYTES, HALF_BYTES = 64, 32


class CacheLine(types.Type):
    def __init__(self, dtype: Any, size: int) -> None:
        self.dtype = dtype
        scalar = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.vector = ir.VectorType(scalar, 8 * size // dtype.bitwidth)
        super().__init__(f"CacheLine({dtype}, {size})")


@register_model(CacheLine)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, line: CacheLine) -> None:
        super().__init__(manager, line, line.vector)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array, (_, row_type, column_type, *_) = signature.args[0], signature.args
    row = context.cast(builder, args[1], row_type, types.intp)
    column = context.cast(builder, args[2], column_type, types.intp)
    view = context.make_array(array)(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, array, view, [row, column])


def _sources(size: int) -> tuple[Any, Any]:
    @intrinsic
    def load(_: Any, array: Any, row: Any, column: Any) -> Any:
        """Read a line of a C-contiguous matrix, from [row, column] on."""
        line = CacheLine(array.dtype, size)

        def emit(*site: Any) -> Any:
            return site[1].load(site[1].bitcast(_address(*site), line.vector.as_pointer()), align=1)

        return line(array, row, column), emit

    @intrinsic
    def zeros(_: Any, like: Any) -> Any:
        """Return a line of zeros with the dtype of an array."""
        line = CacheLine(like.dtype, size)
        return line(like), lambda *_: ir.Constant(line.vector, None)

    return load, zeros


(load, zeros), (load_half, half_zeros) = _sources(LINE_BYTES), _sources(HALF_BYTES)


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, line: Any) -> Any:
    """Undo `load`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        builder.store(args[3], builder.bitcast(address, line.vector.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.none(array, row, column, line), emit


@intrinsic
def multiply_add(_: Any, factor: Any, line: Any, addend: Any) -> Any:
    """Return factor·line + addend, where the factor is a number or a line."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        x, y, z = args
        if not isinstance(factor, CacheLine):
            number, first = context.cast(builder, x, factor, line.dtype), ir.IntType(32)(0)
            x = builder.insert_element(ir.Constant(line.vector, ir.Undefined), number, first)
            x = builder.shuffle_vector(x, x, ir.VectorType(first.type, line.vector.count)(None))
        return builder.fadd(builder.fmul(x, y, flags=("contract",)), z, flags=("contract",))

    return line(factor, line, addend), emit


@intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Start moving a line to the second cache. The place may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(hint, [address, word(0), word(2), word(1)])  # to read, level 2, data
        return context.get_dummy_value()

    return types.none(array, row, column), emit
