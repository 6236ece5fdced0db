"""The shared memory that Triton allocates for a config of our kernel."""

from typing import NamedTuple

from gemmtune.tuner.values import Config, Device, Problem, Vendor

from . import geometry
from .lowering import GROUP_ROWS, Lowering, lowering_of
from .target import Target

_BARRIER_BYTES = 8
# A narrower load cannot be copied asynchronously, and is not buffered ahead.
_LEAST_PIPELINED_BYTES = 4
# A layout conversion goes through shared memory in rounds of at most about this size.
_CONVERSION_BYTES = 32768
_MOST_JOIN_BUFFERS = 4
# Rows are padded against bank conflicts where AMD's asynchronous copies are on: by this
# share for an operand that runs along K, and by twice as much for one that does not.
_AMD_PADDING = {"gfx950": 1 / 32, "gfx1250": 1 / 16}


class Need(NamedTuple):
    """Padding and scratch space depend on layouts that only the compiler knows."""

    # What the binary cannot do without: over the limit, the config is illegal.
    least: int
    likely: int


class _Operand(NamedTuple):
    size: int
    is_pipelined: bool
    runs_along_k: bool


class _Profile(NamedTuple):
    """All that does not depend on the stage count, so that trying each count is cheap."""

    one_stage: Need
    two_stages: Need
    each_further_stage: Need
    # The epilogue either reuses the loop's memory, or needs its own beside it.
    reused: Need
    beside: Need
    beside_when_split: int
    # To move a partial sum between the accumulator's layout and memory's.
    join_scratch: int


def shared_need(target: Target, config: Config) -> Need:
    key = (
        config[:4],
        config.is_tma_allowed,
        config.swap_ab,
        config.persistent,
        config.split_epilogue,
    )
    if not target.is_nvidia:
        return target.remembered(
            (key, config.num_stages, config.matrix_instr_nonkdim), _amd, config
        )
    one, two, further, reused, beside, when_split, scratch = target.remembered(key, _nvidia, config)
    least, likely = one
    if (more := config.num_stages - 2) >= 0:
        least, likely = two.least + more * further.least, two.likely + more * further.likely
    if config.split_k > 1:
        partial = config.block_m * config.block_n * target.sum_bytes
        fetched = partial * join_buffers(target.device, target.problem, config)
        likely = max(likely, fetched, scratch) + when_split
    # With one stage, nothing is loaded while a tile is stored.
    least = max(least, reused.least) + beside.least if more >= 0 else max(least, reused.least)
    return Need(least, max(likely, reused.likely) + beside.likely)


def is_pipelined(target: Target) -> bool:
    """If not, every stage count gives one binary."""
    widest = max(target.a_load_bytes, target.b_load_bytes)
    return widest >= _LEAST_PIPELINED_BYTES or _pipelines_any_width(target)


