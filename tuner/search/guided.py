"""Times the best-ranked, then the leaders' neighbours, until gains fall inside the noise."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from gemmtune.tuner.ranking import Ranking
from gemmtune.tuner.values import Config

from .job import Times

GUIDED_FINALISTS = 4

# A compile costs as much as a hundred timings, so batches are limited by their new binaries.
_FIRST_BINARIES, _LATER_BINARIES = 7, 3
# The model errs alike on everything with one tile, so no tile may take a whole batch.
_BINARIES_PER_TILE = 2
_RUNS_PER_BINARY = 6
_LEADERS = 3
_NOISE = 1.01
_MOST_ROUNDS = 4

_Timed = tuple[float, Config]


def guided_batches(
    ranking: Ranking, hints: Sequence[Config], times: Times
) -> Iterator[Sequence[Config]]:
    """Depends only on its own proposals' times, so a resumed search retraces its steps."""
    tried: dict[Config, None] = {}
    batch = [*_take(ranking.configs, tried, _FIRST_BINARIES), *hints]
    best, rounds = math.inf, 0
    while batch:
        yield batch
        tried |= dict.fromkeys(batch)
        timed = sorted((time, config) for config in tried if (time := times.get(config)))
        if not timed:  # nothing works yet, so go on down the ranking
            batch = _take(
                (each for each in ranking.configs if each not in tried), {}, _FIRST_BINARIES
            )
            continue
        rounds += 1
        if timed[0][0] * _NOISE >= best or rounds > _MOST_ROUNDS:
            return
        best = timed[0][0]
        leaders = _leaders(timed)
        batch = _one_stage_apart(ranking, leaders, tried)
        batch += _take(_neighbours(ranking, leaders, tried), [*tried, *batch], _LATER_BINARIES)


def _leaders(timed: Sequence[_Timed]) -> list[_Timed]:
    """The fastest of each of the best few binaries."""
    leaders: dict[Config, _Timed] = {}
    for time, config in timed:
        leaders.setdefault(config.binary_family, (time, config))
    return list(leaders.values())[:_LEADERS]


def _one_stage_apart(
    ranking: Ranking, leaders: Sequence[_Timed], tried: Collection[Config]
) -> list[Config]:
    """Tried whatever the model says: it sees pipeline depth as smoother than it is."""
    untried = set(ranking.configs).difference(tried)
    nearby = (
        leader._replace(num_stages=leader.num_stages + step)
        for _, leader in leaders
        for step in (1, -1)
    )
    return [config for config in nearby if config in untried]


def _neighbours(
    ranking: Ranking, leaders: Sequence[_Timed], tried: Iterable[Config]
) -> list[Config]:
    """Each is expected to miss its estimate by as much as the leader beside it did."""
    estimates = ranking.by_config()
    expected: dict[Config, float] = {}
    for config in estimates.keys() - tried:
        for time, leader in leaders:
            if _are_neighbours(config, leader):
                guess = estimates[config] * time / estimates.get(leader, time)
                expected[config] = min(guess, expected.get(config, math.inf))
    return sorted(expected, key=lambda config: (expected[config], config))


def _are_neighbours(one: Config, other: Config) -> bool:
    """The same tile, or another with the same pipeline."""
    if one[:2] == other[:2]:
        return True
    shares_a_side = one.block_m == other.block_m or one.block_n == other.block_n
    is_mirror = one[:2] == other[1::-1]
    return (shares_a_side or is_mirror) and one.is_tma_allowed == other.is_tma_allowed


def _take(candidates: Iterable[Config], tried: Iterable[Config], binaries: int) -> list[Config]:
    """In order: what needs no compile, and the first few new binaries."""
    runs = dict.fromkeys((config.binary_family for config in tried), 0)
    limit = len(runs) + binaries
    per_tile: Counter[tuple[int, ...]] = Counter()
    taken = []
    for config in candidates:
        family = config.binary_family
        if family not in runs and len(runs) < limit and per_tile[config[:2]] < _BINARIES_PER_TILE:
            runs[family] = 0
            per_tile[config[:2]] += 1
        if runs.get(family, _RUNS_PER_BINARY) < _RUNS_PER_BINARY:
            runs[family] += 1
            taken.append(config)
    return taken
