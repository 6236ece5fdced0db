"""Sorts a plain launch's calls into keys by their size, and decides when to spend time on one."""

import atexit
import copy
import inspect
import math
import os
import re
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from triton.knobs import runtime
from triton.runtime import Autotuner

from gemmtune.tuner.gpu.checking.agreement import are_blank
from gemmtune.tuner.gpu.compiling.footprint import judge_build
from gemmtune.tuner.run import tally
from gemmtune.tuner.run.call import Call, short_digest
from gemmtune.tuner.run.choice import machine_for
from gemmtune.tuner.run.errors import StepAsideError
from gemmtune.tuner.run.history import SIZE_CLASS
from gemmtune.tuner.run.machine import Machine
from gemmtune.tuner.run.patch import choosing_safely
from gemmtune.tuner.run.settings import Settings
from gemmtune.tuner.values import Build, Knobs

from .choice import LaunchChoice
from .space import AS_WRITTEN, LaunchOptions, LaunchSpace, hazard

# A key is tuned once its kernel has this part of the time, and the key itself this much of it.
_LEAST_SHARE, _LEAST_TOTAL_US = 0.02, 100.0
# Below these, sizes make no difference to which options are fastest.
_LEAST_PROGRAMS, _LEAST_LENGTH = 32, 16
# A call with new arguments is looked at this many times for each key, and then only in its turn.
_MOST_EARLY_VISITS = 32
_MOST_ARGUMENTS_KEPT = 1 << 14
_MOST_LENGTHS = 1 << 16
# A stride only repeats a size, and a seed would make every call's arguments new.
_NO_LENGTH = re.compile("stride|seed", re.IGNORECASE)
_NO_HOOKS = object()

Grid = tuple[int, ...]


@dataclass(eq=False, slots=True)
class _Key:
    """The calls of one binary whose sizes are of one class."""

    size: str
    kernel: str
    site: str
    # What launches the chosen options.
    variant: Any
    calls: int = 0
    # The call at which `visit` next runs.
    due: float = 1
    early_visits: int = 0
    # Of a recent call as written. It is 0 until one has been timed.
    time_us: float = 0.0
    choice: LaunchChoice | None = None
    knobs: Knobs = AS_WRITTEN
    gain: float = 1.0
    is_checked: bool = False
    # Why it stays as written, if it was not tuned.
    note: str = "too little of the time"


_keys: list[_Key] = []
_spent_seconds = 0.0


