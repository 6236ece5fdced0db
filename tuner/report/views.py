"""Standings and answers as the page shows them."""

import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from gemmtune.tuner.kernels import races_the_vendor
from gemmtune.tuner.ops import operation_of
from gemmtune.tuner.results import Standings
from gemmtune.tuner.results.bans import Bans
from gemmtune.tuner.results.launches import is_launch, launch_finals, launch_gains
from gemmtune.tuner.results.standings import relative_times
from gemmtune.tuner.values import (
    REPLAYED,
    AnyConfig,
    AnyProblem,
    Config,
    Measurement,
    Problem,
    Recommendation,
    Status,
    Tag,
    Toolchain,
)
from gemmtune.tuner.values.measurement import UNCHECKED

from .layers import parts_of, vendor_can_run
from .snippet import launch_snippet, snippet

# Of one problem's timed configs, and of its failed ones.
MOST_CONFIGS = 40

Row = dict[str, Any]
Column = Literal["time_us", "tflops", "baseline_us", "speedup", "share"]

# The knobs that give a tile's rows and columns, as our kernels and most libraries name them.
_SIDES = [re.compile(f"b(lock_?(size_)?)?{side}", re.IGNORECASE) for side in "mn"]


def winner_view(standings: Standings) -> dict[str, Any]:
    (device, kernel, problem), winner = standings.subject, standings.ranked[0]
    return {
        "device": device,
        "kernel": kernel,
        "triton": str(winner.toolchain.triton),
        "problem": problem.to_json(),
        "flops": operation_of(problem).flops(problem) or None,
        "config": winner.config.to_short_json(),
        **config_view(winner.config),
        "time_us": winner.time_us,
        "baseline_us": winner.baseline_us,
        "stale": standings.is_stale,
        "warnings": [*winner.warnings, *standings.notes],
    }


def row_view(standings: Standings) -> Row:
    """One line of the list of problems. It has no time if no config works."""
    device, kernel, problem = standings.subject
    row = {"device": device, "kernel": kernel, **problem_view(problem)}
    if not (winner := standings.winner):
        return row
    return row | {
        **config_view(winner.config),
        **_speed_view(kernel, problem, winner.time_us, winner.baseline_us),
        "stale": standings.is_stale,
        "wrong": _wrong_counts(standings.bans)[problem, winner.toolchain],
        "unchecked": [
            w.removeprefix(UNCHECKED) for w in winner.warnings if w.startswith(UNCHECKED)
        ],
        "tuning_seconds": winner.call.seconds if winner.call else 0.0,
        **_launch_view(standings),
    }


def searched_text(kernel: str, problem: AnyProblem) -> str:
    """A report has no service, so `sources.js` searches, sorts and sums up in the same way."""
    return f"{kernel} {problem}".lower()


def search_words(search: str) -> list[str]:
    """A problem matches if its `searched_text` has them all."""
    return search.lower().split()


def sorted_rows(rows: Sequence[Row], column: Column, *, descending: bool) -> list[Row]:
    """Rows with no value come last, either way."""
    sign = -1 if descending else 1
    return sorted(rows, key=lambda row: (not row.get(column), sign * (row.get(column) or 0)))


def summary_of(rows: Sequence[Row]) -> dict[str, Any]:
    speedups = [row["speedup"] for row in rows if row.get("speedup") and row["races_vendor"]]
    return {
        "compared": len(speedups),
        "speedup": statistics.geometric_mean(speedups) if speedups else None,
        "vendor_wins": sum(speedup < 1 for speedup in speedups),
        "stale": sum(bool(row.get("stale")) for row in rows),
        "failed": sum("time_us" not in row for row in rows),
    }


def problem_view(problem: AnyProblem) -> dict[str, Any]:
    """`query` asks for the problem again. It is text, since JavaScript would turn 1.0 into 1.
    For a layer, `layer` asks for it too, in the terms of the form's controls."""
    if isinstance(problem, Problem):
        query = {name: str(value) for name, value in problem.to_json().items()}
        if problem.out_dtype is problem.dtype.default_output:
            del query["out_dtype"]
    else:
        query = {"op": problem.op, "params": json.dumps(problem.params.to_json())}
    view = {"label": str(problem), "query": query}
    if parts := parts_of(problem):
        view["layer"] = problem_view(parts[0])["query"] | parts[1]
    return view


def detail_view(standings: Standings, answer: Recommendation | None) -> dict[str, Any]:
    """All that is known of one problem."""
    device, kernel, problem = standings.subject
    times, failures = relative_times(standings), _failures(standings)
    timings = {timing.config: timing for timing in standings.ranked}
    # The fastest options on a launch's newest sample need not be its winner.
    order = times if any(map(is_launch, standings.ranked)) else sorted(times, key=times.__getitem__)
    ranking = [
        config_view(config)
        | {"time_us": times[config], "stage": timings[config].stage.value}
        | {"is_scaled": _is_scaled(timings[config], times[config], standings)}
        for config in order
    ]
    return {
        "device": device,
        "kernel": kernel,
        **problem_view(problem),
        "answer": _answer_view(standings, answer) if answer else None,
        "notes": list(standings.notes),
        "is_replayed": kernel.startswith(REPLAYED)
        or any(Tag.REPLAYED in timing.tags for timing in standings.ranked),
        "tiles": _heat_tiles(ranking),
        "timed": len(times),
        "ranking": ranking[:MOST_CONFIGS],
        "failed": len(failures),
        "failures": [
            config_view(config) | failure_view(standings, failure)
            for config, failure in list(failures.items())[:MOST_CONFIGS]
        ],
    }


