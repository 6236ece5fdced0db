"""Puts gemmtune behind each binary that a plain launch compiles.

It takes the place of the binary's launcher, after Triton has bound and specialised the arguments.
So a warm launch pays only for one dictionary look-up, and Inductor's kernels are never seen.
"""

import functools
import importlib
import sys
import threading
from pathlib import PurePath
from types import FrameType, ModuleType
from typing import Any

from gemmtune.tuner.run.settings import Settings

# Triton adds these to every launch's options.
_ADDED_OPTIONS = ("instrumentation_mode", "fpsan_homomorphic_casts")
# These launch or compile with options that gemmtune has chosen.
_OUR_MODULES = (
    "gemmtune.tuner.gpu.launching",
    "gemmtune.tuner.gpu.compiling",
    "gemmtune.tuner.run.call",
    "gemmtune.tuner.run.launches.watch",
    "gemmtune.tuner.run.machine",
)


def patch_launches(autotuner: ModuleType) -> None:
    kinds: list[tuple[Any, str, Any]] = [(autotuner.JITFunction, "_do_compile", _watching_binaries)]
    if autotuner.knobs.runtime.interpret:
        # Triton is still being imported, and the interpreter cannot come before the language.
        importlib.import_module("triton.language")
        from triton.runtime.interpreter import InterpretedFunction

        kinds.append((InterpretedFunction, "run", _watching_the_interpreter))
    for kind, name, wrap in kinds:
        if not hasattr(method := getattr(kind, name), "is_gemmtunes"):
            setattr(kind, name, wrapper := functools.wraps(method)(wrap(method)))
            vars(wrapper)["is_gemmtunes"] = True


def _watching_binaries(do_compile: Any) -> Any:
    def _do_compile(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled, caller = do_compile(jit, *args, **kwargs), sys._getframe(1)
        if hasattr(compiled, "asm") and (site := _site_of(jit, caller)):
            given = caller.f_locals.get("kwargs", {})
            _watch_once_loaded(compiled, jit, _options_in(given, jit), site)
        return compiled

    return _do_compile


def _watch_once_loaded(compiled: Any, jit: Any, options: dict[str, Any], site: str) -> None:
    load, lock = compiled._init_handles, threading.Lock()

    def load_and_watch() -> None:
        from .watch import CompiledLaunch

        with lock:
            load()
            if vars(compiled).pop("_init_handles", None):
                CompiledLaunch(jit, options, site, compiled).take_over()

    compiled._init_handles = load_and_watch


def _watching_the_interpreter(run: Any) -> Any:
    def watched(jit: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup or not (site := _site_of(jit, sys._getframe(1))):
            return run(jit, *args, grid=grid, warmup=warmup, **kwargs)
        from .watch import InterpretedLaunch

        options = _options_in(kwargs, jit)
        named = {name: value for name, value in kwargs.items() if name not in options}
        return InterpretedLaunch.make(jit, run, options, site, grid, args, named)

    return watched


def _options_in(kwargs: dict[str, Any], jit: Any) -> dict[str, Any]:
    skipped = {*jit.arg_names, *_ADDED_OPTIONS, *([] if kwargs.get("debug") else ["debug"])}
    return {name: value for name, value in kwargs.items() if name not in skipped}


def _site_of(jit: Any, frame: FrameType | None) -> str | None:
    """The file and line of the launch. None if an autotuner or gemmtune chose its options.

    A library may send all its launches through one helper, so the kernel's own module comes first.
    """
    sites: dict[str, str] = {}
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_OUR_MODULES) or _is_an_autotuners(frame):
            return None
        if not module.startswith(("triton.", "gemmtune.")):
            # From the package's folder on, since the rest is one host's own.
            depth = module.count(".") + 1 + frame.f_code.co_filename.endswith("__init__.py")
            path = PurePath(*PurePath(frame.f_code.co_filename).parts[-depth:])
            sites.setdefault(module, f"{path}:{frame.f_lineno}")
        frame = frame.f_back
    site = sites.get(jit.fn.__module__) or next(iter(sites.values()), None)
    return site if Settings.current().all_kernels else None


def _is_an_autotuners(frame: FrameType) -> bool:
    """Whether it is a method of an autotuner that has a choice, Triton's or a library's."""
    code, kind = frame.f_code, sys.modules["triton.runtime.autotuner"].Autotuner
    owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return isinstance(owner, kind) and len(owner.configs) > 1
