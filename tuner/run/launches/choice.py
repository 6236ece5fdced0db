"""Chooses the options for one key of a plain launch, from the calls that it has sampled."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gemmtune.tuner.gpu.compiling.loader import program_toolchain
from gemmtune.tuner.gpu.compiling.pool import usable_cores
from gemmtune.tuner.gpu.recorded.kernel import kernel_line
from gemmtune.tuner.results import Subject
from gemmtune.tuner.results.devices import description_of
from gemmtune.tuner.results.launches import LEAST_GAIN, launch_finals, launch_gains
from gemmtune.tuner.results.record import MAX_NAME_CHARS
from gemmtune.tuner.run import host, saving
from gemmtune.tuner.run.call import Call
from gemmtune.tuner.run.errors import GpuFaultError
from gemmtune.tuner.run.history import History, is_deterministic
from gemmtune.tuner.run.lease import Lease
from gemmtune.tuner.run.machine import Machine
from gemmtune.tuner.run.settings import Settings
from gemmtune.tuner.run.store_client import StoreClient, store_client_for
from gemmtune.tuner.run.trial import Trial
from gemmtune.tuner.values import (
    Build,
    Knobs,
    Measurement,
    OpProblem,
    Status,
    Tag,
    timestamp,
)

from .space import AS_WRITTEN, LaunchSpace

MOST_SAMPLES = 8
# One key's tuning should end within ten seconds, its timing included.
_COMPILE_SECONDS = 7.0


class LaunchChoice:
    """It keeps no call, so that it keeps none of the program's tensors."""

    def __init__(
        self, call: Call, problem: OpProblem, machine: Machine, space: LaunchSpace, site: str
    ) -> None:
        self._machine, self._space, self._site = machine, space, site
        self._settings = Settings.current()
        kernel = call.source.name[-MAX_NAME_CHARS:]
        self._subject = Subject(machine.device.name, kernel, problem)
        self._toolchain = program_toolchain(kernel, call.source.hash, call.jit)
        # What the last trial found wrong, for the closing table.
        self.faults: list[Measurement] = []
        # The mean gain of each config that has lost on no sample.
        self._gains: dict[Knobs, float] = {}
        self.look_up(call)

    @property
    def _store(self) -> StoreClient:
        return store_client_for(self._settings, os.getpid())

    def look_up(self, call: Call) -> None:
        host.record_crashes(self._store.keep)
        key = self._subject, self._toolchain
        bundled = self._store.bundled_records(*key) if self._settings.bundle else []
        self._records = bundled or self._store.records(*key)
        self._read(call)

    @property
    def best(self) -> tuple[Knobs, float]:
        """The options to use, and their gain."""
        knobs, gain = max(self._gains.items(), key=lambda pair: pair[1], default=(AS_WRITTEN, 1.0))
        return (knobs, gain) if gain >= LEAST_GAIN else (AS_WRITTEN, 1.0)

    @property
    def is_tuned(self) -> bool:
        return bool(self.samples) and not (self._settings.retry and self._untried_failures)

    @property
    def is_settled(self) -> bool:
        """Whether more samples could change nothing, or are not worth their time."""
        return self.is_tuned and (len(self.samples) >= MOST_SAMPLES or self.best[0] == AS_WRITTEN)

    def check(self, call: Call, builds: dict[Knobs, Build]) -> None:
        """Holds the best options to the launch as written, with no timing."""
        while (best := self.best[0]) != AS_WRITTEN:
            with self._trial(call, builds, is_stored=False) as trial:
                if best in trial.check(self._space.allowed([AS_WRITTEN, best])):
                    return
            self._gains.pop(best, None)

    def sample(self, call: Call, builds: dict[Knobs, Build], share: float, seconds: float) -> None:
        """Searches on a key's first sample. On the others, races what has not yet lost."""

        def is_sampled() -> bool:
            self.look_up(call)
            return self.is_tuned and call.shape.digest in self.samples

        # Pending collectives must end first: another rank may wait for the turn that we take.
        self._machine.synchronize()
        with Lease(self._store) as lease:
            if lease.take(self._subject, is_sampled):
                with host.turn_to_tune():
                    if not is_sampled():
                        self._race(call, builds, share, seconds)

    def _race(self, call: Call, builds: dict[Knobs, Build], share: float, seconds: float) -> None:
        is_search = not self.is_tuned
        proposals = [AS_WRITTEN, *self._gains, *(self._space.first_wave() if is_search else ())]
        configs = self._space.allowed(k for k in proposals if k not in self._skipped)
        with self._trial(call, builds, is_stored=True, share=share) as trial:
            trial.limit(min(seconds, _COMPILE_SECONDS))
            trial.tune(configs, self._space if is_search else None, self._skipped, self._gains)
        self._untried_failures = False

    def _read(self, call: Call) -> None:
        history = History(call, self._subject, self._toolchain, self._records, is_pinned=False)
        failed = {*history.failed, *host.suspects(self._toolchain)} - {AS_WRITTEN}
        self._barred, self._untried_failures = history.barred, bool(failed)
        self._skipped: set[object] = set() if self._settings.retry else {*failed}
        finals = launch_finals(history.records)
        # The digests of the calls on which configs have been raced.
        self.samples = {final.call.digest for final in finals if final.call}
        barred = {*history.barred, *(history.varying if is_deterministic() else ())}
        gains = launch_gains(final for final in finals if final.config not in barred)
        allowed = self._space.allowed(knobs for knobs in gains if isinstance(knobs, Knobs))
        self._gains = {knobs: gains[knobs] for knobs in allowed}

    @contextmanager
    def _trial(
        self, call: Call, builds: dict[Knobs, Build], is_stored: bool, share: float = 0.0
    ) -> Iterator[Trial]:
        device, _, problem = self._subject
        description = description_of(self._machine.device)

        def record(knobs: Knobs, status: Status, **fields: Any) -> Measurement:
            tags = Tag.LAUNCH, *[Tag.RETRY] * (status is Status.OK and knobs in self._barred)
            fields |= {"tags": tags, "call": call.shape, "description": description}
            return Measurement(
                device, problem, self._toolchain, knobs, status, timestamp(), **fields
            )

        jobs, seconds = self._settings.jobs or usable_cores(), self._settings.compile_timeout
        trial = Trial(call, self._machine, record, jobs, seconds, AS_WRITTEN, builds)
        try:
            with saving.paused():
                yield trial
        except GpuFaultError:
            self._keep(call, trial.records, share)
            raise
        self.faults = [record for record in trial.records if record.status.is_unsafe]
        if is_stored:
            self._keep(call, trial.records, share)

    def _keep(self, call: Call, records: Sequence[Measurement], share: float) -> None:
        where = {"site": self._site, "share": round(share, 4)}
        records = [replace(r, call=r.call and r.call._replace(**where)) for r in records]  # type: ignore[arg-type]
        self._store.keep(records)
        self._records = [*self._records, *records]
        self._read(call)
        self.copy_out(call)

    def copy_out(self, call: Call) -> None:
        def line() -> Any:
            configs = self._space.allowed([AS_WRITTEN])
            calls = {knobs: call.resolve(config) for knobs, config in configs.items()}
            return kernel_line(call.source, self._subject.problem, calls, self._machine.device)

        own = [record for record in self._records if record.problem == self._subject.problem]
        self._store.copy_out(own, line)
