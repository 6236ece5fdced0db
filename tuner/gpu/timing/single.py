"""Times single launches on tensors that cannot be rotated, with the cache flushed before each.

Nothing is captured in a graph, since a program's hooks may do what a capture forbids.
"""

import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Generic

from gemmtune.tuner.search.testbed import Timing

from .rounds import Name, Sample, compare_rounds
from .stopwatch import (
    FIRST_PASS_ROUNDS,
    MOST_EXTENSIONS,
    WANTED_NOISE,
    Call,
    Queue,
    final_rounds,
)

_FINAL_US = 5e5
_LEAST_PAUSE_US, _FIRST_PAUSE_US, _MOST_PAUSE_US = 50.0, 200.0, 1600.0
# One slow moment of the host must not lengthen every later lap.
_PAUSE_DECAY = 0.97

# Gives a launch's microseconds, or None if the launch must be timed again.
Lap = Callable[[Call], float | None]
# Makes a candidate's inputs ready, and hands its launch to the second argument.
Launcher = Callable[[Name, Callable[[Call], object]], None]


class FlushedLap:
    """A pause keeps the GPU busy until the host has queued the flush and the launch."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._pause_us = _FIRST_PAUSE_US

    def __call__(self, launch: Call) -> float | None:
        self._queue.pause(self._pause_us)
        self._queue.flush_cache()
        start = self._queue.mark()
        launch()
        end = self._queue.mark()
        if not self._queue.has_passed(start):
            self._pause_us = max(self._pause_us * _PAUSE_DECAY, _LEAST_PAUSE_US)
        elif self._pause_us < _MOST_PAUSE_US:
            self._pause_us *= 2  # the time would include the host's
            return None
        return self._queue.elapsed_us(start, end)


class LaunchTimer(Generic[Name]):
    def __init__(self, lap: Lap, launcher: Launcher[Name], is_brief: bool = False) -> None:
        """A brief final is for configs that are known to be close, so a wrong pick costs little."""
        self._lap, self._launcher, self._is_brief = lap, launcher, is_brief

    def first_pass(self, name: Name, cutoff_us: float) -> Timing:
        # A second lap confirms that a config is hopeless, since one lap can be disturbed.
        laps = [self._time(name), self._time(name)]
        while len(laps) < FIRST_PASS_ROUNDS and min(laps) <= cutoff_us:
            laps.append(self._time(name))
        return Timing(time_us=round(statistics.median_low(laps), 3))

    def final(self, names: Sequence[Name]) -> dict[Name, Sample]:
        """Rounds in shuffled order, until every ratio to the first is certain enough."""
        affordable = 0 if self._is_brief else int(_FINAL_US / self._time(names[0]) / len(names))
        rounds = FIRST_PASS_ROUNDS if self._is_brief and not names[1:] else final_rounds(affordable)
        laps: dict[Name, list[float]] = {name: [] for name in names}
        order, shuffler = list(names), random.Random(0)
        for _ in range(min(max(affordable // rounds, 1), MOST_EXTENSIONS)):
            for _ in range(rounds):
                shuffler.shuffle(order)
                for name in order:
                    laps[name].append(self._time(name))
            samples = compare_rounds(laps, names[0])
            if max(sample.noise for sample in samples.values()) <= WANTED_NOISE:
                break
        return samples

    def _time(self, name: Name) -> float:
        laps: list[float | None] = [None]
        while not laps[-1]:
            self._launcher(name, lambda launch: laps.append(self._lap(launch)))
        return laps[-1]


class LibraryTimer(Generic[Name]):
    """An autotuner's own `do_bench`. As under Triton, it times each config once."""

    def __init__(self, milliseconds: Callable[[Name], Any]) -> None:
        """`milliseconds` gives what `do_bench` does: a time, or quantiles with the median first."""
        self._milliseconds = milliseconds
        self._times: dict[Name, float] = {}

    def first_pass(self, name: Name, cutoff_us: float) -> Timing:
        if name not in self._times:
            found = self._milliseconds(name)
            median = found[0] if isinstance(found, Sequence) else found
            self._times[name] = round(1000 * float(median), 3)
        return Timing(time_us=self._times[name])

    def final(self, names: Sequence[Name]) -> dict[Name, Sample]:
        return {name: Sample(self._times[name], 0.0, 0.0) for name in names}
