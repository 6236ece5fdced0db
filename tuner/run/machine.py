"""Where a call's kernels run. `interpreter.py` has the other implementation."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol

import torch
import triton
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from gemmtune.tuner.errors import describe
from gemmtune.tuner.gpu.compiling.compiler import build_stub
from gemmtune.tuner.gpu.compiling.pool import build_in_forks
from gemmtune.tuner.gpu.detect import detect
from gemmtune.tuner.gpu.timing.interference import Watch
from gemmtune.tuner.gpu.timing.single import FlushedLap, Lap
from gemmtune.tuner.gpu.timing.sizing import rotation_bytes
from gemmtune.tuner.gpu.timing.stream import StreamQueue
from gemmtune.tuner.interception import JitCall
from gemmtune.tuner.values import Build, Device, Status, Vendor

from .call import Call, Tensors, replaced, tensors_of

if TYPE_CHECKING:
    from gemmtune.tuner.gpu.checking.effects import Effects

# For the temporaries of a comparison.
_SPARE_BYTES = 1 << 29
_CU_LIMIT_STACK_SIZE = 0
_HEAD_START_US = 500


class Machine(Protocol):
    device: Device
    where: torch.device

    def is_capturing(self) -> bool: ...

    def builds(
        self, calls: Sequence[JitCall], at_once: int, seconds: float
    ) -> Iterator[tuple[int, Build]]:
        """Each call's index and build, as it ends. Those that are sound have been loaded."""

    def load(self, call: JitCall) -> Build:
        """Compiles in this process, so it is for a config that is known to compile."""

    def effects(self, call: Call, config: Any, launch: Callable[[Tensors], object]) -> "Effects":
        """Of a loaded config. `launch` runs it on copies, for a machine that has no IR to read."""

    def lending(self, needed_bytes: int) -> contextlib.AbstractContextManager[None]:
        """Raises if that memory is not free, and afterwards gives back all that a trial took."""

    def synchronize(self) -> None: ...

    def stopwatch(self) -> Lap: ...

    def time_once(self, launch: Callable[[], object]) -> float:
        """The microseconds of one launch of the program's own, which cannot be repeated."""

    def watch(self) -> contextlib.AbstractContextManager[set[str]]: ...


class Gpu:
    def __init__(self) -> None:
        self.where = torch.device("cuda", torch.cuda.current_device())
        self.device = detect(self.where.index)

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def builds(
        self, calls: Sequence[JitCall], at_once: int, seconds: float
    ) -> Iterator[tuple[int, Build]]:
        target = driver.active.get_current_target()
        for index, build in build_in_forks(calls, self.device, at_once, seconds, target):
            loaded = self._load(calls[index]) if build.status is Status.OK else build
            yield index, build if loaded.status is Status.OK else loaded

    def load(self, call: JitCall) -> Build:
        with _building_the_stub_meanwhile(call.function):
            return self._load(call)

    def effects(self, call: Call, config: Any, launch: Callable[[Tensors], object]) -> "Effects":
        from gemmtune.tuner.gpu.checking.effects import effects_of

        resolved = call.resolve(config)
        return effects_of(resolved.warm_up(), list(tensors_of(resolved.named, call.jit.arg_names)))

    @contextlib.contextmanager
    def lending(self, needed_bytes: int) -> Iterator[None]:
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        needed_bytes += rotation_bytes(self.device) + _SPARE_BYTES
        if needed_bytes > torch.cuda.mem_get_info()[0] + cached:
            raise torch.OutOfMemoryError
        with _restoring_the_stack(self.device):
            yield
        # Libraries that allocate outside torch, such as NCCL, cannot use what it has cached.
        torch.cuda.empty_cache()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.where)

    def stopwatch(self) -> Lap:
        return FlushedLap(StreamQueue(rotation_bytes(self.device)))

    def time_once(self, launch: Callable[[], object]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        StreamQueue.pause(_HEAD_START_US)  # so that the time does not include the host's
        start.record()
        launch()
        end.record()
        end.synchronize()
        return 1000 * float(start.elapsed_time(end))

    def watch(self) -> contextlib.AbstractContextManager[set[str]]:
        return Watch(str(torch.cuda.get_device_properties(self.where).uuid)).during()

    def _load(self, call: JitCall) -> Build:
        try:
            call.warm_up()[1, 1, 1]  # asking for a launcher loads the module
        except OutOfResources as error:
            return Build(Status.OUT_OF_RESOURCES, describe(error))
        except triton.TritonError as error:
            return Build(Status.COMPILE_ERROR, describe(error))
        return Build(Status.OK)


@contextlib.contextmanager
def _restoring_the_stack(device: Device) -> Iterator[None]:
    """CUDA grows every thread's stack for a kernel that spills, and keeps that memory for good."""
    if device.vendor is not Vendor.NVIDIA:
        yield
        return
    cuda, before, after = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(), ctypes.c_size_t()
    failed = cuda.cuCtxGetLimit(ctypes.byref(before), _CU_LIMIT_STACK_SIZE)
    try:
        yield
    finally:
        cuda.cuCtxGetLimit(ctypes.byref(after), _CU_LIMIT_STACK_SIZE)
        if not failed and after.value > before.value:
            cuda.cuCtxSetLimit(_CU_LIMIT_STACK_SIZE, before)


@contextlib.contextmanager
def _building_the_stub_meanwhile(jit: Any) -> Iterator[None]:
    """Triton 3.6 builds a C launcher after each kernel. Here both are built at once."""
    jit.device_caches[driver.active.get_current_device()]  # this sets `jit.compile`
    compile_kernel = jit.compile

    def compile_both(source: Any, **options: Any) -> Any:
        # It fails for want of the binary's metadata, but only after the stub is in the cache.
        metadata = SimpleNamespace(target=options["target"])
        if "tensordesc" in str(source.signature):  # its stub depends on that metadata
            return compile_kernel(source, **options)
        (thread := threading.Thread(target=build_stub, args=[source, metadata])).start()
        try:
            return compile_kernel(source, **options)
        finally:
            thread.join()

    with replaced(jit, "compile", compile_both):
        yield
