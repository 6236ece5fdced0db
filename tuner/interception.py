"""Sees the Triton launches that a piece of code makes, and keeps them from happening."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from triton.runtime import Autotuner, JITFunction


class JitCall(NamedTuple):
    """A launch as the jit function receives it, after any heuristics, and with no grid."""

    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def named(self) -> dict[str, Any]:
        return dict(zip(self.function.arg_names, self.args, strict=False)) | dict(self.kwargs)

    def warm_up(self) -> Any:
        """Triton's `CompiledKernel`, by the very path that a launch takes."""
        return self.function.run(*self.args, grid=None, warmup=True, **self.kwargs)


def jit_function_of(kernel: Any) -> Any:
    """Past any heuristics or autotuner that wrap it."""
    while not inspect.isfunction(kernel.fn):
        kernel = kernel.fn
    return kernel


@contextmanager
def intercepted() -> Iterator[list[JitCall]]:
    """For a process that launches nothing else meanwhile. Autotuned kernels are only skipped."""
    calls: list[JitCall] = []

    run = JITFunction.run

    def note(function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup and isinstance(function, JITFunction):
            return run(function, *args, grid=grid, warmup=True, **kwargs)
        calls.append(JitCall(function, args, kwargs))
        return None

    with ExitStack() as stack:
        for kind in ("jit.JITFunction", "interpreter.InterpretedFunction"):
            stack.enter_context(patch(f"triton.runtime.{kind}.run", note))
        stack.enter_context(patch.object(Autotuner, "run", lambda *args, **kwargs: None))
        yield calls