def join_buffers(device: Device, problem: Problem, config: Config) -> int:
    """Partial sums that are fetched ahead, into the shared memory that the main loop has left."""
    if config.split_k == 1 or device.vendor is not Vendor.NVIDIA:
        return 0
    stage = (config.block_m + config.block_n) * config.block_k * problem.dtype.bytes
    partial = config.block_m * config.block_n * problem.dtype.accumulator.bytes
    room = min(stage * (config.num_stages - 1), device.shared_bytes_per_block)
    return min(max(room, 0) // partial, _MOST_JOIN_BUFFERS)


def _operands(target: Target, config: Config) -> tuple[_Operand, _Operand]:
    """In the kernel's order."""
    layout, depth = target.problem.layout, config.block_k * target.item_bytes
    a = _Operand(
        config.block_m * depth, target.a_load_bytes >= _LEAST_PIPELINED_BYTES, layout[0] == "n"
    )
    b = _Operand(
        config.block_n * depth, target.b_load_bytes >= _LEAST_PIPELINED_BYTES, layout[1] == "t"
    )
    return (b, a) if config.swap_ab else (a, b)


def _nvidia(target: Target, config: Config) -> _Profile:
    lowering, (x, y) = lowering_of(target, config), _operands(target, config)
    by_tma = geometry.loads_by_tma(target.device, target.problem, config)
    barriers = 2 * _BARRIER_BYTES if by_tma or lowering.kind == "tcgen05" else 0
    peeled = 0
    if config.persistent and lowering.kind == "tcgen05" and target.item_bytes > 2:
        # The first step is peeled off the loop, with transposed copies of its own.
        peeled = sum(each.size for each in (x, y) if not each.runs_along_k)

    def loop(stages: int) -> Need:
        if not lowering.is_asynchronous and (stages == 1 or not is_pipelined(target)):
            least = likely = max(x.size, y.size)  # they take turns in one buffer
        else:
            x_least, x_likely = _nvidia_buffers(target, lowering, stages, by_tma, x, is_x=True)
            y_least, y_likely = _nvidia_buffers(target, lowering, stages, by_tma, y, is_x=False)
            least, likely = (
                x.size * x_least + y.size * y_least,
                x.size * x_likely + y.size * y_likely,
            )
        return Need(least, likely + peeled + barriers * (stages + 1))

    two, three = loop(2), loop(3)
    further = Need(three.least - two.least, three.likely - two.likely)
    epilogue = _nvidia_epilogue(target, config, lowering, by_tma)
    rows, cols, _ = geometry.oriented_tile(config)
    sums = rows * cols * target.sum_bytes
    scratch = sums if lowering.is_asynchronous else min(sums, _CONVERSION_BYTES)
    return _Profile(loop(1), two, further, *epilogue, scratch)


def _nvidia_epilogue(
    target: Target, config: Config, lowering: Lowering, by_tma: bool
) -> tuple[Need, Need, int]:
    """A profile's `reused`, `beside` and `beside_when_split`."""
    nothing = Need(0, 0)
    rows, cols, extra = geometry.oriented_tile(config)
    row_bytes = rows * target.out_bytes
    if not (by_tma and geometry.stores_by_tma(target.device, target.problem, config)):
        scratch = Need(0, _store_scratch_bytes(target, lowering, rows * cols, rows))
        return (nothing, scratch, 0) if config.persistent else (scratch, nothing, 0)
    # Sums that need no conversion are staged before the loop's buffers are given up.
    is_unconverted = target.problem.out_dtype is target.problem.dtype.accumulator
    staged = row_bytes * (cols // 2 if config.split_epilogue else cols)
    if config.persistent:
        # Blackwell halves a 64-row accumulator through shared memory.
        halving = config.split_epilogue and lowering.kind == "tcgen05" and rows == lowering.m == 64
        more = _CONVERSION_BYTES // 2 * halving + row_bytes * extra
        if config.split_epilogue and lowering.kind == "fma":
            more += min(rows * cols * target.sum_bytes, _CONVERSION_BYTES)
        if config.split_epilogue and lowering.kind == "tcgen05" and is_unconverted:
            more += staged  # both halves are staged at once
        return (
            nothing,
            Need(staged, staged + more),
            staged * (config.split_epilogue and is_unconverted),
        )
    if is_unconverted:
        return Need(staged, 0), Need(0, staged + row_bytes * extra), 0
    return Need(staged, staged), nothing, 0


def _store_scratch_bytes(target: Target, lowering: Lowering, elements: int, rows: int) -> int:
    """To move a tile from the accumulator's layout into that of a store through pointers."""
    whole = elements * target.out_bytes
    if lowering.is_asynchronous and target.out_bytes >= 4:
        return whole
    # Narrow stores take larger rounds, except from the shorter wgmma tiles.
    is_narrow = target.problem.n * target.out_bytes % 8 != 0
    if is_narrow and (lowering.kind != "wgmma" or rows > 2 * GROUP_ROWS):
        return min(whole, max(2 * elements, _CONVERSION_BYTES))
    return min(whole, _CONVERSION_BYTES)


def _nvidia_buffers(
    target: Target, lowering: Lowering, stages: int, by_tma: bool, operand: _Operand, *, is_x: bool
) -> tuple[int, int]:
    """The least and the likely number of copies of one operand's block."""
    ahead = max(stages - 1, 1)
    if not operand.is_pipelined:
        return 1, 2 if lowering.kind == "tcgen05" else 1
    if (
        lowering.kind == "fma"
    ):  # wants x along K and y across it, and copies what TMA gives otherwise
        return ahead, ahead + (by_tma and operand.runs_along_k != is_x)
    is_awkward = not operand.runs_along_k and target.item_bytes != 2
    if lowering.kind == "mma":
        return (1 if is_awkward and target.item_bytes == 1 and not by_tma else ahead), ahead
    if not is_awkward:
        return stages, stages
    # The wide instructions transpose only 16-bit types, so others pass through registers.
    if lowering.kind == "tcgen05":
        return 1, stages + (target.item_bytes > 1)
    return (ahead, ahead + 1) if by_tma else (1, 1 if target.item_bytes == 1 else stages)


def _amd(target: Target, config: Config) -> Need:
    least, likely = _amd_loop(target, config)
    if geometry.regroups_stores(target.device, target.problem):
        tile = config.block_m * config.block_n * target.out_bytes
        likely = max(likely, min(tile, _CONVERSION_BYTES))
    return Need(least, likely)


def _amd_loop(target: Target, config: Config) -> Need:
    lowering, (x, y) = lowering_of(target, config), _operands(target, config)
    arch, dtype, stages = target.device.arch, target.problem.dtype, max(config.num_stages, 1)
    larger = max(x.size, y.size)
    if lowering.kind == "fma" and target.item_bytes < 4:
        # Unless a packed dot instruction serves the type, it is widened to f32 and not pipelined.
        widened = larger * 4 // target.item_bytes
        is_certain = dtype.is_float8 or arch == "gfx1250"
        packed = (x.size + y.size) * (stages - 1)
        return Need(widened, widened) if is_certain else Need(larger, max(widened, packed))
    copies_directly = arch in _AMD_PADDING and target.compiler.copies_asynchronously_on_amd
    padding = _AMD_PADDING[arch] if copies_directly else 0

    def padded(operand: _Operand) -> int:
        return int(operand.size * (1 + padding * (1 if operand.runs_along_k else 2)))

    if stages == 1 or not is_pipelined(target):
        # An operand that no two warps share can go straight to registers.
        is_thin = config.block_k * target.item_bytes <= 64
        return Need(min(x.size, y.size) if is_thin else larger, max(padded(x), padded(y)))
    buffers = stages if copies_directly else stages - 1
    least = sum(each.size for each in (x, y) if each.is_pipelined) * buffers
    if _pipelines_any_width(target):
        return Need(max(least, larger), (padded(x) + padded(y)) * buffers)
    widening = 2 if dtype.is_float8 and lowering.m * lowering.k <= 256 else 1
    return Need(
        least, least + widening * sum(each.size for each in (x, y) if not each.is_pipelined)
    )


def _pipelines_any_width(target: Target) -> bool:
    if target.device.arch == "gfx950":
        return target.compiler.copies_asynchronously_on_amd
    return not target.is_nvidia and not target.device.is_cdna
