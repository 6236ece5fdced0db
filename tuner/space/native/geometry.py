"""How a config cuts a problem up. The rules and the kernel's launch both read it from here."""

from functools import lru_cache

from gemmtune.tuner.values import Config, Device, Problem

# TMA needs every stored row, of the tensor and of a block, to be a multiple of this.
TMA_ALIGNMENT_BYTES = 16


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def round_down_to_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


@lru_cache(maxsize=1024)
def doublings(least: int, most: int) -> tuple[int, ...]:
    return tuple(least << shift for shift in range((most // least).bit_length()))


def is_power_of_two(value: int) -> bool:
    return value > 0 and value.bit_count() == 1


def oriented_tile(config: Config) -> tuple[int, int, int]:
    """The tile as the kernel holds it: rows, and the columns of each of its two accumulators."""
    rows, width = config.block_m, config.block_n
    if config.swap_ab:
        rows, width = width, rows
    cols = round_down_to_power_of_two(width)
    return rows, cols, width - cols


def tile_count(problem: Problem, config: Config) -> int:
    return problem.batch * ceil_div(problem.m, config.block_m) * ceil_div(problem.n, config.block_n)


def part_count(problem: Problem, config: Config) -> int:
    """The programs that share a split tile. Each gets at least one K step."""
    return min(config.split_k, ceil_div(problem.k, config.block_k))


def split_tile_count(device: Device, problem: Problem, config: Config) -> int:
    """The tiles whose K range is shared between programs."""
    if part_count(problem, config) == 1:
        return 0
    tiles = tile_count(problem, config)
    return tiles % device.core_count if config.split_tail else tiles


def program_count(device: Device, problem: Problem, config: Config) -> int:
    more = split_tile_count(device, problem, config) * (part_count(problem, config) - 1)
    units = tile_count(problem, config) + more
    return min(units, device.core_count) if config.persistent else units


def can_use_tma(device: Device, problem: Problem) -> bool:
    size = problem.dtype.bytes
    return (
        device.has_tma
        and problem.a_row_length * size % TMA_ALIGNMENT_BYTES == 0
        and problem.b_row_length * size % TMA_ALIGNMENT_BYTES == 0
    )


def loads_by_tma(device: Device, problem: Problem, config: Config) -> bool:
    """`is_tma_allowed` is a permission: where TMA cannot serve, the kernel uses pointers."""
    if not config.is_tma_allowed or not can_use_tma(device, problem):
        return False
    a_row = config.block_k if problem.layout[0] == "n" else _narrowest(config.block_m)
    b_row = config.block_k if problem.layout[1] == "t" else _narrowest(config.block_n)
    return min(a_row, b_row) * problem.dtype.bytes >= TMA_ALIGNMENT_BYTES


def stores_by_tma(device: Device, problem: Problem, config: Config) -> bool:
    size = problem.out_dtype.bytes
    block_row = _narrowest(config.block_n) // (2 if config.split_epilogue else 1)
    return (
        problem.n * size % TMA_ALIGNMENT_BYTES == 0
        and block_row * size >= TMA_ALIGNMENT_BYTES
        and loads_by_tma(device, problem, config)
    )


def regroups_stores(device: Device, problem: Problem) -> bool:
    """Whether the matrix unit leaves a lane fewer than 16 adjacent bytes of the output."""
    is_narrow_cdna = device.arch in ("gfx90a", "gfx942") and problem.out_dtype.bytes == 2
    return is_narrow_cdna or device.arch.startswith("gfx11")


def _narrowest(side: int) -> int:
    """The narrower of the one or two blocks that make up a tile's side."""
    return side & -side
