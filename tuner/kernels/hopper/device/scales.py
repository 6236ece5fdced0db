"""Block scales go through the ring with their K step, so that no consumer waits for memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from gemmtune.tuner.kernels.hopper.variant import SCALE_BLOCK

_SCALE_BLOCK = gl.constexpr(SCALE_BLOCK)
# Newer releases of Triton have only the shorter name.
_cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@gluon.jit
def weight_scale_buffers(META: gl.constexpr) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return gl.allocate_shared_memory(gl.float32, [META.STAGES * META.PARTS, 1, 1], layout)


@gluon.jit
def load_weight_scales(
    b_scales: gl.tensor,
    sizes: gl.tuple,
    n: gl.tensor,
    step: gl.tensor,
    barrier: gl.shared_memory_descriptor,
    buffers: gl.shared_memory_descriptor,
    stage: gl.tensor,
    META: gl.constexpr,
) -> None:
    """One for each accumulator, by cp.async, since TMA cannot load a single element.

    Past the edges of B, where the sums are zero, any scale will do.
    """
    N, scale_steps = sizes[1], sizes[5]
    b_scales += gl.minimum(step, scale_steps - 1)
    one = gl.zeros((1, 1), gl.int32, gl.BlockedLayout([1, 1], [1, 32], [1, 1], [1, 0]))
    for part in gl.static_range(META.PARTS):
        column = gl.minimum(n + META.OFFSETS[part], N - 1) + part // META.OUTPUT_PARTS * N
        pointer = b_scales + column // _SCALE_BLOCK * scale_steps
        _cp_async(buffers.index(stage * META.PARTS + part), pointer + one)
    async_copy.mbarrier_arrive(barrier, increment_count=False)


@gluon.jit
def step_scales(
    buffers: gl.tuple,
    stage: gl.tensor,
    like: gl.tensor,
    SHARER: gl.constexpr,
    PART: gl.constexpr,
    META: gl.constexpr,
) -> gl.tensor:
    """A column of the factors of an accumulator's rows."""
    of_rows, of_weights = buffers
    column = of_rows.index(stage * META.SHARERS + SHARER).permute((1, 0)).load(like.type.layout)
    return column * of_weights.index(stage * META.PARTS + PART).load(like.type.layout)
