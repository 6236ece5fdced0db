"""Times launches as a model would run them: from a graph, each after an unrelated kernel."""

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol

from gemmtune.tuner.search.testbed import Timing
from gemmtune.tuner.values import Stage

from .rounds import Name, Sample, compare_rounds

ROUNDS = 21
FIRST_PASS_ROUNDS = 3
_LEAST_FINAL_ROUNDS = 7
# Times that a graph runs through all the input sets.
PASSES = 3
# A replay this long hides the cost of starting a graph; one far longer needs no repeating.
_SHORT_REPLAY_US, _LONG_REPLAY_US = 200.0, 2000.0

# A race goes on, for up to this many times its rounds, until every ratio is this certain.
MOST_EXTENSIONS, WANTED_NOISE = 4, 0.002
_CALIBRATION_LAUNCHES, _CALIBRATION_ROUNDS = 256, 9
# Taking the separator's time off must not leave a tiny kernel with none of its own.
_LEAST_OWN_SHARE = 0.25

Call = Callable[[], object]


def final_rounds(affordable: int) -> int:
    """A slow problem gets fewer rounds, but enough for a median."""
    return min(max(affordable, _LEAST_FINAL_ROUNDS), ROUNDS)


class Queue(Protocol):
    """The stream that timed work goes to."""

    def capture(self, calls: Sequence[Call]) -> Call:
        """Record the calls as a graph, and give its replay."""

    def mark(self) -> Any:
        """Record an event."""

    def has_passed(self, mark: Any) -> bool: ...

    def elapsed_us(self, start: Any, end: Any) -> float:
        """Waits for `end`."""

    def flush_cache(self) -> None: ...

    def pause(self, us: float) -> None:
        """Keep the GPU busy for about this long."""

    def separate(self) -> None:
        """Launch a small kernel that has nothing to do with the timed one."""


class Clock(Protocol):
    def once(self, call: Call) -> float | None: ...

    def race(
        self, contenders: Mapping[Name, Sequence[Call]], rounds: int, *, flush: bool
    ) -> dict[Name, Sample]: ...


class GraphTimer(Generic[Name]):
    def __init__(
        self,
        clock: Clock,
        calls: Callable[[Name], list[Call]],
        is_cold: Callable[[], bool],
        final_us: float,
    ) -> None:
        """`calls` gives one for each input set. Unless those pass the cache, it is flushed."""
        self._clock, self._calls, self._is_cold, self._final_us = clock, calls, is_cold, final_us

    def first_pass(self, name: Name, cutoff_us: float) -> Timing:
        calls = self._calls(name)
        first_us = self._clock.once(calls[0]) or self._clock.once(calls[0])
        if first_us is not None and first_us > cutoff_us:
            return Timing(stage=Stage.SCREENED, time_us=first_us)
        pass_us = (first_us or 0) * len(calls)
        passes = min(math.ceil(_SHORT_REPLAY_US / pass_us), PASSES) if pass_us else 1
        rounds = 1 if pass_us > _LONG_REPLAY_US else FIRST_PASS_ROUNDS
        return Timing(time_us=self.race({name: calls}, rounds, passes)[name].time_us)

    def final(self, names: Sequence[Name]) -> dict[Name, Sample]:
        contenders = {name: self._calls(name) for name in names}
        launches = sum(map(len, contenders.values())) * (PASSES if self._is_cold() else 1)
        launch_us = self._clock.once(contenders[names[-1]][0]) or 1.0
        return self.race(contenders, final_rounds(int(self._final_us / launch_us / launches)))

    def race(
        self, contenders: Mapping[Name, list[Call]], rounds: int, passes: int = PASSES
    ) -> dict[Name, Sample]:
        is_cold = self._is_cold()
        laps = {name: calls * (passes if is_cold else 1) for name, calls in contenders.items()}
        return self._clock.race(laps, rounds, flush=not is_cold)


class Stopwatch:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        chain = queue.capture([queue.separate] * _CALIBRATION_LAUNCHES)
        marks = [(queue.mark(), chain(), queue.mark()) for _ in range(_CALIBRATION_ROUNDS)]
        chain_us = statistics.median(queue.elapsed_us(start, end) for start, _, end in marks)
        # What the separator adds to a chain of launches. It is taken off every time.
        self.separator_us = chain_us / _CALIBRATION_LAUNCHES

    def once(self, call: Call) -> float | None:
        """None if the GPU caught up with the host, so that the time would include the host's."""
        self.queue.flush_cache()
        self.queue.flush_cache()
        start = self.queue.mark()
        call()
        end = self.queue.mark()
        host_was_late = self.queue.has_passed(start)
        elapsed_us = self.queue.elapsed_us(start, end)
        return None if host_was_late else round(elapsed_us, 3)

    def race(
        self, contenders: Mapping[Name, Sequence[Call]], rounds: int, *, flush: bool
    ) -> dict[Name, Sample]:
        """Ratios are taken to the first contender."""
        race = _Race(self, contenders, flush)
        anchor = next(iter(contenders))
        for _ in range(MOST_EXTENSIONS):
            race.run(rounds)
            samples = compare_rounds(race.laps, anchor)
            if max(sample.noise for sample in samples.values()) <= WANTED_NOISE:
                break
        return samples


class _Race(Generic[Name]):
    """One graph for each contender, replayed in an order that is shuffled every round.

    Without the separator, a kernel's start would overlap the end of its own last launch. Some
    configs gain several per cent by that, which they would not gain in a model.
    """

    def __init__(
        self, stopwatch: Stopwatch, contenders: Mapping[Name, Sequence[Call]], flush: bool
    ) -> None:
        self._queue = queue = stopwatch.queue
        self._separator_us = stopwatch.separator_us
        self._flush = flush
        self._launches = {name: len(calls) for name, calls in contenders.items()}
        self._graphs = {
            name: queue.capture([step for call in calls for step in (queue.separate, call)])
            for name, calls in contenders.items()
        }
        self._shuffler = random.Random(0)
        # Microseconds for one launch, in each round.
        self.laps: dict[Name, list[float]] = {name: [] for name in contenders}

    def run(self, rounds: int) -> None:
        queue, order, marks = self._queue, list(self._graphs), []
        for replay in self._graphs.values():  # uploads the graph, and lets the host get ahead
            replay()
        for _ in range(rounds):
            self._shuffler.shuffle(order)
            for name in order:
                if self._flush:
                    queue.flush_cache()
                start = queue.mark()
                self._graphs[name]()
                marks.append((name, start, queue.mark()))
        for name, start, end in marks:
            pair_us = queue.elapsed_us(start, end) / self._launches[name]
            self.laps[name].append(max(pair_us - self._separator_us, pair_us * _LEAST_OWN_SHARE))
