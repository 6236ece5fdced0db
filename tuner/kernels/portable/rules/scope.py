"""How widely a target is searched, and the bounds on tiles' times that narrow the search."""

from functools import cached_property

from gemmtune.tuner.arithmetic import ceil_div
from gemmtune.tuner.hardware.lowering import WARPGROUP_M
from gemmtune.tuner.hardware.rates import LOAD_BYTES_PER_CLOCK
from gemmtune.tuner.kernels.portable.geometry import oriented_tile, tile_count
from gemmtune.tuner.values import AnyProblem, Config, Device, Problem, TritonVersion

from .target import LayerTarget

# Starting a program, filling its pipeline and storing its tile.
_PROGRAM_CLOCKS = 1000
# The round trips through L2 to write split-K partial sums and to read them back.
_REDUCTION_CLOCKS = 2000
_LAUNCH_CLOCKS = 4000
# Hopper and Blackwell reach about this share of their peak through plain mma.
SYNCHRONOUS_SHARE = 0.6
_FEW_SPLITS, _MAX_SPLITS = 8, 32
_MIN_SPLIT_GAIN = 1.03


class Bounds:
    def __init__(self, device: Device, problem: Problem) -> None:
        self._problem = problem
        self._has_async_mma = device.has_asynchronous_mma
        self._cores = device.core_count
        clocks_per_second = device.clock_ghz * 1e9
        self._flops_per_clock = device.peak_flops(problem.dtype) / self._cores / clocks_per_second
        self._memory_clocks = (
            problem.total_bytes / device.memory_bytes_per_second * clocks_per_second
        )
        self._splits: dict[tuple[int, int, bool], dict[int, float]] = {}

    def splits(self, config: Config) -> dict[int, float]:
        """Each split_k that fills the cores better than none, with its time."""
        key = config.block_m, config.block_n, config.swap_ab
        if key not in self._splits:
            self._splits[key] = self._find_splits(config)
        return self._splits[key]

    def core_clocks(self, config: Config) -> float:
        """The busiest core's work under the best split, as if memory were no limit."""
        return min(self.splits(config).values())

    def clocks(self, config: Config) -> float:
        return _LAUNCH_CLOCKS + max(self.core_clocks(config), self._memory_clocks)

    def _find_splits(self, config: Config) -> dict[int, float]:
        problem, cores = self._problem, self._cores
        m, n = config.block_m, config.block_n
        rate = self._flops_per_clock
        if self._has_async_mma and oriented_tile(config)[0] < WARPGROUP_M:
            rate *= SYNCHRONOUS_SHARE
        per_k = max(2 * m * n / rate, (m + n) * problem.dtype.bytes / LOAD_BYTES_PER_CLOCK)
        loop = per_k * problem.k
        partial = m * n * problem.dtype.accumulator.bytes / LOAD_BYTES_PER_CLOCK

        def clocks(whole: int, shared: int, parts: int) -> float:
            waves = ceil_div(shared * parts, cores)
            reduction = _REDUCTION_CLOCKS + (waves + parts) * partial if parts > 1 else 0
            whole_waves = whole // cores * (loop + _PROGRAM_CLOCKS)
            return whole_waves + waves * (loop / parts + _PROGRAM_CLOCKS) + reduction

        tiles = tile_count(problem, config)
        found = {1: (unsplit := clocks(0, tiles, 1))}
        if tail := tiles % cores:
            for parts in _part_counts(tail, cores, _MAX_SPLITS if tiles < cores else _FEW_SPLITS):
                if (time := clocks(tiles - tail, tail, parts)) * _MIN_SPLIT_GAIN < unsplit:
                    found[parts] = time
        best = min(found.values())
        return {parts: time for parts, time in found.items() if parts == 1 or time < 1.5 * best}


def _part_counts(tiles: int, cores: int, most: int) -> list[int]:
    """Split-K factors that fill half a wave or one, and small ones that fill two or three."""
    counts = {min(cores // (2 * tiles), most), min(cores // tiles, most)}
    counts |= {parts for waves in (2, 3) if (parts := waves * cores // tiles) <= _FEW_SPLITS}
    return sorted(parts for parts in counts if parts > 1)


class Scope(LayerTarget):
    def __init__(
        self,
        device: Device,
        problem: AnyProblem,
        triton: TritonVersion,
        exhaustive: bool,
        plain: bool,
        brief: bool,
        for_hints: bool = False,
    ) -> None:
        super().__init__(device, problem, triton)
        # Keep what is merely unlikely to win.
        self.exhaustive = exhaustive
        # AMD's tuned tables (aiter) hold winners on CDNA that the estimates here rule out: more
        # warps than tiles, tiles taller than M, and more splits than it takes to fill the cores.
        self.is_widened = exhaustive and device.is_cdna and not for_hints
        # Use only the knobs that every Triton GEMM has.
        self.plain = plain
        # Leave out pointer loads wherever TMA nearly always wins, for an answer in half the time.
        self.brief = brief
        self.bounds = Bounds(device, self.problem)

    @cached_property
    def unwidened(self) -> "Scope":
        options = self.exhaustive, self.plain, self.brief
        return Scope(self.device, self.layer.problem(), self.triton, *options, for_hints=True)
