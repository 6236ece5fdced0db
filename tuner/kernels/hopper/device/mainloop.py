"""A consumer's loop over one tile's K steps. `start` counts the steps of the tiles before it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from .copies import oriented
from .ring import next_place, place_after
from .scales import step_scales


@gluon.jit
def accumulate(
    ring: gl.tuple,
    start: gl.tensor,
    steps: gl.tensor,
    next_turn: gl.shared_memory_descriptor,
    SHARER: gl.constexpr,
    META: gl.constexpr,
) -> gl.tuple:
    """One step's wgmmas stay in flight while the next step's are issued."""
    full, empty, a_stages, b_stages, _ = ring
    sums = _zeros(gl.int32 if a_stages.dtype == gl.int8 else gl.float32, META)
    stage, parity = place_after(start, META)
    # Not `stage`: Triton would see no change in it, and would not carry it round the loop.
    previous = 0
    # Given a path that skips the loop, ptxas makes every wgmma wait for the last.
    gl.assume(steps > 0)
    for step in range(steps):
        mbarrier.wait(full.index(stage), parity)
        a = oriented(a_stages.index(stage * META.SHARERS + SHARER), META.A_TRANSPOSED)
        if META.A_IN_REGISTERS:
            a = a.load(_operand_layout(META.WIDTHS[0], META.BLOCK_K))
        pending: gl.tuple = ()
        for part in gl.static_range(META.PARTS):
            b = oriented(b_stages[part].index(stage), META.B_TRANSPOSED)
            if META.A_IN_REGISTERS:  # the layouts differ only in name, so this moves nothing
                a = gl.convert_layout(a, _operand_layout(META.WIDTHS[part], META.BLOCK_K))
            pending += (warpgroup_mma(a, b, sums[part], is_async=True),)
        # The next step would overwrite an A in registers, so then nothing may stay in flight.
        sums = _wait(0 if META.A_IN_REGISTERS else META.PARTS, pending)
        mbarrier.arrive(empty.index(previous), pred=step > 0)
        previous = stage
        stage, parity = next_place(stage, parity, META)
    if META.PING_PONG:
        mbarrier.arrive(next_turn)
    sums = _wait(0, sums)
    mbarrier.arrive(empty.index(previous))
    return sums


@gluon.jit
def accumulate_with_promotion(
    ring: gl.tuple,
    start: gl.tensor,
    steps: gl.tensor,
    next_turn: gl.shared_memory_descriptor,
    SHARER: gl.constexpr,
    META: gl.constexpr,
) -> gl.tuple:
    """Each step's sum is added in f32, times its block scales, while later ones are multiplied.

    A product is one K step of one accumulator. `steps` is a multiple of UNROLL.
    """
    full, empty, a_stages, b_stages, scale_stages = ring
    PARTS: gl.constexpr = META.PARTS
    sums = _zeros(gl.float32, META)
    unused = _zeros(gl.int32 if a_stages.dtype == gl.int8 else gl.float32, META)
    stage, parity = place_after(start, META)
    gl.assume(steps > 0)
    for _ in range(0, steps, META.UNROLL):
        # `totals[i]` is what product i is added to, and `totals[i + PARTS]` the result.
        totals = sums
        pending: gl.tuple = ()
        scales: gl.tuple = ()
        stages: gl.tuple = ()
        for new in gl.static_range(META.UNROLL * PARTS):
            if new % PARTS == 0:
                mbarrier.wait(full.index(stage), parity)
                stages += (stage,)
            if META.SCALES == "block":
                # Read early, so that they have arrived when one thread releases the stage for all.
                like = sums[new % PARTS]
                scales += (step_scales(scale_stages, stage, like, SHARER, new % PARTS, META),)
            a = oriented(a_stages.index(stage * META.SHARERS + SHARER), META.A_TRANSPOSED)
            b = oriented(b_stages[new % PARTS].index(stage), META.B_TRANSPOSED)
            pending += (warpgroup_mma(a, b, unused[new % PARTS], use_acc=False, is_async=True),)
            for old in gl.static_range(META.RETIRED[new], META.RETIRED[new + 1]):
                partial = warpgroup_mma_wait(new - old, (pending[old],)).to(gl.float32)
                if old % PARTS == PARTS - 1:
                    mbarrier.arrive(empty.index(stages[old // PARTS]))
                if META.SCALES == "block":
                    total = gl.fma(partial, scales[old], totals[old])
                else:
                    total = totals[old] + partial
                if META.IS_SHORT_OF_REGISTERS and new % PARTS < PARTS - 1:
                    # Neither wait blocks. They end the basic block after these FMAs, which ptxas
                    # would else overlap with the next wgmma, and spill to hold both partial sums.
                    total = warpgroup_mma_wait(new - old, (total,))
                    mbarrier.wait(full.index(stage), parity)
                totals += (total,)
            if new % PARTS == PARTS - 1:
                stage, parity = next_place(stage, parity, META)
        sums = totals[META.UNROLL * PARTS :]
    if META.PING_PONG:
        mbarrier.arrive(next_turn)
    return sums


@gluon.jit
def _zeros(dtype: gl.constexpr, META: gl.constexpr) -> gl.tuple:
    sums: gl.tuple = ()
    for part in gl.static_range(META.PARTS):
        sums += (_accumulator(META.WIDTHS[part], dtype, META),)
    return sums


@gluon.jit
def _accumulator(WIDTH: gl.constexpr, dtype: gl.constexpr, META: gl.constexpr) -> gl.tensor:
    return gl.zeros((META.CONSUMER_M, WIDTH), dtype, _mma_layout(WIDTH, META.BLOCK_K))


@gluon.constexpr_function
def _mma_layout(width: int, block_k: int) -> gl.NVMMADistributedLayout:
    """Each of a group's four warps holds 16 rows. A K step is four instructions deep."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, block_k // 4])


@gluon.constexpr_function
def _operand_layout(width: int, block_k: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, _mma_layout(width, block_k), k_width=1)


@gluon.jit
def _wait(OUTSTANDING: gl.constexpr, pending: gl.tuple) -> gl.tuple:
    if len(pending) == 1:
        sums = (warpgroup_mma_wait(OUTSTANDING, pending),)
    else:
        sums = warpgroup_mma_wait(OUTSTANDING, pending)
    return sums
