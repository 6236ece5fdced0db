"""The phases in which an engine's tables are tuned. Each depends on the winners of the last."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gemmtune.tuner.errors import InputError, printable
from gemmtune.tuner.kernels.engines import KERNELS, Part
from gemmtune.tuner.kernels.engines.kernels import BLOCK_M, Row, paired, unpaired
from gemmtune.tuner.kernels.engines.modules import can_tune
from gemmtune.tuner.ops.moe import MoeLayer
from gemmtune.tuner.search.strategies import Phase, Rivals, Winners
from gemmtune.tuner.tables.engines import edges_between
from gemmtune.tuner.values import AnyConfig, AnyProblem, Device, Knobs, OpProblem
from gemmtune.tuner.workloads.engines import Serving, read_engine_workload

# The searches get this share of a budget. The rest is kept for the counts between the keys.
_SEARCH_SHARE = 0.8
# Neighbouring keys with different rows end up no further apart than this factor.
_WIDEST_GAP = 1.1

_Counts = Mapping[OpProblem, int]

_log = logging.getLogger(__name__)


class EngineTuning:
    def __init__(self, files: Sequence[Path], serving: Serving, only: Sequence[str]) -> None:
        """`only` has the kernels that were asked for. Their tables are tuned even if unread."""
        own = [name for name, kernel in KERNELS.items() if kernel.engine is serving.engine]
        if foreign := set(only).difference(own):
            raise InputError(f"{min(foreign)} is not one of the engine's kernels: {', '.join(own)}")
        self._files, self._serving, self._only = files, serving, only
        # Read once now, so that bad input is refused before any worker starts.
        found = {kernel for kernel, _ in read_engine_workload(files, serving).counts}
        has_experts = any(KERNELS[name].is_moe for name in found)
        usable = [n for n in own if n in found or (has_experts and KERNELS[n].is_moe)]
        self.kernels = tuple(only or (name for name in usable if can_tune(KERNELS[name])))

    def phases(self, devices: Sequence[Device], winners: Winners) -> Iterator[Phase]:
        up, down = self._problems(devices)
        names = [device.name for device in devices]
        yield Phase(up, share=_SEARCH_SHARE / (1 + bool(down)))
        down_phase = _down_phase(down, names, winners)
        if down:
            yield replace(down_phase, share=_SEARCH_SHARE if up else 1)

        def with_down_row(device: str, problem: AnyProblem) -> AnyConfig | None:
            row = winners(device, problem)
            if row is None or not down or problem.op != MoeLayer.op:
                return row
            first, second = unpaired(row.to_json())
            better = winners(device, _down_problem(problem, first))
            return Knobs(paired(first, better.to_json() if better else second))

        keys: list[AnyProblem] = list(up)
        edges = _at_the_edges(keys, names, with_down_row, is_first=True)
        while edges:
            yield Phase(counts := {problem: 1 for _, problem in edges}, edges, searches=False)
            keys += counts
            edges = _at_the_edges(keys, names, with_down_row, is_first=False)

    def _problems(self, devices: Sequence[Device]) -> tuple[_Counts, _Counts]:
        """The problems of whole layers, and those of down products."""
        workloads = [
            read_engine_workload(self._files, replace(self._serving, device=device))
            for device in devices
        ]
        if any(workload.counts != workloads[0].counts for workload in workloads):
            names = ", ".join(device.name for device in devices)
            raise InputError(f"the model's layers differ on {names}: choose one with --device")
        for remark in dict.fromkeys(r for workload in workloads for r in workload.told.remarks()):
            _log.warning("%s", printable(remark))
        phases: tuple[Counter[OpProblem], ...] = Counter(), Counter()
        unread: dict[str, None] = {}
        for (kernel, problem), count in workloads[0].counts.items():
            is_read = any(workload.backends[kernel, problem].reads_table for workload in workloads)
            if kernel in self.kernels and (is_read or self._only):
                phases[KERNELS[kernel].part is Part.MOE_DOWN][problem] += count
            elif kernel in self.kernels:
                unread[f"--kernel {kernel}"] = None
        label = self._serving.engine.label
        advice = f"give {' '.join(unread)}, or a log in which {label} looks for them"
        if unread and not any(phases):
            raise InputError(f"nothing to tune: {label} would read none of these tables; {advice}")
        if unread:
            _log.warning(
                "left out the tables that %s would not read; to tune them, %s", label, advice
            )
        if phases[0] and any(not can_tune(KERNELS[kernel]) for kernel, _ in workloads[0].counts):
            _log.warning(
                "%s's _down table is not tuned: with none, it runs the up row for both products",
                label,
            )
        return phases[0], phases[1]


def _with_tokens(problem: AnyProblem, tokens: int) -> OpProblem:
    return OpProblem(problem.op, problem.params.replace(m=tokens))


def _at_the_edges(
    keys: Iterable[AnyProblem], devices: Sequence[str], winners: Winners, *, is_first: bool
) -> Rivals:
    """Where the engine would change rows, the two keys' winners meet the engine's own rows.

    Each such count becomes a key too, so that no count gets a row that was only timed far away.
    The first round takes both sides of every edge. Later ones close in on each change of winner,
    since a row that wins by little at its key can lose by much well before the next.
    """
    by_layer: dict[OpProblem, list[int]] = defaultdict(list)
    for problem in keys:
        by_layer[_with_tokens(problem, 1)].append(problem.params["m"])
    rivals: dict[tuple[str, AnyProblem], list[AnyConfig]] = {}
    for layer, counts in by_layer.items():
        for lower, upper, middle in edges_between(counts):
            ends = [_with_tokens(layer, tokens) for tokens in (lower, upper)]
            rows = {d: [row for end in ends if (row := winners(d, end))] for d in devices}
            winner_changes = any(len(set(own)) > 1 for own in rows.values())
            if not (is_first or (winner_changes and upper > _WIDEST_GAP * lower)):
                continue
            for tokens in (middle, middle + 1) if is_first else (middle,):
                if lower < tokens < upper:
                    problem = _with_tokens(layer, tokens)
                    rivals |= {(device, problem): own for device, own in rows.items() if own}
    return rivals


def _down_phase(down: _Counts, devices: Sequence[str], winners: Winners) -> Phase:
    """A down row must have the up row's height, and beat the row that ran beside that one."""
    counts: dict[AnyProblem, int] = {}
    rivals: dict[tuple[str, AnyProblem], list[AnyConfig]] = {}
    for problem, calls in down.items():
        for device in devices:
            if row := winners(device, replace(MoeLayer.of(problem), down_only=False).problem()):
                first, second = unpaired(row.to_json())
                held = _down_problem(problem, first)
                counts[held], rivals[device, held] = calls, [Knobs(second or first)]
    return Phase(counts, rivals)


def _down_problem(problem: AnyProblem, up_row: Row) -> OpProblem:
    return replace(MoeLayer.of(problem), down_only=True, block_m=up_row[BLOCK_M]).problem()
