"""An analytical estimate of the Hopper kernel's time, whose constants are fitted to an H100."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmtune.tuner.arithmetic import ceil_div
from gemmtune.tuner.ops.linear import Linear
from gemmtune.tuner.ranking.model import Array
from gemmtune.tuner.values import Device

from .variant import SWIZZLE_BYTES, Schedule, Variant


class Constants(NamedTuple):
    """Times are in microseconds. `python -m benchmarks.fit_hopper` finds these."""

    start: float = 2.54
    start_per_stage: float = 0.0338
    # Against the nominal rates.
    multiply: float = 0.698
    memory: float = 1.3
    # Each wgmma reads its rows of A again, which costs as much as this many more columns.
    columns_per_wgmma: float = 29.9
    # Consumers that share a tile and unroll fall into step, and then promote at the same time.
    lockstep: float = 1.07
    # TMA's time for a row of 128 bytes, the same for one out of bounds, and for each copy.
    row: float = 0.000339
    outside_row: float = 0.00227
    copy: float = 0.0129
    # The factor on rows that straddle cache lines.
    straddling: float = 1.43
    latency: float = 0.753
    # A consumer's own time in a K step: at least, whenever no wgmma is in flight, and for each
    # thousand elements that it promotes or loads into registers.
    step: float = 0.00215
    drain: float = 0.083
    promotion: float = 0.000854
    block_scales: float = 0.0432
    # For each tile, and for each kB of it.
    epilogue: float = 0.0444
    store: float = 0.0247
    residual: float = 0.0417
    join: float = 1.5
    join_per_kb: float = 0.0155
    # Under the power cap, time follows all the card's work, however it is shared out.
    multiply_energy: float = 1.02
    row_energy: float = 4.88e-05
    rereading: float = 0.619
    # Of the p-norm that combines bottlenecks, since they never overlap perfectly.
    sharpness: float = 2.78


class Work(NamedTuple):
    """What one config does. In `estimate_us`, each field is an array with an entry for each."""

    waves: Array
    steps: Array
    core_share: Array
    stages: Array
    stages_ahead: Array
    sharers: Array
    ping_pong: Array
    in_lockstep: Array
    # Of one K step.
    column_us: Array
    columns: Array
    parts: Array
    rows: Array
    outside_rows: Array
    copies: Array
    straddles: Array
    drains: Array
    promoted: Array
    block_scales: Array
    # Of one tile.
    tile_kb: Array
    residual: Array
    joined_kb: Array
    # At the nominal bandwidth.
    memory_us: Array
    reread_us: Array


def work_of(device: Device, layer: Linear, schedules: Sequence[Schedule]) -> Work:
    return Work(*np.array([_counts(device, layer, schedule) for schedule in schedules], float).T)


def estimate_us(work: Work, fitted: Constants) -> Array:
    def slowest(*times: Array) -> Array:
        combined: Array = sum(time**fitted.sharpness for time in times) ** (1 / fitted.sharpness)
        return combined

    w, c = work, fitted
    multiply = c.multiply * w.column_us * (w.columns + c.columns_per_wgmma * w.parts)
    multiply *= c.lockstep**w.in_lockstep
    rows = w.rows * c.straddling**w.straddles
    load = c.row * rows + c.outside_row * w.outside_rows + c.copy * w.copies
    # Between its own wgmmas a consumer waits and promotes, while the others that share multiply.
    between = c.drain * w.drains + c.promotion * w.promoted + c.block_scales * w.block_scales
    consumer = c.step + np.where(w.drains > 0, multiply / w.sharers + between, 0)
    loop = w.steps * slowest(multiply, load, consumer, c.latency / w.stages_ahead)

    epilogue = c.epilogue + (c.store + c.residual * w.residual) * w.tile_kb
    epilogue += c.join * (w.joined_kb > 0) + c.join_per_kb * w.joined_kb
    # With ping-pong, the other consumer's main loop hides every epilogue but the last.
    hidden = w.ping_pong * (w.waves - 1) * np.minimum(epilogue, (loop + epilogue) / 2)
    busy = w.waves * (loop + epilogue) - hidden

    step_energy = c.multiply_energy * w.column_us * w.columns + c.row_energy * rows
    powered = w.waves * w.core_share * w.steps * step_energy
    memory = c.memory * w.memory_us + c.rereading * w.reread_us
    return c.start + c.start_per_stage * w.stages + slowest(busy, powered, memory)


def _counts(device: Device, layer: Linear, schedule: Schedule) -> tuple[float, ...]:
    """The fields of `Work`, in its order."""
    spec, gemm = Variant.of(layer, schedule), layer.gemm
    units = math.prod(schedule.tile_counts(gemm)) * schedule.split_k
    waves = ceil_div(units, device.core_count)
    flops_per_us = device.peak_flops(gemm.dtype) / device.core_count / 1e6
    bytes_per_us = device.memory_bytes_per_second / 1e6
    outside = max(schedule.block_m - gemm.m, 0) + max(schedule.block_n - gemm.n, 0)
    drains = float(spec.A_IN_REGISTERS)
    if spec.PROMOTES:
        drains = sum(new == old for new, old in enumerate(spec.RETIRED[:-1])) / spec.UNROLL
    promoted = spec.SUMS_N * spec.PROMOTES + spec.BLOCK_K * spec.A_IN_REGISTERS
    has_block_scales = spec.SCALES == "block"
    partial_kb = 4 * spec.BLOCK_M * spec.SUMS_N / 1e3
    return (
        waves,
        spec.UNROLL * ceil_div(gemm.k, spec.BLOCK_K * spec.UNROLL * schedule.split_k),
        units / (waves * device.core_count),
        spec.STAGES,
        max(spec.STAGES - (spec.UNROLL + 1) / 2, 0.5),
        spec.SHARERS,
        spec.PING_PONG,
        spec.SHARERS > 1 and spec.UNROLL > 1,
        2 * spec.BLOCK_M * spec.BLOCK_K / flops_per_us,
        spec.SUMS_N,
        spec.PARTS,
        spec.BLOCK_M + spec.SUMS_N - outside,
        outside,
        (spec.SHARERS + spec.PARTS) * (1 + has_block_scales),
        gemm.b_row_length * gemm.dtype.bytes % SWIZZLE_BYTES > 0,
        drains,
        spec.CONSUMER_M * promoted / 1e3,
        has_block_scales * drains,
        spec.BLOCK_M * spec.BLOCK_N * gemm.out_dtype.bytes / 1e3,
        spec.RESIDUAL,
        spec.SPLITS_K * (1 + schedule.split_k) * partial_kb,
        layer.product.total_bytes / bytes_per_us,
        _reread_bytes(device, layer, schedule) / bytes_per_us,
    )


def _reread_bytes(device: Device, layer: Linear, schedule: Schedule) -> float:
    """An operand that does not stay in the L2 cache is read again for each wave's rectangle."""
    product = layer.product
    m_tiles, n_tiles = schedule.tile_counts(layer.gemm)
    wave_n = min(n_tiles, device.core_count / min(schedule.group_m, m_tiles))
    wave_m = min(m_tiles, device.core_count / wave_n)
    a, b = (side * product.k * product.dtype.bytes for side in (product.m, product.n))

    def misses(held_bytes: float) -> float:
        return min(2 * held_bytes / device.l2_bytes, 1)

    again_a = a * (n_tiles / wave_n - 1) * misses(a * wave_m / m_tiles)
    return again_a + b * (m_tiles / wave_m - 1) * misses(b)
