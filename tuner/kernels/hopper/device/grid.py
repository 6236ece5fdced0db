"""Which tile, and which run of its K steps, a unit of work is."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from gemmtune.tuner.kernels.portable.device.grid import walk_bands


@gluon.jit
def unit_count(sizes: gl.tuple, META: gl.constexpr) -> gl.tensor:
    M, N, _, _, splits, _ = sizes
    return gl.cdiv(M, META.BLOCK_M) * gl.cdiv(N, META.BLOCK_N) * splits


@gluon.jit
def locate(unit: gl.tensor, sizes: gl.tuple, META: gl.constexpr) -> gl.tuple:
    """The tile, the split, and the tile's first row and column.

    Neighbouring units take the same split of neighbouring tiles, to share operands in L2.
    """
    # Unsigned division is half as long, and the first load waits for it.
    tile, split, group = gl.cast(unit, gl.uint32), 0, gl.cast(sizes[3], gl.uint32)
    m_tiles = gl.cdiv(gl.cast(sizes[0], gl.uint32), META.BLOCK_M)
    n_tiles = gl.cdiv(gl.cast(sizes[1], gl.uint32), META.BLOCK_N)
    if META.SPLITS_K:
        tile, split = tile % (m_tiles * n_tiles), gl.cast(tile // (m_tiles * n_tiles), gl.int32)
    # The bands are `group` tiles high along the problem's own M.
    if META.C_TRANSPOSED:
        tile_n, tile_m = walk_bands(tile, n_tiles, m_tiles, group)
    else:
        tile_m, tile_n = walk_bands(tile, m_tiles, n_tiles, group)
    m, n = gl.cast(tile_m, gl.int32) * META.BLOCK_M, gl.cast(tile_n, gl.int32) * META.BLOCK_N
    # TMA takes longer over a row that is out of bounds than over a real one. So an edge tile
    # moves back over its neighbour, and both write the same bits there.
    M, N = sizes[0], sizes[1]
    if META.SCALES == "block":  # these must stay aligned, and the weights' within one block
        M = gl.cdiv(M, 4) * 4
    else:
        n = gl.maximum(gl.minimum(n, N - META.BLOCK_N), 0)
    m = gl.maximum(gl.minimum(m, M - META.BLOCK_M), 0)
    return gl.cast(tile, gl.int32), split, m, n


@gluon.jit
def computed_now(value: gl.tensor) -> gl.tensor:
    """LLVM would put the divisions off until the epilogue, where nothing hides them."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, False, 1)
