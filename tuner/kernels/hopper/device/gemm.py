"""The kernel: one program on each SM, in which a producer warp feeds consumer warp groups.

They meet in a ring of stages in shared memory. Each stage has two mbarriers: `full` completes when
TMA has delivered the stage's bytes, and `empty` when its consumers have released it. The ring runs
on across tiles, so the next tile's loads overlap this one's epilogue.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.language.extra.cuda import gdc_wait

from .copies import load_block
from .epilogue import finish_tile, load_vectors, store_tile
from .grid import computed_now, locate, unit_count
from .mainloop import accumulate, accumulate_with_promotion
from .ring import next_place, place_after
from .scales import load_weight_scales, weight_scale_buffers
from .split_k import join, publish


@gluon.jit(do_not_specialize=["M", "N", "steps", "scale_steps", "group", "splits"])
def hopper_gemm(
    a: gl.base_value,
    b0: gl.base_value,
    b1: gl.base_value,
    b2: gl.base_value,
    c: gl.base_value,
    c_tail: gl.base_value,
    a_scales: gl.base_value,
    b_scales: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    partials: gl.tensor,
    arrivals: gl.tensor,
    M: int,
    N: int,
    steps: int,
    scale_steps: int,
    group: int,
    splits: int,
    META: gl.constexpr,
) -> None:
    """A TMA descriptor has one block shape, so B has one for each accumulator, and C two.

    For a small tile, C is a pointer instead. A unit of work is one of a tile's `splits` runs of
    `steps` K steps. Steps past K load zeros.
    """
    b = (b0, b1, b2)
    b_stages: gl.tuple = ()
    for part in gl.static_range(META.PARTS):
        b_stages += (_buffers(b[part % META.OUTPUT_PARTS], META.STAGES),)
    scale_stages: gl.tuple = ()
    if META.SCALES == "block":
        scale_stages = (_buffers(a_scales, META.STAGES * META.SHARERS), weight_scale_buffers(META))
    full, empty = _barriers(META.STAGES), _barriers(META.STAGES)
    turns = _barriers(META.CONSUMERS)
    # Three warps initialise those while the producer locates its first tile, and arrive on this.
    ready = _barriers(1).index(0)
    mbarrier.init(ready, count=3)
    # Each of the producer's 32 threads also arrives for the copy of the weights' scales.
    FILLERS: gl.constexpr = 33 if META.SCALES == "block" else 1
    ring = (full, empty, _buffers(a, META.STAGES * META.SHARERS), b_stages, scale_stages)
    chunks = _buffers(c, META.CONSUMERS * META.CHUNK_BUFFERS) if META.CHUNK_BUFFERS else ()
    tails = _buffers(c_tail, META.CONSUMERS) if META.TAIL_N else ()
    output = (c, chunks, c_tail, tails)
    extras = (a_scales, b_scales, bias, residual)
    scratch, sizes = (partials, arrivals, splits), (M, N, steps, group, splits, scale_steps)

    loads = (a, b, a_scales, b_scales, ready, ring, sizes)
    work = (ready, ring, turns, output, extras, scratch, sizes)
    # The first partition runs on the launch's own warps, with the registers that the rest leave.
    MANY: gl.constexpr = META.CONSUMER_REGISTERS
    FEW: gl.constexpr = META.PRODUCER_REGISTERS
    if META.CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_consume, (work, 0, META)),
                (_consume, (work, 1, META)),
                (_produce, (loads, META)),
                (_initialise, (full, ready, META.STAGES, FILLERS)),
                (_initialise, (empty, ready, META.STAGES, META.SHARERS)),
                (_initialise, (turns, ready, META.CONSUMERS, 1)),
            ],
            [4, 1, 1, 1, 1],
            [MANY, FEW, FEW, FEW, FEW],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (work, 0, META)),
                (_consume, (work, 1, META)),
                (_consume, (work, 2, META)),
                (_produce, (loads, META)),
                (_initialise, (full, ready, META.STAGES, FILLERS)),
                (_initialise, (empty, ready, META.STAGES, META.SHARERS)),
                (_initialise, (turns, ready, META.CONSUMERS, 1)),
            ],
            [4, 4, 1, 1, 1, 1],
            [MANY, MANY, FEW, FEW, FEW, FEW],
        )


@gluon.jit
def _produce(loads: gl.tuple, META: gl.constexpr) -> None:
    a, b, a_scales, b_scales, ready, ring, sizes = loads
    full, empty, a_stages, b_stages, scale_stages = ring
    N, steps = sizes[1], sizes[2]
    stage, parity = place_after(0, META)
    for unit in range(gl.program_id(0), unit_count(sizes, META), gl.num_programs(0)):
        _, split, m, n = locate(unit, sizes, META)
        m, n = computed_now(m), computed_now(n)
        _await_start(ready)
        for step in range(split * steps, (split + 1) * steps):
            # A new barrier counts as having completed an odd phase, so the first lap does not wait.
            mbarrier.wait(empty.index(stage), parity ^ 1)
            barrier, k = full.index(stage), step * META.BLOCK_K
            mbarrier.expect(barrier, META.STAGE_BYTES)
            for sharer in gl.static_range(META.SHARERS):
                slot, row = stage * META.SHARERS + sharer, m + sharer * META.CONSUMER_M
                load_block(a, row, k, barrier, a_stages.index(slot), META.A_TRANSPOSED)
                if META.SCALES == "block":
                    load_block(a_scales, step, row, barrier, scale_stages[0].index(slot), False)
            for part in gl.static_range(META.PARTS):
                # The up projection's weights lie N columns after the gate's.
                column = n + META.OFFSETS[part] + part // META.OUTPUT_PARTS * N
                buffer = b_stages[part].index(stage)
                load_block(
                    b[part % META.OUTPUT_PARTS], k, column, barrier, buffer, META.B_TRANSPOSED
                )
            if META.SCALES == "block":
                load_weight_scales(b_scales, sizes, n, step, barrier, scale_stages[1], stage, META)
            stage, parity = next_place(stage, parity, META)


@gluon.jit
def _consume(work: gl.tuple, CONSUMER: gl.constexpr, META: gl.constexpr) -> None:
    ready, ring, turns, output, extras, scratch, sizes = work
    _await_start(ready)
    # Consumers either share every tile, or each takes every TEAMS-th of the program's units.
    TEAMS: gl.constexpr = META.CONSUMERS // META.SHARERS
    TEAM: gl.constexpr = CONSUMER // META.SHARERS
    SHARER: gl.constexpr = CONSUMER % META.SHARERS
    steps, programs = sizes[2], gl.num_programs(0)
    first_unit, lap = gl.program_id(0) + TEAM * programs, 0
    for unit in range(first_unit, unit_count(sizes, META), TEAMS * programs):
        tile, split, m, n = locate(unit, sizes, META)
        m += SHARER * META.CONSUMER_M
        if not META.RESIDUAL:  # whose widest tile has no register to spare
            m, n = computed_now(m), computed_now(n)
        start = (lap * TEAMS + TEAM) * steps
        vectors = load_vectors(extras, m, n, sizes, META)
        next_turn = ()
        if META.PING_PONG:
            # A parity tells only two phases apart, so no consumer may look at a stage until the
            # one before it has seen all of its own. The first consumer starts without waiting.
            mbarrier.wait(turns.index(TEAM), (lap & 1) ^ (1 if TEAM == 0 else 0))
            next_turn = turns.index((TEAM + 1) % TEAMS)
        if META.PROMOTES:
            sums = accumulate_with_promotion(ring, start, steps, next_turn, SHARER, META)
        else:
            sums = accumulate(ring, start, steps, next_turn, SHARER, META)
        if META.SPLITS_K:
            slot = tile * META.SHARERS + SHARER
            if publish(sums, scratch, slot, split, META):
                joined = join(sums, scratch, slot, META)
                results = finish_tile(joined, vectors, extras[3], m, n, sizes, META)
                store_tile(output, m, n, sizes, results, CONSUMER, META)
        else:
            results = finish_tile(sums, vectors, extras[3], m, n, sizes, META)
            store_tile(output, m, n, sizes, results, CONSUMER, META)
        lap += 1  # noqa: SIM113 (Triton has no `enumerate`)
    tma.store_wait(0)  # shared memory must outlive the copies that read it


@gluon.jit
def _buffers(matrix: gl.base_value, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    block: gl.constexpr = matrix.block_shape
    return gl.allocate_shared_memory(matrix.dtype, [COUNT, block[0], block[1]], matrix.layout)


@gluon.jit
def _initialise(
    barriers: gl.shared_memory_descriptor,
    ready: gl.shared_memory_descriptor,
    COUNT: gl.constexpr,
    ARRIVALS: gl.constexpr,
) -> None:
    """By a single warp, since Triton would make several meet after each barrier."""
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    mbarrier.arrive(ready)


@gluon.jit
def _await_start(ready: gl.shared_memory_descriptor) -> None:
    """With programmatic dependent launch, all before this overlaps the end of the kernel ahead."""
    mbarrier.wait(ready, 0)
    gdc_wait()


@gluon.jit
def _barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
