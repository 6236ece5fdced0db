"""What the stored records say about one call: its winner, and what has yet to be tried."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from gemmtune.tuner.results import Subject
from gemmtune.tuner.results.bans import Bans, standing_failures
from gemmtune.tuner.results.standings import by_subject, standings_of
from gemmtune.tuner.results.timings import recency
from gemmtune.tuner.values import Knobs, Measurement, ProgramCall, Stage, Status, Tag, Toolchain
from gemmtune.tuner.values.measurement import BLANK, UNCHECKED

from .call import Call, short_digest

FINALISTS = 8
# A final's warning that two launches on the same inputs gave other bits.
VARIES = "its last bits vary from run to run"
# The parameter by which a key tells its far larger and smaller calls from its first.
SIZE_CLASS = "call size"

# Calls are far apart if any tensor or length differs by more than this factor.
_FAR = 4
# Below this, sizes make no difference to which config is fastest.
_LEAST_SIZE = 256


def is_deterministic() -> bool:
    return torch.are_deterministic_algorithms_enabled()


def size_class(shape: ProgramCall) -> str:
    """Calls of one class are never far apart."""
    powers = [(max(size, _LEAST_SIZE).bit_length() - 1) // 2 for size in shape.sizes]
    return f"4^{max(powers, default=0)} {short_digest(str(powers))[:6]}"


def doubts_of(timing: Measurement) -> list[str]:
    return [w.removeprefix(UNCHECKED) for w in timing.warnings if w.startswith(UNCHECKED)]


class History:
    def __init__(
        self,
        call: Call,
        subject: Subject,
        toolchain: Toolchain,
        records: Iterable[Measurement],
        is_pinned: bool,
    ) -> None:
        """`records` are the subject's, and the failures of the kernel's other problems."""
        self.subject, self._call = subject, call
        groups = by_subject(records)
        self.records = groups.pop(subject, [])
        sized = [r for r in self.records if r.call]
        timed = [r for r in sized if r.time_us]
        near = [r for r in timed if r.call and not _are_far(r.call, call.shape)]
        # Whether the answer, if there is one, came from a far larger or smaller call.
        self.is_far = bool(timed) and not near
        # An answer from before format 3 has no size. A run that may tune does not trust it.
        timings = near or timed or [r for r in self.records if r.time_us and is_pinned]
        self._bans = standing_failures(sized)
        standings = standings_of(subject, timings, Bans(self._bans), toolchain.triton)
        self.notes = standings.notes
        # The standing timing of each config that may be served, the best first.
        self.ranked = {t.config: t for t in standings.ranked if isinstance(t.config, Knobs)}
        self.barred = {ban.config for ban in self._bans}
        # Trying these could cost the process, so a crash under any key keeps them out of a trial.
        others = (failure for group in groups.values() for failure in standing_failures(group))
        crashed = {failure.config for failure in others if failure.status is Status.CRASHED}
        self.unsafe = self.barred | (crashed - self.ranked.keys())
        self.failed = self.unsafe | (
            {r.config for r in sized if not r.time_us} - self.ranked.keys()
        )
        self.was_widened = any(Tag.WIDENED in record.tags for record in sized)
        self._finals = [timing for timing in timings if timing.stage is Stage.FINAL]
        self.varying = {timing.config for timing in self._finals if VARIES in timing.warnings}

    def mended(self, configs: Mapping[Knobs, Any]) -> set[Knobs]:
        """Configs that were rejected on these very arguments, but under another grid."""
        rejections = {ban.config: ban.call for ban in sorted(self._bans, key=recency)}
        return {
            knobs
            for knobs, config in configs.items()
            if (seen := rejections.get(knobs))
            and (seen.grid and seen.digest == self._call.shape.digest)
            and seen.grid != self._call.grid(config)
        }

    def check_of(self, knobs: Knobs) -> Measurement | None:
        """The config's newest final that was checked on these arguments, with real data."""
        checks = (
            timing
            for timing in self._real_finals(knobs)
            if timing.call and timing.call.digest == self._call.shape.digest
        )
        return max(checks, key=recency, default=None)

    def has_seen(self, knobs: Knobs) -> bool:
        """Whether the config has a final on these arguments, with real data or blank."""
        calls = (timing.call for timing in self._finals if timing.config == knobs)
        return any(call and call.digest == self._call.shape.digest for call in calls)

    def is_from_blank_data(self, knobs: Knobs) -> bool:
        return not self._real_finals(knobs)

    def checks(self) -> int:
        return len({timing.call.digest for timing in self._finals if timing.call})

    def _real_finals(self, knobs: Knobs) -> Sequence[Measurement]:
        return [t for t in self._finals if t.config == knobs and BLANK not in doubts_of(t)]


def _are_far(one: ProgramCall, other: ProgramCall) -> bool:
    pairs = zip(one.sizes, other.sizes, strict=False)
    return any(max(pair) > _FAR * max(min(pair), _LEAST_SIZE) for pair in pairs)
