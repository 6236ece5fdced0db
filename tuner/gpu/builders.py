"""Turns a search's candidates into jobs for the compile pool."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self

from gemmtune.tuner.errors import describe
from gemmtune.tuner.interception import JitCall
from gemmtune.tuner.search.testbed import Candidate, ProblemRefusedError
from gemmtune.tuner.values import AnyConfig, AnyProblem, Build, Device, Status

from .compiling.compiler import Compiler, binary_of, warm_up_specialiser
from .compiling.launches import planned_calls
from .compiling.loader import load_kernels
from .compiling.pool import CompilePool
from .deadlines import DEFAULT_COMPILE_SECONDS
from .runner import CallableRunner
from .worker import WorkerError


class KernelPool:
    """Compiles kernels whose launches are planned with no GPU."""

    def __init__(
        self,
        kernels: Sequence[str],
        jobs: int | None = None,
        seconds: float = DEFAULT_COMPILE_SECONDS,
        *,
        will_launch: bool = False,
    ) -> None:
        self.kernels = load_kernels(kernels)
        limits = {"jobs": jobs, "seconds": seconds}
        self._pool = CompilePool.spawning(kernel_compiler, kernels, will_launch, **limits)
        self.jobs = self._pool.jobs
        warm_up_specialiser()  # while the workers start, and not when they wait for their first job

    def submit(self, device: Device, problem: AnyProblem, candidate: Candidate) -> Future[Build]:
        kernel = self.kernels[candidate.kernel]
        try:
            launch = kernel.plan(device, problem, candidate.config)
        except Exception as error:  # this is how a user's plan refuses a config
            refused: Future[Build] = Future()
            refused.set_result(Build(Status.COMPILE_ERROR, f"plan: {describe(error)}"))
            return refused
        calls = planned_calls(kernel, device, candidate.config, launch)
        binaries = tuple(binary_of(call, device) for call in calls)
        return self._pool.build(device, (problem, candidate), binaries)

    def submitter(self, kernel: str) -> Callable[[Device, AnyProblem, AnyConfig], Future[Build]]:
        """`submit`, for the configs of one kernel."""
        return lambda device, problem, config: self.submit(
            device, problem, Candidate(kernel, config)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.__exit__()


def kernel_compiler(specs: Sequence[str], will_launch: bool) -> Compiler:
    kernels = load_kernels(specs)

    def calls(device: Device, job: tuple[AnyProblem, Candidate]) -> list[JitCall]:
        problem, (name, config) = job
        launch = kernels[name].plan(device, problem, config)
        return planned_calls(kernels[name], device, config, launch)

    return Compiler(calls, will_launch)


class KernelBuilder:
    """A pool, as the `Builder` of one device."""

    def __init__(self, pool: KernelPool, device: Device) -> None:
        self._pool, self._device, self.jobs = pool, device, pool.jobs

    def submit(self, problem: AnyProblem, candidate: Candidate) -> Future[Build]:
        return self._pool.submit(self._device, problem, candidate)


class CallableBuilder:
    """Finds a config's launches on the GPU's worker, and compiles them on all cores."""

    def __init__(self, pool: CompilePool, runner: CallableRunner) -> None:
        self._pool, self._runner = pool, runner
        self.jobs = pool.jobs
        # These callables cannot run without their launches, so the GPU's worker compiles them.
        self._opaque: set[str] = set()

    def submit(self, problem: AnyProblem, candidate: Candidate) -> Future[Build]:
        found: Any = []
        try:
            if candidate.kernel not in self._opaque:
                found = self._runner.call("launches", problem, candidate)
        except WorkerError:
            self._opaque.add(candidate.kernel)
        except ProblemRefusedError:
            pass  # measuring will refuse it too, and say why
        if isinstance(found, Build):
            return _all_of([], found)
        device = self._runner.device
        return _all_of([self._pool.build(device, launch, launch) for launch in found], Build())


def _all_of(parts: Sequence[Future[Build]], empty: Build) -> Future[Build]:
    """Gives the first failure, or else the largest binary's build."""
    whole: Future[Build] = Future()
    lock = threading.Lock()

    def settle(_: object = None) -> None:
        with lock:
            if whole.done() or not all(part.done() for part in parts):
                return
            try:
                builds = [part.result() for part in parts] or [empty]
            except BaseException as error:  # a cancelled part, too
                whole.set_exception(error)
                return
            chosen = max(builds, key=lambda b: (b.status is not Status.OK, b.shared_bytes or 0))
            whole.set_result(replace(chosen, spills=any(build.spills for build in builds)))

    for part in parts:
        part.add_done_callback(settle)
    settle()
    return whole
