"""Joins the partial sums of a tile whose K range several programs share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Newer releases of Triton have only the shorter name.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_FOUR_TO_A_THREAD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def publish(
    sums: gl.tuple, scratch: gl.tuple, slot: gl.tensor, split: gl.tensor, META: gl.constexpr
) -> gl.tensor:
    """Store a consumer's partial sums, and say whether they were the slot's last to arrive.

    No program waits for another, so it does not matter which of them are resident together.
    """
    partials, arrivals, splits = scratch
    for part in gl.static_range(META.PARTS):
        gl.store(_pointers(partials, slot * splits + split, part, META), _by_thread(sums[part]))
    _barrier()  # one thread increments the counter, so every thread's stores must come first
    is_last = gl.atomic_add(arrivals + slot, 1, sem="acq_rel", scope="gpu") == splits - 1
    gl.store(arrivals + slot, 0, mask=is_last)  # ready for the next launch, with no memset between
    return is_last


@gluon.jit
def join(like: gl.tuple, scratch: gl.tuple, slot: gl.tensor, META: gl.constexpr) -> gl.tuple:
    """Add in the order of K, whoever arrived last, so that results repeat bit for bit."""
    partials, _, splits = scratch
    sums: gl.tuple = ()
    for part in gl.static_range(META.PARTS):
        sums += (gl.zeros_like(_by_thread(like[part])),)
    end = (slot + 1) * splits
    # Each round is a trip to the L2 cache, so it takes as many partial sums as fit in registers.
    for first in range(slot * splits, end, META.JOINED_AT_ONCE):
        for offset in gl.static_range(META.JOINED_AT_ONCE):
            updated: gl.tuple = ()
            for part in gl.static_range(META.PARTS):
                pointers = _pointers(partials, first + offset, part, META)
                # Past the L1 cache, which other SMs' stores do not update.
                partial = gl.load(pointers, first + offset < end, 0, cache_modifier=".cg")
                updated += (sums[part] + partial,)
            sums = updated
    joined: gl.tuple = ()
    for part in gl.static_range(META.PARTS):
        joined += (_as_accumulator(sums[part], like[part]),)
    return joined


@gluon.jit
def _pointers(
    partials: gl.tensor, index: gl.tensor, PART: gl.constexpr, META: gl.constexpr
) -> gl.tensor:
    first = META.OFFSETS[PART] + PART // META.OUTPUT_PARTS * META.BLOCK_N
    start = partials + (gl.cast(index, gl.int64) * META.SUMS_N + first) * META.CONSUMER_M
    return start + gl.arange(0, META.CONSUMER_M * META.WIDTHS[PART], _FOUR_TO_A_THREAD)


@gluon.jit
def _by_thread(sums: gl.tensor) -> gl.tensor:
    """In the order in which a warp's accesses are whole cache lines. It only renames registers.

    A warp holds 16 rows of every 64. Of each 8 columns, a thread has two, in rows 8 apart.
    """
    pieces = gl.reshape(sums, (sums.shape[0] // 64, 4, 2, 8, sums.shape[1] // 8, 4, 2))
    flat = gl.reshape(gl.permute(pieces, (0, 4, 1, 3, 5, 2, 6)), (sums.shape[0] * sums.shape[1],))
    return gl.convert_layout(flat, _FOUR_TO_A_THREAD, assert_trivial=True)


@gluon.jit
def _as_accumulator(flat: gl.tensor, like: gl.tensor) -> gl.tensor:
    pieces = gl.reshape(flat, (like.shape[0] // 64, like.shape[1] // 8, 4, 8, 4, 2, 2))
    sums = gl.reshape(gl.permute(pieces, (0, 2, 5, 3, 1, 4, 6)), like.shape)
    return gl.convert_layout(sums, like.type.layout, assert_trivial=True)
