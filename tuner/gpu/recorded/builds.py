"""Compiles recorded launches for a card, and remembers each verdict in Triton's cache."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import triton
from triton.compiler import make_backend
from triton.runtime.cache import get_cache_manager, triton_key

from gemmtune import __version__
from gemmtune.tuner.errors import InputError, describe
from gemmtune.tuner.gpu.compiling.compiler import binary_of, target_of, warm_up_specialiser
from gemmtune.tuner.gpu.compiling.loader import compiler_variables
from gemmtune.tuner.gpu.compiling.pool import build_in_forks
from gemmtune.tuner.gpu.deadlines import DEFAULT_COMPILE_SECONDS
from gemmtune.tuner.interception import JitCall
from gemmtune.tuner.values import Build, Device, Knobs, Status

from .kernel import RecordedKernel

# The manual's CI job keeps the files of this name, and none of the binaries beside them.
_FILE = "gemmtune-lint.json"


def build_lists(
    kernels: Iterable[RecordedKernel], device: Device
) -> dict[RecordedKernel, dict[Knobs, Build] | InputError]:
    """Each config's build, or why the kernel could not be defined again.

    Defining a library's kernels takes seconds, so a whole list's verdicts are remembered too.
    """
    found: dict[RecordedKernel, dict[Knobs, Build] | InputError] = {}
    setting, changed = _setting(device), {}
    for kernel in kernels:
        key = _digest(
            setting, [kernel.fields[part] for part in ("functions", "arguments", "configs")]
        )
        try:
            if builds := _remembered(key):
                knobs = (Knobs.from_json(config["knobs"]) for config in kernel.fields["configs"])
                found[kernel] = dict(zip(knobs, builds, strict=False))
            else:
                changed[kernel] = key, kernel.calls()
        except InputError as error:
            found[kernel] = error
    launches = [(k, call) for k, (_, calls) in changed.items() for call in calls.values()]
    built = iter(build_recorded(launches, device))
    for kernel, (key, calls) in changed.items():
        found[kernel] = own = {knobs: next(built) for knobs in calls}
        _remember(key, list(own.values()))
    return found


def build_recorded(
    launches: Sequence[tuple[RecordedKernel, JitCall]], device: Device
) -> list[Build]:
    """Launches that share a binary share one compile, and one that was judged before needs none."""
    setting = _setting(device)
    sources = {kernel: _digest(kernel.fields["functions"]) for kernel in dict(launches)}
    keys: list[str] = []
    builds: dict[str, Build] = {}
    unknown: dict[str, JitCall] = {}
    if launches:
        warm_up_specialiser()
    for kernel, call in launches:
        try:
            keys.append(key := _digest(setting, sources[kernel], binary_of(call, device)[1:]))
        except Exception as error:  # its arguments do not suit the function
            keys.append(key := describe(error))
            builds[key] = Build(Status.COMPILE_ERROR, key)
        if key not in builds and (remembered := _remembered(key)):
            builds[key] = remembered[0]
        if key not in builds:
            unknown[key] = call
    order, calls = list(unknown), list(unknown.values())
    for index, build in build_in_forks(calls, device, None, DEFAULT_COMPILE_SECONDS):
        builds[order[index]] = build
        _remember(order[index], [build])
    return [builds[key] for key in keys]


def _setting(device: Device) -> str:
    """All that a verdict depends on, other than the launch."""
    if triton.knobs.runtime.interpret:
        raise InputError("Triton cannot compile while it interprets: unset TRITON_INTERPRET")
    limits = device.shared_bytes_per_block, device.threads_per_block, device.lane_width
    backend = make_backend(target_of(device)).hash()
    return _digest(__version__, triton_key(), backend, compiler_variables(), limits)


def _remember(key: str, builds: Sequence[Build]) -> None:
    """A timeout or a kill says more of this host than of the config, so it is tried again."""
    if not any(b.status is Status.COMPILE_TIMEOUT or "SIGKILL" in b.detail for b in builds):
        get_cache_manager(key).put(json.dumps(list(map(dataclasses.asdict, builds))), _FILE)


def _remembered(key: str) -> list[Build]:
    if path := get_cache_manager(key).get_file(_FILE):
        with suppress(ValueError, KeyError, TypeError):  # a damaged file is worked out again
            stored = json.loads(Path(path).read_bytes())
            return [Build(**fields | {"status": Status(fields["status"])}) for fields in stored]
    return []


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
