"""Chooses between the model's best config and those that won on nearby problems."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache

from gemmtune.tuner.errors import UnsupportedProblemError
from gemmtune.tuner.ranking import Ranking, rank
from gemmtune.tuner.ranking.predictor import ignored_fields, model_for
from gemmtune.tuner.results.evidence import SIZES
from gemmtune.tuner.space import NativeSpace
from gemmtune.tuner.space.native.geometry import can_use_tma, tile_count
from gemmtune.tuner.space.native.resources import shared_bytes
from gemmtune.tuner.values import (
    BUILTIN_KERNEL,
    Config,
    Device,
    Measurement,
    Problem,
    Recommendation,
    Source,
    TritonVersion,
)

_KEPT_CONFIGS = 32
# How much slower than its own choice the model may think a neighbour's winner, and still be
# overruled. A measurement says most where the tiles fall on the cores just as they did there.
_BENEFIT, _SAME_GRID_BENEFIT = 1.02, 1.08
# Our models know neither a device that was never measured, nor another kernel.
_BENEFIT_OVER_A_GUESS = 1.3


def recommend_unmeasured(
    device: Device,
    problem: Problem,
    triton: TritonVersion,
    kernel: str,
    neighbours: Sequence[tuple[Measurement, bool]],
    barred: Collection[Config],
) -> Recommendation:
    """`neighbours` are winners, each with whether it is stale. `barred` holds binary families."""
    plain = kernel != BUILTIN_KERNEL
    space = NativeSpace(device, problem, triton, plain=plain)
    config, estimate, basis = _predict(space, barred)
    for winner, stale in sorted(
        neighbours, key=lambda each: (each[1], _distance(problem, each[0]))
    ):
        if winner.config.binary_family not in barred and _carries_over(space, winner, estimate):
            basis = f"measured on {device.name} for {winner.problem}, not for this problem"
            return Recommendation(
                winner.config,
                kernel,
                Source.NEAREST,
                winner.toolchain.triton,
                basis,
                stale=stale,
                nearest=winner.problem,
            )
    if plain:
        basis += f", carried over from our kernel to {kernel}"
    return Recommendation(
        config, kernel, Source.PREDICTED, triton, f"not measured: ranked first by {basis}"
    )


def _predict(space: NativeSpace, barred: Collection[Config]) -> tuple[Config, float, str]:
    scope = space.scope
    ranking = _best_few(space.device, space.problem, scope.triton, scope.plain)
    if all(config.binary_family in barred for config in ranking.configs):
        ranking = rank(space)
    for config, estimate in zip(ranking.configs, ranking.estimates_us, strict=True):
        if config.binary_family not in barred:
            return config, estimate, ranking.basis
    raise UnsupportedProblemError(f"every config for {space.problem} is on record as failing")


@lru_cache(maxsize=4096)
def _best_few(device: Device, problem: Problem, triton: TritonVersion, plain: bool) -> Ranking:
    unvaried = ignored_fields(device)
    whole = rank(NativeSpace(device, problem, triton, plain=plain, brief=True, unvaried=unvaried))
    return Ranking(whole.configs[:_KEPT_CONFIGS], whole.estimates_us[:_KEPT_CONFIGS], whole.basis)


def _distance(problem: Problem, neighbour: Measurement) -> tuple[float, Problem]:
    ratios = (getattr(problem, size) / getattr(neighbour.problem, size) for size in SIZES)
    return sum(abs(math.log(ratio)) for ratio in ratios), neighbour.problem


def _carries_over(space: NativeSpace, winner: Measurement, best_estimate: float) -> bool:
    device, problem, config = space.device, space.problem, winner.config
    loses_tma = config.is_tma_allowed and not can_use_tma(device, problem)
    if loses_tma or space.illegalities(config):
        return False
    # Rows that are aligned otherwise can need more scratch space than they did there.
    if shared_bytes(space.scope, config) > device.shared_bytes_per_block:
        return False
    if space.scope.plain or model_for(device) is None:
        benefit = _BENEFIT_OVER_A_GUESS
    elif tile_count(problem, config) == tile_count(winner.problem, config):
        benefit = _SAME_GRID_BENEFIT
    else:
        benefit = _BENEFIT
    return rank(space, [config]).estimates_us[0] <= best_estimate * benefit
