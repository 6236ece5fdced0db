"""Tries a call's configs: compiles them, checks them against each other, and times them."""

import contextlib
import math
import operator
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
import triton.testing

from gemmtune.tuner.errors import describe
from gemmtune.tuner.gpu.bench import Bench, Timer
from gemmtune.tuner.gpu.checking.copies import Copies, bytes_needed
from gemmtune.tuner.gpu.checking.effects import Effects
from gemmtune.tuner.gpu.checking.vote import Vote, Voter
from gemmtune.tuner.gpu.timing.single import LaunchTimer, LibraryTimer
from gemmtune.tuner.results import ranked
from gemmtune.tuner.results.timings import FIRST_PASS_DRIFT
from gemmtune.tuner.search.testbed import Timing
from gemmtune.tuner.values import Build, Knobs, Measurement, Stage, Status
from gemmtune.tuner.values.measurement import BLANK, UNCHECKED

from . import tally
from .call import Around, Call, Tensors, replaced
from .errors import GpuFaultError, ProgramError, StepAsideError
from .history import FINALISTS, VARIES, is_deterministic
from .host import CrashNote
from .machine import Machine

WRITES_ELSEWHERE = "it writes through addresses that are stored in a tensor"

_WIDENING_ROUNDS, _WIDENED_LEADERS, _WORTHWHILE_GAIN = 3, 3, 1.01
# Nobody asked for these configs, so a slow one is not worth waiting for.
_WIDENED_COMPILE_SECONDS = 10.0
_HOPELESS_FACTOR = 1.5
_RACY = Timing(Status.DIFFERS, detail="it has no atomics, yet its results change from run to run")
# The driver's words for what a kernel's own code can cause, as against a failing card.
_KERNEL_FAULTS = ("illegal", "misaligned", "assert", "launch failure", "invalid address", "stack")


class Neighbourhood(Protocol):
    """Proposes configs beyond those that a trial begins with."""

    def neighbours(self, leader: Knobs, registers: int | None) -> Iterator[Knobs]: ...

    def allowed(self, proposals: Iterable[Knobs]) -> Mapping[Knobs, Any]: ...


