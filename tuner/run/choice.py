"""Chooses a call's config: the stored answer if it holds for this call, or else a new winner."""

import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton

from gemmtune.tuner.gpu.compiling.compiler import binary_of
from gemmtune.tuner.gpu.compiling.loader import program_toolchain
from gemmtune.tuner.gpu.compiling.pool import usable_cores
from gemmtune.tuner.gpu.recorded.kernel import kernel_line
from gemmtune.tuner.results import Annotation
from gemmtune.tuner.results.devices import description_of
from gemmtune.tuner.results.record import MAX_NAME_CHARS
from gemmtune.tuner.values import (
    Build,
    Knobs,
    Measurement,
    Stage,
    Status,
    Tag,
    timestamp,
)
from gemmtune.tuner.values.measurement import BLANK, UNCHECKED

from . import host, saving, tally
from .as_device import record_list
from .call import Call, knobs_of, short_digest
from .errors import GpuFaultError, StepAsideError, end_strictly
from .history import VARIES, History, doubts_of
from .lease import Lease
from .lookup import MOST_NEIGHBOURS, Lookup, least_like
from .machine import Gpu, Machine
from .neighbours import is_raced
from .settings import Settings
from .store_client import store_client_for

if TYPE_CHECKING:
    from .trial import Trial

# A program whose arguments never repeat, as with a random seed, must not fill the store.
_MOST_CHECKS_STORED = 64
_NO_MEMORY = "there is too little memory to check a kernel's results"

# The binaries that this process has loaded, for which a trial need start no compile workers.
_built: dict[Hashable, Build] = {}


class _LeaseLostError(Exception):
    """This process was taken for dead while it tuned, and another's winner stands."""


class Chosen(NamedTuple):
    # A `triton.Config`.
    config: Any
    # It has none if it is only a guess.
    time_us: float | None = None
    # Whether to choose again at a later call, since this one could prove nothing.
    is_provisional: bool = False


def choose(
    call: Call,
    allowed: list[Any],
    tritons_winner: Callable[[], Any] = lambda: None,
    is_repeat: bool = False,
) -> Chosen:
    """If it raises, the configs that are known to be unsafe have been taken out of `allowed`."""
    if Settings.current().as_device:
        return Chosen(record_list(call, allowed))
    started, choice = time.monotonic(), _Choice(call, allowed, tritons_winner)
    try:
        with tally.showing_progress(choice.kernel):
            return choice.make()
    except torch.OutOfMemoryError:
        raise StepAsideError(_NO_MEMORY) from None
    finally:
        allowed[:] = [c for c in allowed if knobs_of(c) not in choice.known.unsafe] or allowed
        faults = [
            (record.status.value, f"{record.config}: {record.detail}")
            for record in choice.new
            if record.status.is_unsafe
        ]
        if choice.new or not is_repeat:
            seconds = time.monotonic() - started
            tally.count(choice.kernel, choice.outcome, seconds, faults, choice.saved_seconds)


def machine_for(call: Call) -> Machine:
    if torch.compiler.is_compiling() or torch._guards.TracingContext.try_get():
        raise StepAsideError("a kernel is under torch.compile")
    if isinstance(call.jit, triton.JITFunction):
        machine: Machine = Gpu()
    else:
        from .interpreter import Interpreter

        machine = Interpreter()
    if any(tensor.device != machine.where for tensor in call.tensors.values()):
        raise StepAsideError("a kernel's tensors are not all on the current GPU")
    return machine