def tile_view(standings: Standings) -> list[dict[str, Any]]:
    """The best config of each tile size. The winner comes first, and no other is faster."""
    times = relative_times(standings)
    best: dict[object, AnyConfig] = {}
    for config in sorted(times, key=times.__getitem__):
        if isinstance(config, Config):
            best.setdefault((config.block_m, config.block_n), config)
        elif len(best) < MOST_CONFIGS:  # a kernel with knobs of its own has no tiles to group by
            best[config] = config
    return [config_view(config) | {"time_us": round(times[config], 3)} for config in best.values()]


def record_view(standings: Standings, config: AnyConfig) -> dict[str, Any] | None:
    """What happened when the config was tried on this problem, if it was."""
    if time_us := relative_times(standings).get(config):
        timing = next(timing for timing in standings.ranked if timing.config == config)
        return {
            "status": Status.OK.value,
            "time_us": time_us,
            "is_scaled": _is_scaled(timing, time_us, standings),
            "best_us": standings.ranked[0].time_us,
        }
    failure = _failures(standings).get(config) or _ban(standings, config)
    return failure_view(standings, failure) if failure else None


def failure_view(standings: Standings, failure: Measurement) -> dict[str, Any]:
    is_own = failure.problem == standings.subject.problem
    return {
        "status": failure.status.value,
        "detail": failure.detail,
        "elsewhere": None if is_own else str(failure.problem),
    }


def _failures(standings: Standings) -> dict[AnyConfig, Measurement]:
    """Why each config that was tried has no standing time. Wrong results and crashes come first."""
    timed = {timing.config for timing in standings.ranked}
    newest = {
        record.config: record
        for record in sorted(standings.records, key=lambda r: (r.measured_at, str(r.config)))
        if record.config not in timed
    }
    causes = {config: _ban(standings, config) or record for config, record in newest.items()}
    failures = [(config, cause) for config, cause in causes.items() if not cause.time_us]
    return dict(sorted(failures, key=lambda pair: not pair[1].status.is_unsafe))


def _ban(standings: Standings, config: AnyConfig) -> Measurement | None:
    toolchains = [record.toolchain for record in standings.records[:1]]
    problem = standings.subject.problem
    return standings.bans.against(problem, config, toolchains) if toolchains else None


@lru_cache(maxsize=4)
def _wrong_counts(bans: Bans) -> Counter[tuple[AnyProblem, Toolchain]]:
    """How many configs gave wrong results. One `Bans` serves all of a kernel's problems."""
    wrong = (failure for failure in bans.failures if failure.status is Status.WRONG_RESULT)
    return Counter((failure.problem, failure.toolchain) for failure in wrong)


def _is_scaled(timing: Measurement, shown_us: float, standings: Standings) -> bool:
    """Whether its time is an estimate of what it would have been in the winner's final."""
    is_as_timed = math.isclose(shown_us, timing.time_us or 0)
    return timing.stage is not standings.ranked[0].stage or not is_as_timed


def _heat_tiles(ranking: Sequence[Row]) -> list[Row]:
    """The best entry of each tile, with its `sides`. None at all if any config has no tile."""
    tiles: dict[tuple[Any, ...], Row] = {}
    for entry in ranking:
        knobs = entry.get("config") or entry["knobs"]
        sides = tuple(next((knobs[k] for k in knobs if side.fullmatch(k)), None) for side in _SIDES)
        if not all(type(side) is int for side in sides):
            return []
        tiles.setdefault(sides, entry | {"sides": sides})
    return list(tiles.values())


def _launch_view(standings: Standings) -> dict[str, Any]:
    """`launch` is null unless the kernel has no autotuner. Its knobs are then the options to write
    at `site`, and its speed-up is their mean over the sampled calls."""
    if not ((winner := standings.winner) and winner.call and is_launch(winner)):
        return {"launch": None, "share": 0.0}
    calls = [final.call for final in launch_finals(standings.records) if final.call]
    return {
        "launch": {"site": winner.call.site, "samples": len({call.digest for call in calls})},
        "share": winner.call.share,
        "speedup": launch_gains(standings.records).get(winner.config, 1.0),
        # The search is on the first sample, and takes longest.
        "tuning_seconds": max((call.seconds for call in calls), default=0.0),
    }


def _answer_view(standings: Standings, answer: Recommendation) -> dict[str, Any]:
    (device, _, problem), own = standings.subject, _launch_view(standings)
    launch = own["launch"]
    return {
        "vendor_has_kernel": vendor_can_run(device, problem),
        **config_view(answer.config),
        **_speed_view(answer.kernel, problem, answer.time_us, answer.baseline_us),
        **own,
        "source": answer.source.value,
        "prefer_vendor": answer.prefer_vendor,
        "faster_kernel": answer.faster_kernel,
        "basis": answer.basis,
        "triton": str(answer.triton),
        "stale": answer.stale,
        "snapshot": answer.snapshot,
        "hint": answer.hint,
        "nearest": answer.nearest and problem_view(answer.nearest),
        "borrowed_from": answer.borrowed_from,
        "warnings": list(answer.warnings),
        "snippet": launch_snippet(launch["site"], answer) if launch else snippet(problem, answer),
    }


def _speed_view(
    kernel: str, problem: AnyProblem, time_us: float | None, baseline_us: float | None
) -> dict[str, float | None]:
    flops = operation_of(problem).flops(problem)
    return {
        "time_us": time_us,
        "baseline_us": baseline_us,
        "races_vendor": races_the_vendor(kernel, problem.op),
        "speedup": baseline_us / time_us if time_us and baseline_us else None,
        "tflops": flops / time_us / 1e6 if time_us and flops else None,
    }


def config_view(config: AnyConfig) -> dict[str, Any]:
    return {config.json_field: config.to_short_json(), "config_text": str(config)}
