"""Finds kernels by the names that the user gave, and says which toolchain will build them."""

import hashlib
import os
import shutil
import sys
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path
from typing import TypeVar

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import make_backend
from triton.runtime import driver
from triton.runtime.cache import triton_key

from gemmtune.tuner.errors import InputError, quote
from gemmtune.tuner.kernels import family_of, shipped_kernels
from gemmtune.tuner.results.record import MAX_NAME_CHARS
from gemmtune.tuner.values import AUTO_KERNEL, REPLAYED, Toolchain, TritonVersion
from gemmtune.tuner.values.launch import Kernel, Tunable

# Stands among a toolchain's variables, with a digest of Triton's files and of ptxas's version.
COMPILER_BUILD = "build"

# Triton's Python side reads these, so its native list lacks them.
_MORE_VARIABLES = (
    "PTXAS_OPTIONS",
    "TRITON_DEBUG",
    "TRITON_DEFAULT_FP_FUSION",
    "TRITON_F32_DEFAULT",
    "TRITON_INSTRUMENTATION_MODE",
    "TRITON_INTERPRET",
    "TRITON_KERNEL_OVERRIDE",
    "TRITON_LIBDEVICE_PATH",
    "TRITON_MOCK_PTX_VERSION",
)
_MORE_PREFIXES = ("AMDGCN_", "TRITON_HIP_USE_", "TRITON_OVERRIDE_", "TRITON_PTXAS_")
_PTXAS_PATH = "TRITON_PTXAS_PATH"
# These change what is printed or attached, not the instructions.
_COSMETIC_WORDS = ("DUMP", "LINE_INFO", "TIMING", "DIAGNOSTICS")

_Loaded = TypeVar("_Loaded", Kernel, Tunable)


class _Kernels(dict[str, Kernel]):
    def __missing__(self, name: str) -> Kernel:
        if name not in shipped_kernels():
            raise KeyError(name)
        return load_kernel(name)


def load_kernels(specs: Sequence[str]) -> dict[str, Kernel]:
    """By the names that they have in results.

    Any other built-in kernel is loaded when it is looked up. So an optional one that never contends
    costs nothing, and one that cannot load stops no other.
    """
    return _Kernels(_by_name(specs, Kernel))


def load_tunables(specs: Sequence[str]) -> dict[str, Tunable]:
    return _by_name(specs, Tunable)


def load_kernel(spec: str) -> Kernel:
    return next(iter(load_kernels([spec]).values()))


@cache
def load(spec: str) -> Kernel | Tunable:
    """A name that gemmtune knows, or `module:name` for a `gemmtune.Kernel` or `Tunable`."""
    kernel = family_of(spec).load(spec)
    is_reserved = kernel.name.startswith(REPLAYED) or kernel.name == AUTO_KERNEL
    is_taken = is_reserved or (
        spec != kernel.name
        and ":" not in kernel.name
        and family_of(kernel.name).owns(kernel.name, None)
    )
    if is_taken or not 0 < len(kernel.name) <= MAX_NAME_CHARS:
        raise InputError(f"{quote(spec)} needs a name of its own, not {quote(kernel.name)}")
    return kernel


def _by_name(specs: Sequence[str], kind: type[_Loaded]) -> dict[str, _Loaded]:
    loaded = list(map(load, dict.fromkeys(specs)))
    if len({kernel.name for kernel in loaded}) < len(loaded):
        raise InputError(f"two of the kernels {', '.join(specs)} have the same name")
    kernels = {kernel.name: kernel for kernel in loaded if isinstance(kernel, kind)}
    if len(kernels) < len(loaded):
        raise InputError(f"a Kernel and a Tunable cannot be tuned in one run: {', '.join(specs)}")
    return kernels


def installed_triton() -> TritonVersion:
    return TritonVersion.parse(triton.__version__)


def toolchain_for(kernel: Kernel | Tunable) -> Toolchain:
    digest = family_of(kernel.name).hash_of(kernel)
    return Toolchain(kernel.name, digest, installed_triton(), compiler_variables())


def shipped_toolchain(name: str) -> Toolchain:
    """Without loading the kernel, where its family knows its source."""
    if digest := family_of(name).current_hash(name):
        return Toolchain(name, digest, installed_triton(), compiler_variables())
    return toolchain_for(load(name))


def compiler_variables(without: Collection[str] = ()) -> tuple[tuple[str, str], ...]:
    """The environment variables that change code generation, by their effect, not spelling."""
    variables = dict(get_cache_invalidating_env_vars())
    variables |= {
        name: os.environ[name]
        for name in os.environ
        if name in _MORE_VARIABLES or name.startswith(_MORE_PREFIXES)
    }
    counted = variables.keys() - without
    names = (name for name in counted if not any(word in name for word in _COSMETIC_WORDS))
    effects = ((name, _effect(name, variables[name])) for name in sorted(names))
    return tuple((name, effect) for name, effect in effects if effect)


def program_toolchain(name: str, source_hash: str, jit: object) -> Toolchain:
    """For a kernel of a running program. It also tells two builds of one Triton release apart."""
    variables = compiler_variables(without=[_PTXAS_PATH] if _has_inductors_ptxas() else [])
    if isinstance(jit, triton.JITFunction):  # the interpreter compiles nothing
        build = _build_digest(driver.active.get_current_target())
        variables = tuple(sorted([*variables, (COMPILER_BUILD, build)]))
    return Toolchain(name, source_hash, installed_triton(), variables)


def _has_inductors_ptxas() -> bool:
    """torch 2.11 switches to its own when it compiles, and not when it starts from its caches.

    Triton's key does not change with that, so a cold run's answers must serve a warm one too.
    """
    torch, path = sys.modules.get("torch"), os.environ.get(_PTXAS_PATH)
    return bool(torch and path and Path(path) == Path(torch.__path__[0], "bin/ptxas").absolute())


@cache
def _build_digest(target: object) -> str:
    """Of what Triton's own cache keys say of the compiler, so it costs a launch nothing more."""
    return hashlib.sha256((triton_key() + make_backend(target).hash()).encode()).hexdigest()[:12]


def _effect(name: str, value: str) -> str:
    """Empty where the variable changes nothing."""
    knob = _knobs().get(name)
    if isinstance(knob, knobs.env_bool):
        return "" if knob.get() == knob.default else str(int(knob.get()))
    if name.endswith("_PATH") and (file := Path(shutil.which(value) or value)).is_file():
        digest, usual = _file_digest(file.resolve()), Path(getattr(knob, "default_path", ""))
        return "" if usual.is_file() and digest == _file_digest(usual) else digest
    # Triton's native side spells every switch so, and its switches are off by default.
    return "" if knob is None and value == "false" else value


@cache
def _knobs() -> dict[str, object]:
    groups = (type(group) for group in vars(knobs).values() if isinstance(group, knobs.base_knobs))
    found = (knob for group in groups for knob in vars(group).values())
    # Triton reads this one only once, so it keeps no knob for it.
    debug = knobs.env_bool("TRITON_DEBUG")
    return {knob.key: knob for knob in (*found, debug) if isinstance(knob, knobs.env_base)}


@cache
def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()[:12]
