"""Compiles a launch of any `@triton.jit` function, for any device, with no GPU.

It takes the path that a real launch takes through Triton, so what is compiled ahead is what runs.
"""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import driver
from triton.runtime.cache import triton_key
from triton.runtime.jit import create_function_from_signature, mangle_type

from gemmtune.tuner import gpu
from gemmtune.tuner.errors import HostError, describe
from gemmtune.tuner.interception import JitCall
from gemmtune.tuner.values import Build, Device, Status, Vendor

from .footprint import judge_build

# ptxas and the linker report these only as text.
_HOST_FAULTS = tuple(os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM))


class Compiler:
    """What a compile worker serves."""

    def __init__(
        self,
        calls: Callable[[Device, Any], Sequence[JitCall]],
        will_launch: bool = False,
        target: Any = None,
    ) -> None:
        """`calls` gives a job's launches. `target` is the driver's, where there is a GPU."""
        self._calls, self._will_launch, self._target = calls, will_launch, target
        warm_up_compiler()

    def build(self, device: Device, job: object) -> Build:
        """Compiles every step. Returns the first failure, or else the last step's build."""
        *earlier, last = self._calls(device, job)
        warm_up_specialiser(is_worker=True)
        for number, call in enumerate(earlier, 1):
            if (build := self._build(call, device)).status is not Status.OK:
                return replace(build, detail=f"step {number}: {build.detail}")
        return self._build(last, device)

    def prove(self, device: Device) -> None:
        """Raises `HostError` unless a trivial kernel compiles afresh."""
        try:
            with triton.knobs.compilation.scope():
                triton.knobs.compilation.always_compile = True
                source = ASTSource(triton.JITFunction(_store_one), {"pointer": "*i32"})
                judge_build(triton.compile(source, target=target_of(device)), device)
        except Exception as error:
            cause = f"this host cannot compile even a trivial kernel: {describe(error)}"
            raise HostError(cause) from None

    def _build(self, call: JitCall, device: Device) -> Build:
        try:
            compiled = compile_for(call, device, self._target)
            if self._will_launch:
                build_stub(compiled.src, compiled.metadata)
            return judge_build(compiled, device)
        except Exception as error:
            if isinstance(error, OSError | MemoryError) or any(map(str(error).count, _HOST_FAULTS)):
                raise HostError(f"this host cannot compile: {describe(error)}") from None
            return Build(Status.COMPILE_ERROR, describe(error))


def target_of(device: Device) -> Any:
    if device.vendor is Vendor.NVIDIA:
        return GPUTarget("cuda", device.capability, device.lane_width)
    _spare_amd_the_import_of_torch()
    return GPUTarget("hip", device.arch, device.lane_width)


def compile_for(call: JitCall, device: Device, target: Any = None) -> Any:
    """Triton's `CompiledKernel`. No other thread of this process may launch meanwhile."""
    with _offline(target or target_of(device)) as offline:
        try:
            return call.warm_up()
        finally:
            call.function.device_caches.pop(offline, None)


def binary_of(call: JitCall, device: Device) -> tuple[Hashable, ...]:
    """Launches for which this is equal share one compile."""
    if not isinstance(call.function, triton.JITFunction):  # the interpreter compiles nothing
        return call.function.fn, repr(call.named)
    _, specialisation, options = _binder(call.function, target_of(device))(**call.named)
    return call.function.fn, repr(specialisation), repr(sorted(options.items()))


def build_stub(source: Any, metadata: Any) -> None:
    """Puts in Triton's cache the C launcher that 3.6 needs for each signature.

    Each takes half a second, which the process that launches would spend on them one by one. If
    it fails, that process meets the same error and reports it.
    """
    with contextlib.suppress(Exception):
        from triton.backends.nvidia import driver as nvidia

        # Later releases have one launcher for all signatures.
        if hasattr(nvidia, "make_launcher") and metadata.target.backend == "cuda":
            nvidia.CudaLauncher(source, metadata)


def warm_up_compiler() -> None:
    """Triton hashes its own 400 MB library before its first compile. Do that while idle."""
    triton_key()


@cache
def warm_up_specialiser(is_worker: bool = False) -> None:
    """Triton 3.6 imports torch when it first looks at an argument, which takes seconds.

    Our own processes show it an empty one. A program must not: its launches would be slower.
    """
    is_spared = (is_worker or gpu.is_command) and "torch" not in sys.modules
    if is_spared:
        sys.modules["torch"] = stand_in = ModuleType("torch")
        vars(stand_in)["Tensor"] = type("Tensor", (), {})
    try:
        mangle_type(0)
    finally:
        if is_spared:
            del sys.modules["torch"]


class OfflineDriver:
    """All that Triton asks of its driver until it loads a binary."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def get_current_target(self) -> Any:
        return self._target

    def get_current_device(self) -> object:
        """A jit function keeps its binaries by this value."""
        return self

    def get_current_stream(self, device: object = None) -> int:
        return 0


@contextlib.contextmanager
def _offline(target: Any) -> Iterator[OfflineDriver]:
    before = driver._active
    driver.set_active(offline := OfflineDriver(target))
    try:
        yield offline
    finally:
        driver.set_active(before)


@cache
def _binder(function: Any, target: Any) -> Any:
    return create_function_from_signature(function.signature, function.params, make_backend(target))


@cache
def _spare_amd_the_import_of_torch() -> None:
    """Triton 3.6 imports it even to ask a stand-in for its size, and lint may have no torch."""
    from triton.backends.amd.compiler import HIPBackend

    theirs = HIPBackend.is_within_2gb
    HIPBackend.is_within_2gb = staticmethod(
        lambda tensor: (
            tensor.ptr_range() < 2**31 if hasattr(tensor, "ptr_range") else theirs(tensor)
        )
    )


def _store_one(pointer: tl.tensor) -> None:
    tl.store(pointer, 1)
