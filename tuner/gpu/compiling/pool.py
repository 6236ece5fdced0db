"""Compiles on every core, in workers that can hang, assert or exit without harm."""

import os
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Self

from gemmtune.tuner.errors import GemmtuneError, HostError, describe
from gemmtune.tuner.gpu.deadlines import DEFAULT_COMPILE_SECONDS, STARTUP_SECONDS
from gemmtune.tuner.gpu.worker import Worker, WorkerError, WorkerKilledError
from gemmtune.tuner.search.testbed import Candidate
from gemmtune.tuner.values import AnyConfig, AnyProblem, Build, Device, Status
from gemmtune.tuner.values.launch import Step, steps_of

from .binary import binary_for, compile_binary, target_of, warm_up_compiler
from .fit import failed_build, judge_build
from .forked import NICENESS
from .loader import load_kernels
from .self_test import blame_the_host_for, prove_the_compiler
from .stub import build_stub


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


class WorkerPool:
    """Fills Triton's cache on disk. Needs no GPU.

    It serves any devices, but a change of architecture costs a new worker: submit by architecture.
    """

    def __init__(self, factory: str, argument: object, jobs: int | None, seconds: float) -> None:
        """Each worker is `factory(argument)`, and has the methods `build` and `prove`."""
        self.jobs = jobs or usable_cores()
        self._factory, self._argument, self._seconds = factory, argument, seconds
        self._builds: dict[tuple[Device, Hashable], Future[Build]] = {}
        self._lock = threading.Lock()
        self._is_closed = False
        self._workers: list[Worker] = []
        self._archs: dict[Worker, str] = {}
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(self.jobs, thread_name_prefix="compile")
        for _ in range(self.jobs):
            self._add_worker()

    def build(self, binary: Hashable, device: Device, *arguments: object) -> Future[Build]:
        """Each binary is built once for each device."""
        with self._lock:
            if (device, binary) not in self._builds:
                self._builds[device, binary] = self._threads.submit(self._build, device, *arguments)
            return self._builds[device, binary]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._is_closed = True
            for worker in self._workers:
                worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.stop()

    def _add_worker(self) -> None:
        with self._lock:
            if not self._is_closed:
                worker = Worker(self._factory, self._argument, nice=NICENESS)
                self._workers.append(worker)
                self._idle.put(worker)

    def _build(self, device: Device, *job: object) -> Build:
        """A failure is put down to the config only once the host has proved sound."""
        attempt = partial(self._call, device, "build", *job, seconds=self._seconds)
        build: Build
        try:
            try:
                build = attempt()
            except WorkerKilledError:  # memory ran out, but another process may have taken it
                build = attempt()
        except WorkerError as error:
            build = failed_build(error)
        if build.status in (Status.COMPILE_ERROR, Status.COMPILE_TIMEOUT):
            try:
                self._call(device, "prove", seconds=STARTUP_SECONDS)
            except WorkerError as error:
                raise HostError(
                    f"this host cannot compile even a trivial kernel: {error}"
                ) from None
        return build

    def _call(self, device: Device, method: str, *arguments: object, seconds: float) -> Any:
        if self._is_closed:
            raise GemmtuneError("the compile pool is closed")
        worker = self._idle.get_nowait()
        # Triton 3.6 carries one AMD target's features into the next compile of the same process.
        if self._archs.setdefault(worker, device.arch) != device.arch:
            worker.stop()
            self._add_worker()
            return self._call(device, method, *arguments, seconds=seconds)
        try:
            worker.wait_until_ready(STARTUP_SECONDS)
        except GemmtuneError as error:
            self._add_worker()
            raise HostError(f"a compile worker could not start: {error}") from None
        try:
            value = worker.call(method, device, *arguments, seconds=seconds)
        except WorkerError:
            self._add_worker()
            raise
        except GemmtuneError:
            self._idle.put(worker)
            raise
        self._idle.put(worker)
        return value


class CompilePool(WorkerPool):
    """Of kernels whose launches are planned with no GPU."""

    def __init__(
        self,
        kernels: Sequence[str],
        jobs: int | None = None,
        seconds: float = DEFAULT_COMPILE_SECONDS,
        *,
        will_launch: bool = False,
    ) -> None:
        self.kernels = load_kernels(kernels)
        super().__init__(f"{__name__}:CompileWorker", (kernels, will_launch), jobs, seconds)

    def submit(self, device: Device, problem: AnyProblem, candidate: Candidate) -> Future[Build]:
        kernel = self.kernels[candidate.kernel]
        try:
            launch = kernel.plan(device, problem, candidate.config)
        except Exception as error:  # this is how a user's plan refuses a config
            refused: Future[Build] = Future()
            refused.set_result(Build(Status.COMPILE_ERROR, f"plan: {describe(error)}"))
            return refused
        binaries = tuple(
            (step.kernel.function.fn, binary_for(step.kernel, device, step.config, step.launch))
            for step in steps_of(kernel, candidate.config, launch)
        )
        return self.build(binaries, device, problem, candidate)

    def submitter(self, kernel: str) -> Callable[[Device, AnyProblem, AnyConfig], Future[Build]]:
        """`submit`, for the configs of one kernel."""
        return lambda device, problem, config: self.submit(
            device, problem, Candidate(kernel, config)
        )


class DeviceBuilder:
    """A pool, as the `Builder` of one device."""

    def __init__(self, pool: CompilePool, device: Device) -> None:
        self._pool = pool
        self._device = device
        self.jobs = pool.jobs

    def submit(self, problem: AnyProblem, candidate: Candidate) -> Future[Build]:
        return self._pool.submit(self._device, problem, candidate)


class CompileWorker:
    def __init__(self, options: tuple[Sequence[str], bool]) -> None:
        kernels, self._will_launch = options
        self._kernels = load_kernels(kernels)
        warm_up_compiler()

    def build(self, device: Device, problem: AnyProblem, candidate: Candidate) -> Build:
        """That of the kernel's own function, unless an earlier step fails."""
        kernel, config = self._kernels[candidate.kernel], candidate.config
        *earlier, last = steps_of(kernel, config, kernel.plan(device, problem, config))
        for number, step in enumerate(earlier, 1):
            if (build := self._build_step(step, device)).status is not Status.OK:
                return replace(build, detail=f"step {number}: {build.detail}")
        return self._build_step(last, device)

    def prove(self, device: Device) -> None:
        prove_the_compiler(target_of(device))

    def _build_step(self, step: Step, device: Device) -> Build:
        binary = binary_for(step.kernel, device, step.config, step.launch)
        try:
            compiled = compile_binary(step.kernel, device, binary)
            if self._will_launch:
                build_stub(compiled)
            return judge_build(compiled, device)
        except Exception as error:
            blame_the_host_for(error)
            return Build(Status.COMPILE_ERROR, describe(error))
