"""Turns a consumer's accumulators into its part of C, and stores that."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from gemmtune.tuner.kernels.portable.device.activations import activate

from .copies import store_block


@gluon.jit
def load_vectors(
    extras: gl.tuple, m: gl.tensor, n: gl.tensor, sizes: gl.tuple, META: gl.constexpr
) -> gl.tuple:
    """For each accumulator: the scales of its rows and of its columns, and its bias.

    They are loaded before the main loop, which hides their latency, and take a register each.
    """
    a_scales, b_scales, biases, _ = extras
    M, N = sizes[0], sizes[1]
    row_scales, column_scales, bias = (), (), ()
    if META.SCALES == "tensor":
        row_scales = gl.load(a_scales) * gl.load(b_scales)
    elif META.SCALES == "channel":
        row_scales = _load_vector(a_scales, m, M, META.CONSUMER_M)
    if META.BIAS and META.C_TRANSPOSED:
        bias = _load_vector(biases, m, M, META.CONSUMER_M)
    vectors: gl.tuple = ()
    for part in gl.static_range(META.PARTS):
        column, up = n + META.OFFSETS[part], part // META.OUTPUT_PARTS * N
        if META.SCALES == "channel":
            column_scales = _load_vector(b_scales + up, column, N, META.WIDTHS[part])
        if META.BIAS and not META.C_TRANSPOSED:
            bias = _load_vector(biases + up, column, N, META.WIDTHS[part])
        vectors += ((row_scales, column_scales, bias),)
    return vectors


@gluon.jit
def _load_vector(
    pointer: gl.tensor, start: gl.tensor, end: gl.tensor, LENGTH: gl.constexpr
) -> gl.tensor:
    offsets = start + gl.arange(0, LENGTH, gl.BlockedLayout([1], [32], [4], [0]))
    return gl.load(pointer + offsets, offsets < end)


@gluon.jit
def finish_tile(
    sums: gl.tuple,
    vectors: gl.tuple,
    residual: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    sizes: gl.tuple,
    META: gl.constexpr,
) -> gl.tuple:
    """The residual is loaded before the first store, whose barriers would hold its loads apart."""
    results: gl.tuple = ()
    for part in gl.static_range(META.OUTPUT_PARTS):
        values = activate(_scale_and_add_bias(sums[part], vectors[part], META), META)
        if META.GATED:
            values *= _scale_and_add_bias(
                sums[META.OUTPUT_PARTS + part], vectors[META.OUTPUT_PARTS + part], META
            )
        if META.RESIDUAL:
            values = _add_residual(values, residual, m, n + META.OFFSETS[part], sizes, META)
        results += (values,)
    return results


@gluon.jit
def _scale_and_add_bias(values: gl.tensor, vectors: gl.tuple, META: gl.constexpr) -> gl.tensor:
    row_scales, column_scales, bias = vectors
    if META.SCALES == "tensor":
        values = values.to(gl.float32) * row_scales
    elif META.SCALES == "channel":
        values = values.to(gl.float32) * _repeated(row_scales, values, 1)
        values *= _repeated(column_scales, values, 0)
    if META.BIAS:
        values += _repeated(bias, values, 1 if META.C_TRANSPOSED else 0)
    return values


@gluon.jit
def _repeated(vector: gl.tensor, like: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """Hands each thread the elements that its accumulators need, through shared memory."""
    spread = gl.convert_layout(vector, gl.SliceLayout(AXIS, like.type.layout))
    return gl.expand_dims(spread.to(gl.float32), AXIS)


@gluon.jit
def _add_residual(
    values: gl.tensor,
    residual: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    sizes: gl.tuple,
    META: gl.constexpr,
) -> gl.tensor:
    pointers, mask = _elements(residual, values, m, n, sizes, META)
    return values + gl.load(pointers, mask).to(gl.float32)


@gluon.jit
def _elements(
    matrix: gl.tensor,
    like: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    sizes: gl.tuple,
    META: gl.constexpr,
) -> gl.tuple:
    """Pointers to an accumulator's elements in a matrix like C, and their mask."""
    M, N = sizes[0], sizes[1]
    if not META.C_TRANSPOSED:
        # TMA needs these to be multiples of four anyway. Knowing so, a thread accesses pairs whole.
        n, N = n // 4 * 4, N // 4 * 4
    offs_m = m + gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    offs_n = n + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    if META.C_TRANSPOSED:
        pointers = matrix + offs_n.to(gl.int64) * M + offs_m
    else:
        pointers = matrix + offs_m.to(gl.int64) * N + offs_n
    return pointers, (offs_m < M) & (offs_n < N)


@gluon.jit
def store_tile(
    output: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    sizes: gl.tuple,
    results: gl.tuple,
    CONSUMER: gl.constexpr,
    META: gl.constexpr,
) -> None:
    if META.STORES_BY_TMA:
        _store_by_tma(output, m, n, results, CONSUMER, META)
    else:
        for part in gl.static_range(META.OUTPUT_PARTS):
            column = n + META.OFFSETS[part]
            pointers, mask = _elements(output[0], results[part], m, column, sizes, META)
            gl.store(pointers, results[part], mask)


@gluon.jit
def _store_by_tma(
    output: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    results: gl.tuple,
    CONSUMER: gl.constexpr,
    META: gl.constexpr,
) -> None:
    """The copies go on while the next tile is multiplied."""
    c, buffers, c_tail, tail_buffers = output
    chunks: gl.tuple = ()
    for part in gl.static_range(META.OUTPUT_PARTS):
        chunks += _chunks(results[part].to(c.dtype), META.CHUNK_N)
    tma.store_wait(0)  # for the last tile's copies, which ended long ago
    for index in gl.static_range(META.BLOCK_N // META.CHUNK_N):
        if index >= META.CHUNK_BUFFERS:
            tma.store_wait(META.CHUNK_BUFFERS - 1)
        buffer = buffers.index(CONSUMER * META.CHUNK_BUFFERS + index % META.CHUNK_BUFFERS)
        store_block(c, m, n + index * META.CHUNK_N, chunks[index], buffer, META.C_TRANSPOSED)
    if META.TAIL_N:
        column, tail = n + META.BLOCK_N - META.TAIL_N, chunks[len(chunks) - 1]
        store_block(c_tail, m, column, tail, tail_buffers.index(CONSUMER), META.C_TRANSPOSED)


@gluon.jit
def _chunks(block: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """Halving along N only renames registers."""
    if block.shape[1] <= WIDTH:
        chunks = (block,)
    else:
        halves = gl.reshape(block, (block.shape[0], 2, block.shape[1] // 2))
        left, right = gl.split(gl.permute(halves, (0, 2, 1)))
        chunks = _chunks(left, WIDTH) + _chunks(right, WIDTH)
    return chunks
