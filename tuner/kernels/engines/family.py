"""The engines' kernels, as a family. Their code is the installed engine's, and so is their hash."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from gemmtune.tuner.errors import UnsupportedProblemError
from gemmtune.tuner.kernels.base import (
    Candidates,
    Case,
    Family,
    Guess,
    Neighbourhood,
    SpaceOptions,
)
from gemmtune.tuner.ops.ssm import StateUpdate
from gemmtune.tuner.space.base import Explanation
from gemmtune.tuner.values import (
    AnyConfig,
    AnyProblem,
    Knobs,
    Measurement,
    Rejection,
    Verdict,
)
from gemmtune.tuner.values.launch import Kernel, Tunable

from . import state_update
from .cost import rank
from .footprint import Tile, lowering_of, shared_bytes, target_for
from .kernels import (
    BLOCK_M,
    BLOCK_N,
    GROUP_M,
    KERNELS,
    EngineKernel,
    EngineVariant,
    Part,
    product_of,
    unpaired,
)
from .legality import objections
from .modules import installed_hash, tunable_for
from .space import Axes, axes_for, rows_for, why_pruned

# A nearby winner may be estimated this much slower than the first row, since it was measured.
_NEARBY_SLACK = 1.1


class EngineFamily(Family):
    """The family of one GEMM kernel. A case does not name its kernel, so each has its own."""

    def __init__(self, kernel: EngineKernel) -> None:
        self.kernel = kernel

    def owns(self, kernel: str, problem: AnyProblem | None) -> bool:
        return kernel == self.kernel.name

    def load(self, kernel: str) -> Tunable:
        return tunable_for(self.kernel)

    def hash_of(self, kernel: Kernel | Tunable) -> str:
        return installed_hash(self.kernel)

    def objections(self, case: Case, config: AnyConfig) -> list[Rejection]:
        variant = EngineVariant.of(self.kernel, case.problem)
        target = target_for(case.device, variant.dtype, case.triton)
        up, down = unpaired(config.to_json())
        if down is None or self.kernel.name != "sglang.moe":
            return objections(variant, config.to_json(), target)
        # The down product's K is the experts' width, which one scale block may cover.
        of_down = replace(variant, k=case.problem.params["n"])
        return [*objections(variant, up, target), *objections(of_down, down, target)]

    def explain(self, case: Case, config: AnyConfig, options: SpaceOptions) -> Explanation:
        if illegal := self.objections(case, config):
            return Explanation(config, tuple(illegal))
        shape, variant = (
            product_of(self.kernel, case.problem),
            EngineVariant.of(self.kernel, case.problem),
        )
        target, row = target_for(case.device, variant.dtype, case.triton), config.to_json()
        if self.kernel.passes_over(row):
            unused = Rejection(Verdict.PRUNED, "unused", "vLLM takes only a down row with USE_TMA")
            return Explanation(config, (unused,))
        tile = Tile.of(target, variant, row)
        reasons = why_pruned(target, variant, axes_for(target, variant, shape), row)
        lowering, need = lowering_of(target, variant, tile), shared_bytes(target, variant, tile)
        return Explanation(config, tuple(reasons), lowering.kind, lowering.shape, need.likely)

    def candidates(self, case: Case, options: SpaceOptions) -> Candidates:
        options.require_native_rules(self.kernel.name)
        shape, variant = (
            product_of(self.kernel, case.problem),
            EngineVariant.of(self.kernel, case.problem),
        )
        target = target_for(case.device, variant.dtype, case.triton)
        axes = axes_for(target, variant, shape)
        if not (rows := rows_for(target, variant, axes)):
            raise UnsupportedProblemError(f"{case.device.name} can launch no row for it")
        return Candidates(rank(target, variant, shape, rows), _Steps(axes))

    def guess(
        self, case: Case, nearby: Sequence[Measurement], is_barred: Callable[[AnyConfig], bool]
    ) -> Guess:
        """A nearby winner whose tile suits this token count, or else the model's first row."""
        ranking = self.candidates(case, SpaceOptions()).ranking
        estimates = ranking.by_config()
        for winner in nearby:
            if estimates.get(winner.config, math.inf) <= _NEARBY_SLACK * ranking.estimates_us[0]:
                return Guess(winner.config, nearest=winner)
        for row in ranking.configs:
            if not is_barred(row):
                return Guess(row, ranking.basis)
        raise UnsupportedProblemError(f"every row is barred for {case.problem}")


class StateUpdateFamily(EngineFamily):
    def objections(self, case: Case, config: AnyConfig) -> list[Rejection]:
        return state_update.objections(config.to_json(), case.device)

    def explain(self, case: Case, config: AnyConfig, options: SpaceOptions) -> Explanation:
        return Family.explain(self, case, config, options)

    def candidates(self, case: Case, options: SpaceOptions) -> Candidates:
        options.require_native_rules(self.kernel.name)
        if case.problem.op != StateUpdate.op:
            raise UnsupportedProblemError(f"{self.kernel.name} does not do {case.problem.op}")
        ranking = state_update.rank(StateUpdate.of(case.problem), case.device)
        return Candidates(ranking, _Everything(ranking.configs))


FAMILIES = [
    (StateUpdateFamily if kernel.part is Part.STATE_UPDATE else EngineFamily)(kernel)
    for kernel in KERNELS.values()
]


class _Everything(Neighbourhood):
    """For a space that is small enough to time whole."""

    def __init__(self, rows: Sequence[Knobs]) -> None:
        self._rows = rows

    def always_tried_beside(self, leader: Knobs) -> Sequence[Knobs]:
        return self._rows


class _Steps(Neighbourhood):
    def __init__(self, axes: Axes) -> None:
        self._axes = axes

    def tile_of(self, config: Knobs) -> tuple[int, int]:
        return config[BLOCK_M], config[BLOCK_N]

    def are_neighbours(self, one: Knobs, other: Knobs) -> bool:
        """Tiles with a side in common. The model picks among these."""
        return bool(one[BLOCK_M] == other[BLOCK_M] or one.get(BLOCK_N) == other.get(BLOCK_N))

    def always_tried_beside(self, leader: Knobs) -> list[Knobs]:
        """One step along each knob, and every other group, which the model cannot tell apart."""
        # The leader may be the engine's own row, with knobs and values that the space lacks.
        start = Knobs({knob: leader.get(knob, values[0]) for knob, values in self._axes.items()})
        return [
            start.replace(**{knob: value})
            for knob, values in self._axes.items()
            for value in (values if knob == GROUP_M else _beside(values, start[knob]))
        ]


def _beside(values: Sequence[int], value: int) -> list[int]:
    below = [other for other in values if other < value]
    above = [other for other in values if other > value]
    return below[-1:] + above[:1]
