"""The tiles of `persistent_experts`, and the warps that activate and store them.

Its `work` is the offsets, the counts of rows, experts, tiles across and steps, and the slots.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from harnesses.kernels.gpu.activations import activate
from harnesses.kernels.gpu.hopper import signal, wait
from harnesses.kernels.gpu.persistent_matmul import add_last, corner

ROWS, COLUMNS = gl.constexpr(128), gl.constexpr(256)
HALF = gl.constexpr(64)  # The rows that one group of warps multiplies.
_PIECE = gl.constexpr(16)  # The rows that are widened to float32 at once.


@gluon.constexpr_function
def coalesced(width: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def along(x: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, x.shape[AXIS], gl.SliceLayout(1 - AXIS, x.type.layout))


@gluon.jit
def rows_of(work: tl.tuple, expert: gl.tensor) -> tl.tuple:
    """An expert's first row, the end of its rows, and how many tiles down they take."""
    offsets, rows = work[0], work[1]
    first = gl.minimum(gl.load(offsets + expert), rows)
    end = gl.minimum(gl.load(offsets + expert + 1), rows)
    return first, end, gl.cdiv(end - first, ROWS)


@gluon.jit
def _take(results: tl.tuple, half: gl.tensor) -> tl.tuple:
    """All pieces of a half, so that the buffer is free for the next at once."""
    buffer, written, read = results
    wait(written, half)
    pieces: tl.tuple = ()
    for first in gl.static_range(0, HALF, _PIECE):
        pieces += (buffer.slice(first, _PIECE).load(coalesced(COLUMNS // 2)),)
    signal(read, half)
    return pieces


@gluon.jit
def _parts(piece: gl.tensor, PARTS: gl.constexpr, RUNS: gl.constexpr) -> tl.tuple:
    """In float32: its gates and their factors, or itself."""
    # Without this move, the compiler unpacks all pieces as they are loaded, and spills them.
    piece = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [piece], piece.dtype, False, 2)
    value, up = piece.to(gl.float32), None
    if RUNS == 2:
        value, up = gl.split(value.reshape(_PIECE, 2, COLUMNS // 2).permute(0, 2, 1))
    elif PARTS == 2:
        value, up = gl.split(value.reshape(_PIECE, COLUMNS // 2, 2))
    return (value,) if up is None else (value, up)


@gluon.jit
def _slots(order: gl.tensor, row: gl.tensor, end: gl.tensor) -> gl.tensor:
    return row if order is None else gl.load(order + row, row < end, 0)


@gluon.jit
def _zero_the_rest(work: tl.tuple, out: gl.tensor, columns: gl.tensor) -> None:
    """The rows after the last expert's."""
    offsets, rows, experts, _, _, order = work
    zeros = gl.zeros((HALF, COLUMNS // 2), out.dtype.element_ty, coalesced(COLUMNS // 2))
    first = gl.load(offsets + experts) + gl.program_id(0) * HALF
    for top in range(first, rows, gl.num_programs(0) * HALF):
        row = top + along(zeros, 0)[:, None]
        target = out + _slots(order, row, rows).to(gl.int64) * columns
        for left in range(0, columns, COLUMNS // 2):
            column = left + along(zeros, 1)[None, :]
            gl.store(target + column, zeros, (row < rows) & (column < columns))


@gluon.jit
def finish(
    results: tl.tuple,
    work: tl.tuple,
    out: gl.tensor,
    columns: gl.tensor,
    bias: gl.tensor,
    probs: gl.tensor,
    KIND: gl.constexpr,
    LIMIT: gl.constexpr,
    PARTS: gl.constexpr,
    RUNS: gl.constexpr,
) -> None:
    """An activated row stays in its expert's order, and any other goes to its slot."""
    _, _, experts, across, _, order = work
    tile, half = gl.program_id(0), gl.cast(0, gl.uint32)
    for expert in range(experts):
        first, end, down = rows_of(work, expert)
        while tile < down * across:
            top, left = corner(tile, down, across)
            for start in range(first + top * ROWS, first + top * ROWS + ROWS, HALF):
                pieces = _take(results, half)
                for i in gl.static_range(len(pieces)):
                    parts = _parts(pieces[i], PARTS, RUNS)
                    value = parts[0]
                    row = start + i * _PIECE + along(value, 0)[:, None]
                    column = left * (COLUMNS // PARTS) + along(value, 1)[None, :]
                    slot = _slots(order, row, end)
                    if KIND is not None:
                        value = activate(value, parts[PARTS - 1], KIND, LIMIT)
                        value, slot = value * gl.load(probs + slot), row
                    elif bias is not None:
                        term = gl.load(bias + expert * columns + column, column < columns, 0.0)
                        value = add_last(value, term.to(gl.float32) * gl.load(probs + slot))
                    target = out + slot.to(gl.int64) * columns + column
                    gl.store(target, value, (row < end) & (column < columns))
                half += 1
            tile += gl.num_programs(0)
        tile -= down * across
    if KIND is None:
        _zero_the_rest(work, out, columns)