class _Choice:
    def __init__(self, call: Call, allowed: list[Any], tritons_winner: Callable[[], Any]) -> None:
        self._call, self._settings, self._tritons_winner = call, Settings.current(), tritons_winner
        self._machine = machine_for(call)
        self._store = store_client_for(self._settings, os.getpid())
        self.kernel = call.source.name[-MAX_NAME_CHARS:]
        self._toolchain = program_toolchain(self.kernel, call.source.hash, call.jit)
        self.known = Lookup(call, allowed, self._machine.device, self._toolchain, self._store)
        self._description = description_of(self._machine.device)
        self.outcome, self.saved_seconds = "aside", 0.0
        self._is_ours: Callable[[], bool] = lambda: True
        self._tags: list[str] = []
        self.new: list[Measurement] = []

    def make(self) -> Chosen:
        host.record_crashes(self._store.keep)
        chosen = self._bundled_answer()
        if chosen is None:
            self.known.look_up()
            chosen = self._stored_answer()
        if chosen is None and (self._settings.frozen or self._machine.is_capturing()):
            chosen = self._guess()
        chosen = chosen or self._agreed_answer()
        if self._settings.save and self.outcome != "misses":
            self._save_a_second_opinion()
        self._store.copy_out([*self.known.history.records, *self.new], self._kernel_line)
        return chosen

    def _bundled_answer(self) -> Chosen | None:
        """A bundle's answer for these very arguments comes first, since its binary is at hand."""
        if not self._settings.bundle:
            return None
        self.known.is_bundled = True
        self.known.look_up()
        self.known.is_bundled, best = False, next(iter(self.known.leaders), None)
        return (
            self._stored_answer()
            if best is not None and self.known.history.has_seen(best)
            else None
        )

    def _stored_answer(self) -> Chosen | None:
        best = next(iter(self.known.leaders), None)
        if best is None or not (
            self.known.is_pinned or self.known.is_settled(self.known.history.ranked[best])
        ):
            return None
        if check := self.known.history.check_of(best):
            if (
                self._machine.load(self._call.resolve(self.known.leaders[best])).status
                is not Status.OK
            ):
                return None
            chosen: Chosen | None = self._answer(self.known.leaders[best], check, doubts_of(check))
        else:
            chosen = self._checked(self.known.leaders, self.known.history)
        if chosen:
            # A later final only raced the newcomers, and the longest was the key's whole tuning.
            seconds = (record.call.seconds for record in self.known.history.records if record.call)
            self.outcome, self.saved_seconds = "hits", max(seconds, default=0.0)
        return chosen

    def _checked(self, leaders: dict[Knobs, Any], history: History) -> Chosen | None:
        """The best of them that holds on this call's arguments. None if the call must be tuned."""
        best = next(iter(leaders))
        if self._machine.is_capturing():
            doubt = "its answer is for other arguments, and it was called during graph capture"
            return self._answer(leaders[best], history.ranked[best], [doubt], is_provisional=True)
        pair = {knobs: leaders[knobs] for knobs in (best, least_like(best, leaders))}
        try:
            with self._trial(is_kept=False) as trial:
                accepted = trial.check(pair)
            is_blank = BLANK in trial.doubts
            if not (is_blank or self.known.is_pinned) and history.is_from_blank_data(best):
                self.known.skipped -= history.barred
                self.known.untried = {
                    k: c for k, c in self.known.listed.items() if k not in self.known.skipped
                }
                return None
            if not is_blank and (trial.doubts or accepted != list(pair)):
                if is_raced(history.ranked[best]):  # too few of its configs were timed for a vote
                    if not self.known.is_pinned:
                        return None
                    leaders = leaders | self.known.untried
                with self._trial(is_kept=not self._settings.frozen) as trial:
                    accepted = trial.check(leaders)
        except torch.OutOfMemoryError:
            return self._answer(leaders[best], history.ranked[best], [_NO_MEMORY])
        if not (timing := history.ranked.get(accepted[0])):
            return Chosen(leaders[accepted[0]])
        if timing.stage is not Stage.FINAL and not self.known.is_pinned:
            self.known.leaders = {knobs: leaders[knobs] for knobs in accepted}
            return None
        if not (is_blank or self.known.is_pinned) and history.checks() < _MOST_CHECKS_STORED:
            self._keep([self._as_checked_here(timing, trial.doubts)])
        elif not is_blank and timing.call and history is self.known.history:
            saving.note_records([self._as_checked_here(timing, trial.doubts)])
        return self._answer(leaders[accepted[0]], timing, trial.doubts)

    def _as_checked_here(self, timing: Measurement, doubts: list[str]) -> Measurement:
        """The same timing, with its own date and sizes, as the record of a check on this call."""
        assert timing.call
        warnings = [w for w in timing.warnings if not w.startswith(UNCHECKED)]
        warnings += [UNCHECKED + doubt for doubt in doubts]
        call = timing.call._replace(digest=self._call.shape.digest)
        return replace(timing, call=call, warnings=tuple(warnings))

    def _guess(self) -> Chosen:
        """The winner for another size, Triton's own, a neighbour's, or the first that loads."""
        history = self.known.first_size
        far = self.known.usable(history) if history.is_far else {}
        if not (far or self._settings.frozen):
            raise StepAsideError("a kernel is first called during graph capture")
        self.outcome = "misses"
        if self._settings.strict:
            end_strictly(
                f"{self.kernel} has no answer for {self.known.history.subject.problem.params}"
            )
        if far and (chosen := self._checked(far, history)):
            return chosen._replace(time_us=None)
        theirs = [knobs_of(config) for config in [self._tritons_winner()] if config]
        for _, history in () if theirs else islice(self.known.neighbours(), MOST_NEIGHBOURS):
            with suppress(StepAsideError):  # its leaders may not fit this key
                if (usable := self.known.usable(history)) and (
                    chosen := self._checked(usable, history)
                ):
                    saving.note_records(history.records)
                    return chosen._replace(time_us=None)
        for knobs in (*theirs, *self.known.listed):
            if knobs in self.known.listed and knobs not in self.known.skipped:
                with self._trial(is_kept=False) as trial:
                    if trial.load({knobs: self.known.listed[knobs]}):
                        return Chosen(self.known.listed[knobs])
        raise StepAsideError(f"no config of {self.kernel} can be launched")

    def _agreed_answer(self) -> Chosen:
        """Of all the processes that share the store, the one with the key's lease tunes it."""
        # Pending collectives must end first: another rank may wait for the turn that we take.
        self._machine.synchronize()
        has_lost, self.known.is_live = False, True
        has_news = partial(self.known.has_news, self.new)
        while True:
            with Lease(self._store) as lease:
                if lease.take(self.known.history.subject, has_news):
                    asked = time.monotonic()
                    with host.turn_to_tune() as has_turn:
                        # With only a results file in common, the turn is all that ranks wait for.
                        if not (time.monotonic() - asked > 0.01 and has_news()):
                            # A lease that is lost twice shows only that this host is too slow.
                            self._is_ours = (lambda: True) if has_lost else lease.is_kept
                            with suppress(_LeaseLostError):
                                return self._tune(has_turn)
                            has_lost = True
            self.known.look_up()
            if chosen := self._stored_answer():
                return chosen

    def _tune(self, has_all_cores: bool) -> Chosen:
        ranks = 1 if has_all_cores else int(os.environ.get("LOCAL_WORLD_SIZE", "2"))
        with saving.paused():
            trial, winner = self._race(ranks) or self._search(ranks)
        host.acquit([record for record in trial.records if record.time_us])
        self.outcome = "tuned"
        for knobs, build in trial.builds.items():
            if build.status is Status.OK and (binary := self._binary(trial.configs[knobs])):
                _built[binary] = build
        # Other ranks will rank the stored records, old and new, so this one must do the same.
        history = self.known.history_of(
            self.known.history.subject, [*self.known.history.records, *self.new]
        )
        self.known.leaders = self.known.servable(history)
        checked = (k for k in self.known.leaders if k in trial.configs or history.check_of(k))
        best = next(map(history.ranked.get, checked), None) or winner
        assert isinstance(best.config, Knobs)
        return self._answer((self.known.leaders | trial.configs)[best.config], best, trial.doubts)

    def _race(self, ranks: int) -> tuple["Trial", Measurement] | None:
        """Tries only the leaders of the nearest keys, if those agree."""
        if not (configs := self.known.racers()):
            return None
        self._tags = [self.known.raced_tag]
        with self._trial(is_kept=False, ranks=ranks) as trial:
            trial.builds.update(self._already_built(configs))
            winner = trial.race(configs)
        self._tags = []
        if not winner:
            return None
        self._keep(trial.records)
        return trial, winner

    def _search(self, ranks: int) -> tuple["Trial", Measurement]:
        subject, widening = (
            self.known.history.subject,
            self.known.widening if self._settings.widen else None,
        )
        name = short_digest(repr((subject, self._toolchain, self._call.shape.digest)))
        with host.journal(name) as (finished, note):
            if finished:
                self.known.adopt(
                    self.known.history_of(subject, [*self.known.history.records, *finished])
                )
            configs = {
                k: self.known.leaders[k] for k in self.known.previous_best()
            } | self.known.untried
            with self._trial(is_kept=True, ranks=ranks) as trial:
                trial.builds.update(self._already_built(configs))
                trial.records += finished
                trial.note = note
                return trial, trial.tune(
                    configs, widening, {*self.known.history.ranked, *self.known.skipped}
                )

    def _save_a_second_opinion(self) -> None:
        """Another host checks an answer against this config, where its arguments differ."""
        for knobs in list(self.known.leaders)[:1]:
            self._machine.load(
                self._call.resolve(self.known.leaders[least_like(knobs, self.known.leaders)])
            )

    def _already_built(self, configs: dict[Knobs, Any]) -> dict[Knobs, Build]:
        found = {knobs: _built.get(self._binary(config)) for knobs, config in configs.items()}
        return {knobs: build for knobs, build in found.items() if build}

    def _binary(self, config: Any) -> Hashable:
        is_compiled = isinstance(self._machine, Gpu)
        return binary_of(self._call.resolve(config), self._machine.device) if is_compiled else None

    def _answer(
        self, config: Any, timing: Measurement, doubts: list[str], is_provisional: bool = False
    ) -> Chosen:
        for doubt in doubts:
            tally.warn(f"{self.kernel} is {UNCHECKED}{doubt}")
        if VARIES in timing.warnings:
            tally.warn(f"{self.kernel} with {timing.config}: {VARIES}", f"{self.kernel} {VARIES}")
        return Chosen(config, timing.time_us, is_provisional or BLANK in doubts)

    @contextmanager
    def _trial(self, is_kept: bool, ranks: int = 1) -> Iterator["Trial"]:
        from .trial import Trial  # only now, since a warm start needs nothing of a trial

        jobs = self._settings.jobs or max(usable_cores() // ranks, 1)
        trial = Trial(self._call, self._machine, self._record, jobs, self._settings.compile_timeout)
        try:
            yield trial
        except GpuFaultError:
            self._is_ours = lambda: True
            self._keep(trial.records if is_kept else trial.records[-1:])
            raise
        if is_kept:
            self._keep(trial.records)

    def _keep(self, records: list[Measurement]) -> None:
        if not self._is_ours():
            self._is_ours = lambda: True
            raise _LeaseLostError
        self.new += records
        self.known.unsafe.update(record.config for record in records if record.status.is_unsafe)
        self._store.keep(records)

    def _record(self, knobs: Knobs, status: Status, **fields: Any) -> Measurement:
        tags = self._tags + [Tag.WIDENED] * (knobs not in self.known.listed)
        tags += [Tag.RETRY] * (status is Status.OK and knobs in self.known.history.barred)
        device, _, problem = self.known.history.subject
        fields |= {"tags": tuple(tags), "call": self._call.shape, "description": self._description}
        return Measurement(device, problem, self._toolchain, knobs, status, timestamp(), **fields)

    def _kernel_line(self) -> Annotation:
        calls = {knobs: self._call.resolve(config) for knobs, config in self.known.listed.items()}
        problem = self.known.history.subject.problem
        return kernel_line(self._call.source, problem, calls, self._machine.device)
