"""What the processes of one host share: the turn to tune, and notes of what was running."""

import contextlib
import faulthandler
import fcntl
import json
import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from gemmtune.tuner.errors import InputError
from gemmtune.tuner.paths import run_folder
from gemmtune.tuner.results import ResultsWriter, from_record, read_results, to_record
from gemmtune.tuner.values import AnyConfig, Knobs, Measurement, Toolchain

from . import tally

# A holder of the turn or of a lease that is silent for this long is dead or suspended.
LAPSE_SECONDS = 10.0

# A holder that is not silent may still hang, or wait for this very process in a collective.
_MOST_WAIT_SECONDS = 180
_POLL_SECONDS = 0.02
# How Python's fault handler begins its report of a segmentation fault or an abort.
_FATAL = "Fatal Python error"

_waited_out: set[str] = set()


@contextlib.contextmanager
def turn_to_tune() -> Iterator[bool]:
    """One process tunes at a time, on all cores, and the others then find its answer.

    Gives false if the cores must be shared after all. One holder's turn is waited out only once.
    """
    deadline, path = time.monotonic() + _MOST_WAIT_SECONDS, _own("lock")
    with path.open("a") as file:
        while not (has_turn := _try_lock(file)):
            holder = path.read_text()
            is_silent = holder and time.time() - path.stat().st_mtime > LAPSE_SECONDS
            if holder in _waited_out or is_silent or time.monotonic() > deadline:
                _waited_out.update(filter(None, [holder]))
                tally.warn(
                    f"process {holder.partition(' ')[0]} has the turn to tune on this host, and "
                    "is suspended or slow: tuning beside it"
                )
                break
            tally.progress("waiting for another process on this host")
            time.sleep(_POLL_SECONDS)
        if not has_turn:
            yield False
            return
        try:
            file.truncate(0)
            with contextlib.suppress(OSError):  # a full disk must not cost the turn
                os.write(file.fileno(), f"{os.getpid()} {time.time()}".encode())
            with beating(lambda: os.utime(file.fileno(), (time.time(),) * 2)):
                yield True
        finally:
            file.truncate(0)
            fcntl.flock(file, fcntl.LOCK_UN)  # a fork of the program may share the descriptor


@contextlib.contextmanager
def beating(beat: Callable[[], object]) -> Iterator[None]:
    """Shows others that this process is neither dead nor suspended."""
    over = threading.Event()

    def keep_beating() -> None:
        while not over.wait(LAPSE_SECONDS / 5):
            beat()

    (thread := threading.Thread(target=keep_beating, name="gemmtune lease", daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()


@contextlib.contextmanager
def living(worker: str) -> Iterator[None]:
    """Lets this host's other processes see at once if the holder of a lease dies."""
    with (path := _own(f"{worker}.lease")).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def has_died(worker: str) -> bool:
    with (
        contextlib.suppress(OSError, ValueError),
        (path := _own(f"{worker}.lease")).open("r+") as file,
    ):
        if _try_lock(file):
            path.unlink()
            return True
    return False


@contextlib.contextmanager
def journal(name: str) -> Iterator[tuple[list[Measurement], Callable[[Measurement], None]]]:
    """Gives what a killed process had finished of a trial, and what notes each record of this one.

    The store gets none of it until the trial has ended, so no half of a search is ever an answer.
    """
    path, finished = run_folder() / f"{name}.partial", []
    with contextlib.suppress(InputError):
        finished = list(read_results(path))

    def note(record: Measurement) -> None:
        with contextlib.suppress(InputError):
            ResultsWriter(path).append([record])

    try:
        yield finished, note
    except Exception:
        path.unlink(missing_ok=True)
        raise
    path.unlink(missing_ok=True)


class CrashNote:
    """Names the config that is running, in a file that stays locked while this process lives.

    A fatal signal adds its report to the file, which tells a crash from a preemption.
    """

    def __enter__(self) -> "CrashNote":
        self._path = _own(f"{os.getpid()}-{os.urandom(4).hex()}.running")
        self._file = self._path.open("a")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._is_kept = False
        self._lines: dict[tuple[Knobs, bool, int], str] = {}
        self._has_handler = not faulthandler.is_enabled()  # the program's own stays as it is
        if self._has_handler:
            faulthandler.enable(self._file, all_threads=False)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._has_handler:
            faulthandler.disable()
        if not self._is_kept:
            self._path.unlink(missing_ok=True)
        self._file.close()

    @contextlib.contextmanager
    def naming(
        self, config: Knobs, crash: Callable[[], Measurement], others_passed: bool
    ) -> Iterator[None]:
        """A line serves for one second, since a trial launches a config many times."""
        if (key := (config, others_passed, int(time.time()))) not in self._lines:
            fields = {"crash": to_record(crash()), "others_passed": others_passed}
            self._lines[key] = json.dumps(fields)
        self._write(self._lines[key])
        try:
            yield
        finally:
            if not self._is_kept:
                os.ftruncate(self._file.fileno(), 0)

    def keep_as_fatal(self) -> None:
        self._write(_FATAL)
        self._is_kept = True

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a full disk costs the note, and not the trial
            os.write(self._file.fileno(), f"{line}\n".encode())


class Death(NamedTuple):
    """A process died while a config ran."""

    crash: Measurement
    is_fatal_signal: bool
    # Whether other configs had run on the same tensors. If none had, the call may be at fault.
    others_passed: bool
    note: Path


def deaths() -> Iterator[Death]:
    for path in run_folder().glob(f"{socket.gethostname()}.*.running"):
        with contextlib.suppress(OSError), path.open("r+") as file:
            # A live process writes nothing before it holds the lock.
            if _try_lock(file) and (text := file.read()):
                try:
                    note = json.loads(text.partition("\n")[0])
                    crash, others_passed = from_record(note["crash"]), note["others_passed"]
                except (InputError, ValueError, KeyError):  # a power cut may garble it
                    path.unlink()
                else:
                    yield Death(crash, _FATAL in text, others_passed, path)


def record_crashes(keep: Callable[[list[Measurement]], None]) -> None:
    for crash, is_fatal_signal, others_passed, note in deaths():
        if is_fatal_signal and others_passed:
            keep([crash])
            note.unlink(missing_ok=True)
            tally.warn(f"an earlier run died in {crash.toolchain.kernel}: skipping {crash.config}")


def suspects(toolchain: Toolchain) -> set[AnyConfig]:
    """Configs that this host does not try, though nothing is proved against them.

    One was the first to run when a process crashed, or it was running when two were killed, as
    happens to a kernel that hangs.
    """
    strikes: dict[AnyConfig, int] = defaultdict(int)
    for death in deaths():
        if death.crash.toolchain == toolchain:
            strikes[death.crash.config] += 1 + death.is_fatal_signal
    return {config for config, count in strikes.items() if count > 1}


def acquit(timings: list[Measurement]) -> None:
    passed = {(timing.toolchain, timing.config) for timing in timings}
    for death in deaths():
        if (death.crash.toolchain, death.crash.config) in passed:
            death.note.unlink(missing_ok=True)


def _own(suffix: str) -> Path:
    """A home folder may be shared between hosts."""
    return run_folder() / f"{socket.gethostname()}.{suffix}"


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