class Trial:
    def __init__(
        self,
        call: Call,
        machine: Machine,
        record: Callable[..., Measurement],
        jobs: int,
        compile_seconds: float,
        reference: Knobs | None = None,
        builds: dict[Knobs, Build] | None = None,
    ) -> None:
        """`record` makes a measurement from a config's knobs, a status and any other fields.

        With a `reference`, which must be the first config, the others are checked and timed
        against it. `builds` has those of earlier trials of the same binaries, and gets the new.
        """
        self._reference, self._deadline, self._longest_load = reference, math.inf, 0.0
        self.configs: dict[Knobs, Any] = {}
        self.records: list[Measurement] = []
        # Why the configs that were not rejected are not known to be right.
        self.doubts: list[str] = []
        self._call, self._machine, self._record = call, machine, record
        self._jobs, self._compile_seconds = jobs, compile_seconds
        self._builds = {} if builds is None else builds
        self._effects: dict[Hashable, Effects] = {}
        self._times: dict[Knobs, float] = {}
        self._repeatable: dict[Knobs, bool] = {}
        self._passed: set[Knobs] = set()
        self._note, self._started = CrashNote(), time.monotonic()
        # With no copies, a kernel runs on the program's own tensors, as it would under Triton.
        self._copies: Copies | None = None
        self._vote: Vote[Knobs] | None = None
        # Is given each record that a later trial need not repeat, should this one be killed.
        self.note: Callable[[Measurement], None] = lambda record: None
        self._is_brief = False

    @property
    def builds(self) -> dict[Knobs, Build]:
        return self._builds

    def limit(self, seconds: float) -> None:
        """No compile goes on for longer than this from now."""
        self._deadline = time.monotonic() + seconds

    def load(self, configs: Mapping[Knobs, Any], seconds: float = math.inf) -> list[Knobs]:
        """Those that compile and fit, in the order given."""
        self.configs |= configs
        order = [knobs for knobs in configs if knobs not in self._builds]
        calls = [self._call.resolve(configs[knobs]) for knobs in order]
        seconds = min(seconds, self._compile_seconds, max(self._deadline - time.monotonic(), 1))
        started = time.monotonic()
        for index, build in self._machine.builds(calls, self._jobs, seconds):
            self._longest_load = max(self._longest_load, time.monotonic() - started)
            self._builds[order[index]] = build
            tally.progress(f"compiled {len(self._builds)} of {len(self.configs)} configs")
            if build.status is not Status.OK:
                self._add(order[index], Timing(build.status, detail=build.detail))
        return [knobs for knobs in configs if self._builds[knobs].status is Status.OK]

    def check(self, configs: Mapping[Knobs, Any]) -> list[Knobs]:
        """Those that pass a vote, in the order given. Nothing is timed."""
        with self._voting(self.load(configs)) as accepted:
            if is_deterministic() and (first := next(filter(self._repeats, accepted), None)):
                return accepted[accepted.index(first) :]
            return accepted

    def race(self, leaders: Mapping[Knobs, Any]) -> Measurement | None:
        """The winner of a few configs. None unless all pass, since so few make no majority."""
        self._is_brief, loaded = True, self.load(leaders)
        if len(loaded) < len(leaders):
            return None
        with self._voting(loaded) as accepted:
            if accepted != loaded or {*self.doubts} - {BLANK, WRITES_ELSEWHERE}:
                return None
            winner = self._race(accepted, None, (), ())
        return None if is_deterministic() and VARIES in winner.warnings else winner

    def tune(
        self,
        configs: Mapping[Knobs, Any],
        widening: Neighbourhood | None,
        known: Collection[object],
        seeded: Collection[Knobs] = (),
    ) -> Measurement:
        """The winner. Widening skips the `known` configs. The `seeded` are sure of the final."""
        with self._voting(self.load(configs)) as accepted:
            return self._race(accepted, widening, known, seeded)

    @contextlib.contextmanager
    def _voting(self, loaded: list[Knobs]) -> Iterator[list[Knobs]]:
        if not loaded:
            cause = self.records[0].detail if self.records else "all have failed before"
            raise StepAsideError(f"no config of {self._call.source.name} can be launched: {cause}")
        # A fault of the program's earlier kernels must show here, where no config is blamed.
        self._machine.synchronize()
        with self._note, contextlib.ExitStack() as stack:
            voters = {knobs: self._voter(knobs) for knobs in loaded}
            effects = [voter.effects for voter in voters.values()]
            hooked = self._call.written_by_hooks(self.configs[knobs] for knobs in loaded)
            written = hooked.union(*(own.writes for own in effects))
            is_copied = not any(own.writes_elsewhere for own in effects)
            needed = bytes_needed(self._call.tensors, written) * is_copied
            stack.enter_context(self._machine.lending(needed))
            stack.callback(self._drop_copies)
            if is_copied:
                self._hold_vote(voters, written, hooked)
            else:
                self.doubts = [WRITES_ELSEWHERE]
            yield [knobs for knobs in loaded if not (self._vote and knobs in self._vote.rejected)]

    def _hold_vote(
        self, voters: Mapping[Knobs, Voter], written: set[str], hooked: set[str]
    ) -> None:
        tensors = self._call.tensors
        read = {name for voter in voters.values() for name in voter.effects.reads}
        self._copies = Copies(tensors, written, read | hooked)
        inputs = {name: tensor for name, tensor in tensors.items() if name in read}
        launch = partial(self._launch_on, self._copies.tensors)
        self._vote = Vote(self._copies, launch, voters, inputs, self._call.lengths, self._reference)
        self._vote.hold()
        self.doubts = self._vote.doubts
        for knobs, verdict in self._vote.rejected.items():
            self._add(knobs, verdict)

    def _drop_copies(self) -> None:
        """The vote refers back to the trial, so its memory would wait for the garbage collector."""
        self._copies = self._vote = None

    def _voter(self, knobs: Knobs) -> Voter:
        call, config = self._call, self.configs[knobs]
        tile = call.tile(config)
        # Warps and stages do not change what a program touches.
        if (program := (tile, config.ir_override)) not in self._effects:
            launch = partial(self._launch_on, knobs=knobs)
            self._effects[program] = self._machine.effects(call, config, launch)
        return Voter(tile, self._effects[program], lambda: math.prod(call.grid(config)))

    def _race(
        self,
        accepted: list[Knobs],
        widening: Neighbourhood | None,
        known: Collection[object],
        seeded: Collection[Knobs],
    ) -> Measurement:
        checked = set(accepted)

        def check(knobs: Knobs) -> Timing | None:
            if knobs in checked or not self._vote:  # the vote was its first check
                checked.discard(knobs)
                return None
            return self._vote.check(knobs, self._voter(knobs))

        bench = Bench(check, self._timer(accepted[0]), self._machine.watch)
        for knobs in accepted:
            self._time(bench, knobs)
        if widening and not self.doubts:
            self._widen(bench, widening, known)
        varying: list[Measurement] = []
        while leaders := self._leaders()[:FINALISTS]:
            tally.progress("timing the leaders")
            final = bench.compare(self._finalists(leaders, seeded))
            warnings = (*final.warnings, *(UNCHECKED + doubt for doubt in self.doubts))
            baseline = Timing() if self._reference is None else final.timings[self._reference]
            if baseline.status is not Status.OK:
                break
            timings = {
                knobs: _RACY if timing.time_us and self._is_racy(knobs, leaders) else timing
                for knobs, timing in final.timings.items()
            }
            records = [self._add(*entry, warnings, baseline.time_us) for entry in timings.items()]
            if finals := ranked(records):
                if self._reference is not None or not is_deterministic():
                    return finals[0]
                if winner := next((f for f in finals if VARIES not in f.warnings), None):
                    return winner
                varying += finals
                self._times = {k: t for k, t in self._times.items() if k not in final.timings}
        if varying:
            return ranked(varying)[0]
        raise StepAsideError(f"no config of {self._call.source.name} repeats its own results")

    def _widen(
        self, bench: Bench[Knobs], widening: Neighbourhood, known: Collection[object]
    ) -> None:
        for _ in range(_WIDENING_ROUNDS):
            # Another round of compiles would take about as long as the slowest so far.
            if time.monotonic() + self._longest_load > self._deadline:
                return
            leaders = self._leaders()[:_WIDENED_LEADERS]
            proposals = (
                knobs
                for leader in leaders
                for knobs in widening.neighbours(leader, self._builds[leader].registers)
            )
            fresh = (k for k in proposals if k not in self.configs and k not in known)
            if not (allowed := widening.allowed(fresh)):
                return
            best_us = self._times[leaders[0]]
            for knobs in self.load(allowed, _WIDENED_COMPILE_SECONDS):
                if self._copies and self._copies.cover(self._voter(knobs).effects):
                    self._time(bench, knobs)
            if min(self._times.values()) * _WORTHWHILE_GAIN >= best_us:
                return

    def _repeats(self, knobs: Knobs) -> bool:
        if knobs not in self._repeatable:
            # The leaders of a brief race have already had four launches, on the nearest keys.
            launches = 2 if self._is_brief and not is_deterministic() else 4
            self._repeatable[knobs] = not self._vote or self._vote.repeats(knobs, launches)
        return self._repeatable[knobs]

    def _is_racy(self, knobs: Knobs, leaders: list[Knobs]) -> bool:
        """A race can spoil too few elements to lose a vote, but it shows in the bits.

        If no other config repeats either, the variation is the kernel's own.
        """
        if self._voter(knobs).effects.has_atomics or self._repeats(knobs):
            return False
        return any(map(self._repeats, leaders if self._reference is None else [self._reference]))

    def _finalists(self, leaders: list[Knobs], seeded: Collection[Knobs]) -> list[Knobs]:
        limit_us = self._times[leaders[0]] * FIRST_PASS_DRIFT
        if self._reference is None:
            return [knobs for knobs in leaders if self._times[knobs] <= limit_us]
        # The leader may lose on another call, so all that beat the reference are kept in reserve.
        better = [knobs for knobs in leaders if self._times[knobs] < self._times[self._reference]]
        return list(dict.fromkeys([self._reference, *better, *(self._times.keys() & seeded)]))

    def _leaders(self) -> list[Knobs]:
        return sorted(self._times, key=self._times.__getitem__)

    def _time(self, bench: Bench[Knobs], knobs: Knobs) -> None:
        tally.progress(f"timed {len(self._times)} of {len(self.configs)} configs")
        cutoff_us = _HOPELESS_FACTOR * min(self._times.values(), default=math.inf)
        if time_us := self._add(knobs, bench.measure(knobs, cutoff_us)).time_us:
            self._times[knobs] = time_us

    def _timer(self, any_config: Knobs) -> Timer[Knobs]:
        """A library's own `do_bench` is used, unless it only wraps Triton's."""
        wrapped = []

        def note(*_: object, **__: object) -> list[float]:
            wrapped.append(True)
            return [1.0] * 3

        # In a job it may wait for the other ranks, while they wait for this one's answer.
        is_in_job = torch.distributed.is_available() and torch.distributed.is_initialized()
        if self._call.tuner._do_bench and not is_in_job:
            timer = LibraryTimer(self._do_bench)
            with replaced(triton.testing, "do_bench", note):
                timer.first_pass(any_config, math.inf)
            if not wrapped:
                return timer
        return LaunchTimer(self._machine.stopwatch(), self._timed_launch, self._is_brief)

    def _do_bench(self, knobs: Knobs) -> Any:
        with self._guarding(knobs):
            launch = partial(self._launch_again, knobs, operator.call)
            return self._call.tuner._do_bench(launch, quantiles=(0.5, 0.2, 0.8))

    def _timed_launch(self, knobs: Knobs, around: Around) -> None:
        with self._guarding(knobs):
            self._launch_again(knobs, around)

    def _launch_again(self, knobs: Knobs, around: Around) -> None:
        if self._copies:
            self._copies.reset_what_is_read()
        self._call.launch(
            self.configs[knobs], around, self._copies.tensors if self._copies else None
        )

    def _launch_on(self, copies: Tensors, knobs: Knobs) -> None:
        with self._guarding(knobs):
            self._call.launch(self.configs[knobs], operator.call, copies)

    @contextlib.contextmanager
    def _guarding(self, knobs: Knobs) -> Iterator[None]:
        crash = partial(self._record, knobs, Status.CRASHED, detail="the process died while it ran")
        others_passed = bool(self._passed - {knobs})
        with self._note.naming(knobs, crash, others_passed):
            try:
                yield
                self._machine.synchronize()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._blame(knobs, error, others_passed)
                if self._reference is not None:  # the program did not ask for this launch
                    raise
                raise ProgramError(error) from None
        self._passed.add(knobs)

    def _blame(self, knobs: Knobs, error: Exception, others_passed: bool) -> None:
        """Raises if the config has faulted on the GPU. Any other error is the program's own."""
        try:
            self._machine.synchronize()
        except RuntimeError as fault:
            if any(word in str(fault).partition("\n")[0] for word in _KERNEL_FAULTS):
                if others_passed:
                    self._add(knobs, Timing(Status.CRASHED, detail=describe(fault)))
                else:
                    self._note.keep_as_fatal()
                raise GpuFaultError(
                    f"{self._call.source.name} faulted with {knobs}, and this process cannot use "
                    "the GPU again. The config has been noted, and the next run will skip it."
                ) from error

    def _add(
        self,
        knobs: Knobs,
        timing: Timing,
        warnings: tuple[str, ...] = (),
        baseline_us: float | None = None,
    ) -> Measurement:
        build, shape = self._builds[knobs], self._call.shape
        if timing.status in (Status.WRONG_RESULT, Status.DIFFERS):
            self._times.pop(knobs, None)
            shape = shape._replace(grid=self._call.grid(self.configs[knobs]))
        if timing.stage is Stage.FINAL:
            warnings += (VARIES,) * (not self._repeats(knobs))
            shape = shape._replace(seconds=round(time.monotonic() - self._started, 2))
        record = replace(
            self._record(knobs, **vars(timing)),
            call=shape,
            warnings=warnings if timing.time_us else (),
            baseline_us=baseline_us if timing.time_us else None,
            registers=build.registers,
            shared_bytes=build.shared_bytes,
        )
        self.records.append(record)
        if timing.stage is not Stage.FINAL:
            self.note(record)
        return record