class _Launch(ABC):
    """One binary of a kernel, as the program launches it."""

    def __init__(self, jit: Any, options: Mapping[str, Any], site: str, as_written: Any) -> None:
        self._jit, self._options, self._site, self._as_written = jit, options, site, as_written
        self._by_size: dict[str, _Key] = {}
        self._by_arguments: dict[object, _Key] = {}
        # Among the arguments: the integers that may be lengths, and the place of an index tensor.
        self._lengths: Callable[[Sequence[Any]], Any] | None = None
        self._index: int | None = None
        self._space: LaunchSpace | None = None
        self._inputs: list[str] = []
        self._hazard = ""
        self._builds: dict[Knobs, Build] = {}

    def key_of(self, grid: Grid, args: Sequence[Any]) -> _Key:
        """This runs at every launch."""
        lengths, index = self._lengths or self._find_sizes(args), self._index
        exact = grid, lengths(args), 0 if index is None else args[index].numel()
        key = self._by_arguments.get(exact) or self._classify(*exact)
        key.calls += 1
        return key

    def visit(self, key: _Key, grid: Grid, args: Sequence[Any], launch: Callable[[], Any]) -> None:
        """Does what is due for the key, and then makes the program's launch."""
        is_timed = False
        with choosing_safely(), tally.showing_progress(key.kernel):
            key.due = math.inf  # it stays so if this fails
            try:
                call = self._call(grid, args)
                machine = machine_for(call)
                is_timed = self._advance(key, call, machine) and not machine.is_capturing()
            except StepAsideError as error:
                key.note = str(error)
            except torch.OutOfMemoryError:
                key.note = "there is too little memory to copy what it writes"
        if is_timed:
            key.time_us = machine.time_once(launch) * key.gain
        else:
            launch()
        _report([key])

    @abstractmethod
    def _variant(self, call: Call, knobs: Knobs) -> Any: ...

    def _build(self, machine: Machine) -> Build:
        return Build()

    def _classify(self, grid: Grid, lengths: tuple[int, ...], indices: int) -> _Key:
        powers = [(max(size, _LEAST_LENGTH).bit_length() - 1) // 2 for size in (*lengths, indices)]
        programs = 1 << (max(math.prod(grid), _LEAST_PROGRAMS).bit_length() - 1)
        size = f"{programs}+ programs {short_digest(str(powers))[:6]}"
        if not (key := self._by_size.get(size)):
            name = self._jit.fn.__name__
            key = self._by_size[size] = _Key(size, name, self._site, self._as_written)
            _keys.append(key)
        elif key.early_visits < _MOST_EARLY_VISITS and key.due < math.inf:
            key.early_visits, key.due = key.early_visits + 1, 0
        if len(self._by_arguments) >= _MOST_ARGUMENTS_KEPT:
            self._by_arguments.clear()
        self._by_arguments[grid, lengths, indices] = key
        return key

    def _find_sizes(self, args: Sequence[Any]) -> Callable[[Sequence[Any]], Any]:
        """Lengths often live in tensors. The largest integer one counts sequences or pages."""
        parameters = enumerate(inspect.signature(self._jit.fn).parameters.values())
        names = {at: own.name for at, own in parameters if "constexpr" not in str(own.annotation)}
        indices = [
            at for at in names if isinstance(args[at], torch.Tensor) and _are_indices(args[at])
        ]
        self._index = max(indices, key=lambda at: args[at].numel(), default=None)
        numbers = [at for at in names if type(args[at]) is int and not _NO_LENGTH.search(names[at])]
        # The first comes twice, so that one length is a tuple too.
        self._lengths = itemgetter(*numbers, numbers[0]) if numbers else lambda _: ()
        return self._lengths

    def _call(self, grid: Grid, args: Sequence[Any]) -> Call:
        tuner = Autotuner(self._jit, self._jit.arg_names, [], [], None, None)
        named = dict(zip(self._jit.arg_names, args, strict=True))
        return Call(tuner, named, {**self._options, "grid": grid, "warmup": False})

    def _advance(self, key: _Key, call: Call, machine: Machine) -> bool:
        """Returns whether the launch is to be timed."""
        settings, started = Settings.current(), time.monotonic()
        key.kernel = call.source.name
        if not self._space:
            self._inspect(call, machine)
        assert self._space
        if self._hazard:
            key.note = self._hazard
            return not settings.frozen
        if is_new := key.choice is None:
            written = {"options": str(Knobs(_scalars(self._options))), SIZE_CLASS: key.size}
            key.choice = LaunchChoice(call, call.problem(**written), machine, self._space, key.site)
        choice = key.choice
        was_tuned, is_pinned = (
            choice.is_tuned,
            settings.frozen or bool(settings.snapshot and choice.is_tuned),
        )
        choice.faults, is_done = [], False
        if not machine.is_capturing():
            is_done = self._use_call(key, choice, call, machine, is_pinned)
        key.knobs, key.gain = choice.best
        key.variant = self._variant(call, key.knobs) if key.knobs else self._as_written
        key.note = "" if choice.is_tuned else "no stored answer" if is_pinned else key.note
        if not is_done:
            key.due = key.calls + 1 if machine.is_capturing() else 1 << key.calls.bit_length()
        outcome = "tuned" if choice.is_tuned > was_tuned else "hits" if was_tuned else "misses"
        if is_new and was_tuned:
            choice.copy_out(call)
        if outcome == "tuned" or choice.faults or (is_new and (was_tuned or is_pinned)):
            faults = [(f.status.value, f"{f.config}: {f.detail}") for f in choice.faults]
            tally.count(key.kernel, outcome, time.monotonic() - started, faults)
        return not (settings.frozen or key.time_us)

    def _inspect(self, call: Call, machine: Machine) -> None:
        config = LaunchOptions(AS_WRITTEN)
        effects = machine.effects(call, config, lambda copies: call.launch(config, _now, copies))
        self._hazard = hazard(self._jit, call.source, self._options, effects)
        self._inputs = [name for name in effects.reads if name not in effects.writes]
        build, names = self._build(machine), self._jit.arg_names
        self._builds[AS_WRITTEN] = build
        self._space = LaunchSpace(machine.device, self._options, names, effects, build)

    def _use_call(
        self, key: _Key, choice: LaunchChoice, call: Call, machine: Machine, is_pinned: bool
    ) -> bool:
        """Tunes, samples or checks on this call, as is due. Returns whether no more is needed."""
        global _spent_seconds
        left = Settings.current().budget - _spent_seconds
        may_time = not (is_pinned or choice.is_settled) and left > 0
        if not (choice.is_tuned or (may_time and _is_worthwhile(key))):
            key.note = key.note if may_time else "the budget is spent"
            return not may_time
        if not may_time and (key.is_checked or choice.best[0] == AS_WRITTEN):
            return True
        call.shape = call.shape._replace(digest=_data_digest(call), sizes=())
        if call.shape.digest in choice.samples and choice.is_tuned:
            key.is_checked = True
            return not may_time
        if are_blank([call.tensors[name] for name in self._inputs if name in call.tensors]):
            key.note = "it has only been given blank data"
            return False
        started = time.monotonic()
        try:
            if may_time:
                choice.sample(call, self._builds, _share(key.kernel), left)
            else:
                choice.check(call, self._builds)
        finally:
            _spent_seconds += time.monotonic() - started
        key.is_checked = True
        return choice.is_settled or not may_time


class CompiledLaunch(_Launch):
    def __init__(self, jit: Any, options: Mapping[str, Any], site: str, compiled: Any) -> None:
        # Trials launch a copy with a cache of its own, so that they do not come back through here.
        private = copy.copy(jit)
        private.device_caches, private.pre_run_hooks = defaultdict(private.create_binder), []
        super().__init__(private, options, site, _handles(compiled))
        self._compiled = compiled

    def take_over(self) -> None:
        key_of, visit, describe = self.key_of, self.visit, self._compiled.launch_metadata

        # Triton passes the grid, the stream, the binary's two handles, and three values for hooks.
        def run(x, y, z, stream, _, __, info, enter, leave, *args):  # type: ignore[no-untyped-def]
            key = key_of((x, y, z), args)
            if info is _NO_HOOKS:
                info = enter = leave = None
            if key.calls < key.due:
                launcher, function, metadata = key.variant
                return launcher(x, y, z, stream, function, metadata, info, enter, leave, *args)
            launch = partial(_launch_variant, key, (x, y, z, stream), (info, enter, leave, *args))
            return visit(key, (x, y, z), args, launch)

        def describe_if_hooked(*args: Any) -> Any:
            """Triton describes each launch, even to no hook. Skipping it pays part of `run`."""
            enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
            is_hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
            return describe(*args) if is_hooked else _NO_HOOKS

        self._compiled._run, self._compiled.launch_metadata = run, describe_if_hooked

    def _variant(self, call: Call, knobs: Knobs) -> Any:
        return _handles(call.resolve(LaunchOptions(knobs)).warm_up())

    def _build(self, machine: Machine) -> Build:
        return judge_build(self._compiled, machine.device)


class InterpretedLaunch(_Launch):
    """Options make no difference to the interpreter, but a program can be rehearsed on it."""

    @classmethod
    def make(
        cls,
        jit: Any,
        run: Any,
        options: Mapping[str, Any],
        site: str,
        grid: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        bound = inspect.signature(jit.fn).bind(*args, **kwargs)
        bound.apply_defaults()
        sizes, args = tuple(grid(bound.arguments) if callable(grid) else grid), bound.args
        new = cls(jit, options, site, {})
        binary = new._call(sizes, args).problem(), tuple(map(type, args)), str(options)
        self = vars(jit).setdefault("_launches", {}).setdefault(binary, new)
        key = self.key_of(sizes, args)

        def launch() -> None:
            run(jit, *args, grid=sizes, warmup=False, **{**options, **key.variant})

        launch() if key.calls < key.due else self.visit(key, sizes, args, launch)

    def _variant(self, call: Call, knobs: Knobs) -> Any:
        return knobs.to_json()


def _handles(compiled: Any) -> tuple[Any, Any, Any]:
    """A bound method is quicker to call than its object, with so many arguments."""
    return compiled.run.__call__, compiled.function, compiled.packed_metadata


def _launch_variant(key: _Key, before: Sequence[Any], after: Sequence[Any]) -> None:
    launcher, function, metadata = key.variant
    launcher(*before, function, metadata, *after)


def _now(launch: Callable[[], None]) -> None:
    launch()


def _scalars(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if isinstance(value, int)}


def _are_indices(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _data_digest(call: Call) -> str:
    """Calls whose sizes, and whose lengths in tensors, are within a factor of two are alike."""
    tensors = [t for t in call.tensors.values() if _are_indices(t)]
    sums = [abs(int(tensor.sum())) for tensor in tensors if tensor.numel() <= _MOST_LENGTHS]
    return short_digest(str([size.bit_length() for size in (*call.shape.sizes, *sums)]))


def _share(kernel: str) -> float:
    times = [(key.kernel, key.calls * key.time_us) for key in _keys]
    return sum(us for name, us in times if name == kernel) / (sum(us for _, us in times) or 1)


def _is_worthwhile(key: _Key) -> bool:
    return key.calls * key.time_us >= _LEAST_TOTAL_US and _share(key.kernel) >= _LEAST_SHARE


def _report(keys: Sequence[_Key]) -> None:
    for key in keys:
        row: dict[str, Any] = {"kernel": key.kernel, "site": key.site, "size": key.size}
        row["note"] = key.note
        row |= {"options": str(key.knobs), "gain": key.gain, "us": key.calls * key.time_us}
        tally.note_launch(f"{os.getpid()} {id(key)}", row)


atexit.register(_report, _keys)
