"""Compares two sets of results, as before and after a compiler upgrade."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from gemmtune.tuner.kernels import baseline_name
from gemmtune.tuner.results import Standings
from gemmtune.tuner.results.standings import best_kernels
from gemmtune.tuner.values import AnyProblem, Measurement

# Separate runs on one quiet card differ by about this much.
DEFAULT_TOLERANCE = 0.03


class Kind(StrEnum):
    BROKE = "broke"
    SLOWER = "slower"
    MISSING = "missing"
    FASTER = "faster"
    NEW = "new"
    SAME = "same"

    @property
    def needs_retuning(self) -> bool:
        return self in (Kind.BROKE, Kind.SLOWER, Kind.MISSING)


@dataclass(frozen=True)
class Change:
    kind: Kind
    device: str
    kernel: str
    problem: AnyProblem
    before_us: float | None
    after_us: float | None
    detail: str
    # This is False for a built-in kernel that lost on both sides, since `auto` never used it.
    matters: bool = True

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"problem": self.problem.to_json()}


def compare(
    before: Iterable[Standings], after: Iterable[Standings], tolerance: float = DEFAULT_TOLERANCE
) -> list[Change]:
    """Lists the changes, the worst first."""
    old, new = ({standings.subject: standings for standings in side} for side in (before, after))
    served = {found.subject for side in (old, new) for found in best_kernels(side.values())}
    changes = []
    for subject, either in sorted((old | new).items(), key=lambda item: item[0].order):
        was, now = (side[subject].winner if subject in side else None for side in (old, new))
        kind, detail = _judge(was, new.get(subject), tolerance)
        times = (winner.time_us if winner else None for winner in (was, now))
        matters = subject in served or not either.is_optional
        changes.append(Change(kind, *subject, next(times), next(times), detail, matters))
    return sorted(changes, key=lambda change: list(Kind).index(change.kind))


def _judge(was: Measurement | None, after: Standings | None, tolerance: float) -> tuple[Kind, str]:
    now = after.winner if after else None
    if was is None:
        return (Kind.NEW, "no earlier time") if now else (Kind.SAME, "no config works in either")
    if after is None:
        return Kind.MISSING, "not measured again"
    if status := after.failure_of(was.config):
        return Kind.BROKE, f"the old winner, {was.config}, now has status {status}"
    if now is None:
        return Kind.BROKE, "no config works now"
    assert was.time_us and now.time_us
    ratio = now.time_us / was.time_us
    limit = 1 + max(tolerance, 2 * math.hypot(was.noise or 0, now.noise or 0))
    detail = f"{was.time_us:.1f} to {now.time_us:.1f} us ({ratio - 1:+.1%})"
    if was.baseline_us and now.baseline_us:
        drift = now.baseline_us / was.baseline_us
        _, kernel, problem = after.subject
        detail += f", the {baseline_name(kernel, problem.op)} {drift - 1:+.1%}"
        # A hotter or slower card moves both times alike, and that is no change of ours.
        ratio /= drift
    if ratio > limit:
        return Kind.SLOWER, detail
    return (Kind.FASTER if ratio < 1 / limit else Kind.SAME), detail
