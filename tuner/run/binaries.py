"""Gives Triton and `torch.compile` what the bundles hold, through their own caches' interfaces.

Triton's key covers its build, the card, the source and the options. A binary that does not match
is never asked for, and so is never unpacked.
"""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gemmtune.tuner.errors import GemmtuneError, describe
from gemmtune.tuner.paths import is_writable, run_folder

from . import saving, tally
from .settings import Settings

if TYPE_CHECKING:
    from gemmtune.tuner.fleet.bundle import Bundle

_loaded_by_torch: set[str] = set()


@contextlib.contextmanager
def _going_on_without() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, GemmtuneError) else describe(error)
        tally.warn(f"passing over what a bundle or a cache holds: {cause}", topic="bundle")


def bundles_of(settings: Settings) -> list["Bundle"]:
    return [bundle for path in settings.bundle if (bundle := _opened(path, os.getpid()))]


@functools.cache
def _opened(path: str, process: int) -> "Bundle | None":
    """One for each process, since a fork would share the file's position."""
    with _going_on_without():
        from gemmtune.tuner.fleet.bundle import Bundle

        bundle = Bundle(Path(path))
        artefacts = sum(map(len, bundle.folders["torch"].values()))
        tally.note_bundle(path, bundle.answers, len(bundle.binaries()), artefacts)
        return bundle
    return None


@_going_on_without()
def serve_triton(settings: Settings) -> None:
    from triton import knobs
    from triton.runtime.cache import FileCacheManager

    # A read-only cache still serves Triton what it has, but no bundle can be unpacked into it.
    folder = Path(knobs.cache.dir)
    is_needed = settings.bundle or not os.path.isdir(folder)  # noqa: PTH112, since it never raises
    if is_needed and not is_writable(folder):
        os.environ["TRITON_CACHE_DIR"] = str(run_folder() / "triton")
    theirs = knobs.cache.manager_class or FileCacheManager
    if (settings.bundle or settings.save) and not issubclass(theirs, _Bundled):
        knobs.cache.manager_class = type("BundledCacheManager", (_Bundled, theirs), {})
        _follow_ptxas()
    # Read now, among the program's imports, so that its first step or request does not wait.
    if any(bundle.answers for bundle in bundles_of(settings)):
        from gemmtune.tuner.devices import catalogue

        catalogue()


def _follow_ptxas() -> None:
    """Finds a bundle's binaries by the ptxas in force, and not by the one that Triton noted.

    torch 2.11 switches to its own ptxas after Triton has noted the old one's version. Its compile
    workers note the new one, so they saved the very same binary under another key.
    """
    from triton.compiler import compiler
    from triton.runtime.cache import _base32

    noted_key = compiler.get_cache_key

    @functools.cache
    def versions(path: str, arch: int) -> tuple[str, str]:
        """The noted one, and the one in force. A build for AMD alone has no such module."""
        from triton.backends.nvidia.compiler import get_ptxas_version

        return get_ptxas_version(arch), get_ptxas_version.__wrapped__(arch)

    def get_cache_key(source: Any, backend: Any, *args: Any, **kwargs: Any) -> str:
        key: str = noted_key(source, backend, *args, **kwargs)
        if backend.target.backend == "cuda" and (path := os.environ.get("TRITON_PTXAS_PATH")):
            true_key = key.replace(*versions(path, backend.target.arch))
            folder = _base32(hashlib.sha256(true_key.encode()).hexdigest())
            if any(folder in bundle.folders["triton"] for bundle in bundles_of(Settings.current())):
                return true_key
        return key

    compiler.get_cache_key = get_cache_key


def serve_torch() -> None:
    """Its artefacts are pickles, which only the build that wrote them is given."""
    build = saving.torch_build()
    for bundle in bundles_of(Settings.current()):
        for name in sorted({*bundle.folders["torch"].get(build, ())} - _loaded_by_torch):
            _loaded_by_torch.add(name)
            with _going_on_without():
                data = bundle.read(f"torch/{build}/{name}")
                if sys.modules["torch"].compiler.load_cache_artifacts(data):
                    tally.note_use("artefacts", name)


class _Bundled:
    """Goes before the program's own cache manager, and fills its misses from the bundles."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key, override=override, dump=dump)  # type: ignore[call-arg]
        self._own: Any = super()
        self._key, self._is_cache = key, not (override or dump)

    def get_group(self, filename: str) -> dict[str, str] | None:
        group: dict[str, str] | None = self._own.get_group(filename)
        if bundle := self._bundle_with(filename):
            with _going_on_without():
                names = bundle.folders["triton"][self._key]
                if not (group and group.keys() >= {*names}):
                    group = {name: self._unpack(bundle, name) for name in names}
                    self._own.put_group(filename, group)
                tally.note_use("binaries", self._key)
        if group and filename in group:
            saving.note_binary(self._key, group)
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        tally.note_use("compiled", self._key)
        saving.note_binary(self._key, group)
        return self._own.put_group(filename, group)

    def get_file(self, filename: str) -> str | None:
        path: str | None = self._own.get_file(filename)
        if not path and (bundle := self._bundle_with(filename)):
            with _going_on_without():
                path = self._unpack(bundle, filename)
        return self._noted(filename, path)

    def put(self, data: Any, filename: str, binary: bool = True) -> str | None:
        return self._noted(filename, self._own.put(data, filename, binary=binary))

    def _noted(self, filename: str, path: str | None) -> str | None:
        """Launchers, the driver's helpers and Triton's own winners are in no group."""
        if path and self._is_cache and filename.endswith((".so", ".autotune.json")):
            saving.note_files(self._key, {filename: path})
        return path

    def _bundle_with(self, filename: str) -> "Bundle | None":
        bundles = bundles_of(Settings.current()) if self._is_cache else ()
        return next(
            (b for b in bundles if filename in b.folders["triton"].get(self._key, ())), None
        )

    def _unpack(self, bundle: "Bundle", name: str) -> str:
        return str(self._own.put(bundle.read(f"triton/{self._key}/{name}"), name, binary=True))
