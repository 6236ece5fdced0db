"""Triton's interpreter as a machine. It checks results with no GPU."""

import contextlib
import dataclasses
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from triton.runtime.interpreter import interpreter_builder

from gemmtune.tuner.devices import find_device
from gemmtune.tuner.gpu.checking.copies import Copies
from gemmtune.tuner.gpu.checking.effects import TF32_EPSILON, Effects, epsilon_of
from gemmtune.tuner.gpu.timing.single import Lap
from gemmtune.tuner.interception import JitCall
from gemmtune.tuner.values import Build, Status

from .call import Call, Tensors, replaced

_ACCESSES = re.compile(r"create_(masked_load|masked_store|atomic_(cas|rmw|load|store))")
_ARITHMETIC = ("binary_op", "cast_impl", "create_fp_to_fp", "create_dot")


class Interpreter:
    """Its times are filed under a device of its own."""

    def __init__(self) -> None:
        self.where = torch.device("cpu")
        title = "Triton's interpreter, with an A100's limits"
        self.device = dataclasses.replace(
            find_device("a100"), name="interpreter", title=title, aliases=(), source=""
        )

    def is_capturing(self) -> bool:
        return False

    def builds(
        self, calls: Sequence[JitCall], at_once: int, seconds: float
    ) -> Iterator[tuple[int, Build]]:
        return enumerate(map(self.load, calls))

    def load(self, call: JitCall) -> Build:
        return Build(Status.OK)

    def effects(self, call: Call, config: Any, launch: Callable[[Tensors], object]) -> Effects:
        """There is no IR, so one launch on copies of all the tensors is watched."""
        copies = Copies(call.tensors, written=call.tensors, read=call.tensors).tensors
        observer = _Observer(copies)
        try:
            with observer.watching():
                launch(copies)
        except _WritesElsewhere:
            return Effects(writes_elsewhere=True)
        return observer.effects()

    def lending(self, needed_bytes: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        pass

    def stopwatch(self) -> Lap:
        return self.time_once

    def time_once(self, launch: Callable[[], object]) -> float:
        started = time.perf_counter()
        launch()
        return 1e6 * (time.perf_counter() - started)

    def watch(self) -> contextlib.AbstractContextManager[set[str]]:
        return contextlib.nullcontext(set())


class _WritesElsewhere(BaseException):
    """It stops a launch before the write, and the interpreter does not catch it."""


class _Observer:
    def __init__(self, tensors: Tensors) -> None:
        storages = {name: tensor.untyped_storage() for name, tensor in tensors.items()}
        self._spans = {
            n: range(s.data_ptr(), s.data_ptr() + s.nbytes()) for n, s in storages.items()
        }
        self._loads: Counter[str] = Counter()
        self._writes: set[str] = set()
        self._scratch: set[str] = set()
        self._makes_pointers = self._has_atomics = self._waits = False
        self._programs, self._epsilon = 0, 0.0

    def effects(self) -> Effects:
        reads = {name: count / self._programs for name, count in self._loads.items()}
        writes, scratch = frozenset(self._writes), frozenset(self._scratch)
        return Effects(
            reads,
            writes,
            scratch,
            takes_turns=self._has_atomics,
            epsilon=self._epsilon,
            waits=self._waits,
            has_atomics=self._has_atomics,
        )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        watchers: dict[str, Callable[..., Any]] = {"create_int_to_ptr": self._make_pointer}
        watchers["set_grid_idx"] = self._start_program
        watchers |= dict.fromkeys(
            filter(_ACCESSES.fullmatch, dir(interpreter_builder)), self._access
        )
        watchers |= dict.fromkeys(_ARITHMETIC, self._compute)
        with contextlib.ExitStack() as stack:
            for name, watcher in watchers.items():
                watched = partial(watcher, getattr(interpreter_builder, name))
                stack.enter_context(replaced(interpreter_builder, name, watched))
            yield

    def _start_program(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._programs += 1
        return method(*args, **kwargs)

    def _make_pointer(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        self._makes_pointers = True
        return method(*args, **kwargs)

    def _access(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        addresses = args[method.__name__.endswith("rmw")].data
        touched = {
            name
            for name, span in self._spans.items()
            if ((addresses >= span.start) & (addresses < span.stop)).any()
        }
        is_atomic = "atomic" in method.__name__
        self._has_atomics |= is_atomic
        self._waits |= method.__name__.endswith("cas")  # it is how a lock is taken
        if is_atomic or "load" in method.__name__:
            self._loads.update(dict.fromkeys(touched, addresses.size))
            self._scratch |= touched & self._writes
        if is_atomic or "store" in method.__name__:
            if self._makes_pointers and not touched:
                raise _WritesElsewhere
            self._writes |= touched
            self._scratch -= touched
        return method(*args, **kwargs)

    def _compute(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        is_product = method.__name__ == "create_dot"
        types = str((args[0] if is_product else result).dtype).replace("fp", "f")
        least = TF32_EPSILON if is_product and "f64" not in types else 0.0
        self._epsilon = max(self._epsilon, least, epsilon_of(types))
        return result
