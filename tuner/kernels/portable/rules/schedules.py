"""Which tile schedules are worth timing: persistence, split-K and tile order."""

from collections.abc import Sequence
from functools import lru_cache

from gemmtune.tuner.arithmetic import ceil_div, is_power_of_two
from gemmtune.tuner.hardware.lowering import WARPGROUP_M
from gemmtune.tuner.kernels.portable import geometry
from gemmtune.tuner.values import Config

from .pipeline import deep_stage_counts, shared_memory_suffices
from .scope import Scope
from .tiles import pruned

_DEFAULT_GROUP = Config().group_m
_OTHER_GROUPS = (1, 4, 16)
_CHIPLET_CHUNK = 32
# A split-K slice with fewer K steps than this spends its time filling the pipeline.
_MIN_STEPS_IN_PART = 2
# A CDNA core holds several small programs at once, so a split can pay well past one wave.
_MAX_CDNA_SPLITS, _MAX_CDNA_SPLIT_WAVES = 16, 16


def persistence(scope: Scope, config: Config) -> Sequence[bool]:
    return (False, True) if _can_gain_by_persistence(scope, config) else (False,)


def _can_gain_by_persistence(scope: Scope, config: Config) -> bool:
    """Overlapping a tile's store with the next tile's loads takes TMA and one accumulator."""
    dot_m, _, extra = geometry.oriented_tile(config)
    return (
        config.is_tma_allowed
        and dot_m >= WARPGROUP_M
        and not extra
        and _has_several_waves(scope, config)
    )


def epilogues(scope: Scope, config: Config) -> Sequence[bool]:
    """A split epilogue is tried where it frees the shared memory for one more stage."""
    if not config.persistent:
        return (False,)
    whole, halved = (
        max(deep_stage_counts(scope, config._replace(split_epilogue=split)), default=0)
        for split in (False, True)
    )
    return (False, True) if halved > whole else (False,)


def splits(scope: Scope, config: Config) -> Sequence[int]:
    if scope.plain:
        return (1,)
    if scope.is_widened:
        return sorted({*_filling_splits(scope, config), *_even_splits(scope, config)})
    return _filling_splits(scope, config)


def _even_splits(scope: Scope, config: Config) -> Sequence[int]:
    tiles = geometry.tile_count(scope.problem, config)
    return _even_part_counts(
        ceil_div(scope.problem.k, config.block_k),
        min(_MAX_CDNA_SPLITS, _MAX_CDNA_SPLIT_WAVES * scope.device.core_count // tiles),
    )


@lru_cache(maxsize=1024)
def _even_part_counts(steps: int, most: int) -> Sequence[int]:
    """The powers of two, and the counts that leave no part short, such as 7 for 28 steps."""
    counts = range(2, min(most, steps) + 1)
    return [parts for parts in counts if is_power_of_two(parts) or steps % parts == 0]


def _filling_splits(scope: Scope, config: Config) -> Sequence[int]:
    # With TMA, only the persistent kernel gains by splitting a tail.
    if config.is_tma_allowed and not config.persistent and _has_several_waves(scope, config):
        return (1,)
    useful = scope.bounds.splits(config)
    if len(useful) == 1 or not _is_likely_finalist(scope, config):
        return (1,)
    steps = ceil_div(scope.problem.k, config.block_k)
    return [parts for parts in useful if parts == 1 or parts * _MIN_STEPS_IN_PART <= steps]


@pruned("shared-memory", "split_k")
def reduction_fits(scope: Scope, config: Config) -> str | None:
    """Only a persistent kernel needs more shared memory when it splits."""
    if config.split_k > 1 and config.persistent:
        return shared_memory_suffices.check(scope, config)
    return None


def tails(scope: Scope, config: Config) -> Sequence[bool]:
    """Full waves keep every core busy as they are, so only a widened space splits them."""
    if config.split_k == 1 or not _has_several_waves(scope, config):
        return (False,)
    if scope.is_widened and config.split_k in _even_splits(scope, config):
        return (False, True) if config.split_k in _filling_splits(scope, config) else (False,)
    return (True,)


def groups(scope: Scope, config: Config) -> Sequence[int]:
    """A group_m changes the tile order only if M has enough tiles to fill the group."""
    m_tiles = ceil_div(scope.problem.m, config.block_m)
    others = [group for group in _OTHER_GROUPS if m_tiles > min(group, _DEFAULT_GROUP)]
    if others and scope.problem.n > config.block_n and _is_worth_reordering(scope, config):
        return sorted([_DEFAULT_GROUP, *others])
    return (_DEFAULT_GROUP,)


def chunks(scope: Scope, config: Config) -> Sequence[int]:
    is_tried = (
        scope.device.chiplet_count > 1
        and not scope.plain
        and config.group_m == _DEFAULT_GROUP
        and _has_several_waves(scope, config)
        and _is_worth_reordering(scope, config)
    )
    return (0, _CHIPLET_CHUNK) if is_tried else (0,)


def _is_worth_reordering(scope: Scope, config: Config) -> bool:
    """Tile order hardly interacts with AMD's options, so it is not multiplied by them."""
    has_options = config.waves_per_eu != 0 or config.kpack != 1
    return not has_options and _is_likely_finalist(scope, config)


def _has_several_waves(scope: Scope, config: Config) -> bool:
    return geometry.tile_count(scope.problem, config) > scope.device.core_count


def _is_likely_finalist(scope: Scope, config: Config) -> bool:
    """A schedule can decide the winner only with a deep pipeline and the tile's best loads."""
    if scope.exhaustive:
        return True
    prefers_tma = scope.can_use_tma and not scope.plain and config.block_m >= WARPGROUP_M
    if prefers_tma and not config.is_tma_allowed:
        return False
    return config.num_stages in deep_stage_counts(scope, config)
