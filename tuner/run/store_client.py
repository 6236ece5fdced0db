"""Where a run looks answers up, and where it leaves what it measures."""

import hashlib
import json
import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from gemmtune.tuner.errors import GemmtuneError, InputError
from gemmtune.tuner.fleet.backend import AnswerSource, CircuitBreaker, StoreBackend, open_backend
from gemmtune.tuner.paths import home_run_folder, is_writable, run_folder
from gemmtune.tuner.results import Annotation, ResultsWriter, Subject, measurement_id, to_record
from gemmtune.tuner.results.bans import standing_failures
from gemmtune.tuner.results.file import Entry, ResultsFollower, read_results, write_results
from gemmtune.tuner.results.ledger import LIVE, Holder, chosen_snapshot, new_id
from gemmtune.tuner.values import Measurement, Stage, Tag, Toolchain

from . import saving, tally
from .binaries import bundles_of
from .neighbours import Neighbour, TunedKeys
from .settings import Settings

_UNSENT = "unsent.jsonl"
# A writer that holds the database for longer is importing, or is suspended.
_LOCK_SECONDS = 30.0

_Result = TypeVar("_Result")
_Request = Callable[[StoreBackend], _Result]


class StoreClient:
    """What the store or the service cannot take goes to a file, so that no host tunes twice."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._snapshot = settings, chosen_snapshot(settings.snapshot or "")
        self._is_named = bool(settings.db or settings.server)
        # Apart, since a store that takes no writes may still answer.
        self._reads, self._writes = CircuitBreaker(self._warn), CircuitBreaker(self._warn)
        # Each is read, and the first that can be written gets the new records.
        paths = [Path(settings.out)] if settings.out else [home_run_folder() / _UNSENT]
        if not _takes_records(paths[0]):
            paths.append(run_folder() / _UNSENT)
        self._files = list(map(_IndexedFile, paths))
        self._file = self._files[-1]
        self._earlier = [StoreClient(Settings(*source)) for source in settings.earlier]
        # One upload for the whole process, so that it can be retracted in one step.
        self._origin, self._upload = f"gemmtune run on {socket.gethostname()}", new_id()
        # What an outage has kept from the backend so far.
        self._backlog: list[Measurement] = []
        self._backends: dict[str | None, StoreBackend] = {}
        self._tuned: dict[tuple[str, str], TunedKeys] = {}
        # A stream of new keys has the same few neighbours, which only say what to try first.
        self._neighbours: dict[tuple[Subject, Toolchain], list[Measurement]] = {}
        # The store counts hits and misses. A second look, or one at a neighbour, is neither.
        self._counted: set[tuple[Subject, Toolchain]] = set()
        self._has_warned = False
        # Autograd calls kernels from one thread for each GPU.
        self._lock = threading.Lock()

    def records(
        self, subject: Subject, toolchain: Toolchain, widened: bool = True, is_live: bool = False
    ) -> list[Measurement]:
        """Of the subject, and the standing failures of the kernel's other problems.

        Unless `widened`, only a bundle gives a config from outside the kernel's list.
        With `is_live`, a key that the snapshot lacks is looked up in the store as it is now.
        """
        stored = self._stored(subject, toolchain, is_live)
        stored = [r for r in stored if widened or not (r.time_us and Tag.WIDENED in r.tags)]
        return self._served([*self._bundled(subject, toolchain), *stored])

    def bundled_records(self, subject: Subject, toolchain: Toolchain) -> list[Measurement]:
        """As `records`, with the bundles' timings alone. No store is opened unless it was named."""
        if (found := self._bundled(subject, toolchain)) and self._is_named:
            found += [r for r in self._stored(subject, toolchain) if r.status.is_unsafe]
        return self._served(found)

    def neighbours(
        self, subject: Subject, toolchain: Toolchain
    ) -> list[tuple[Neighbour, Callable[[], list[Measurement]]]]:
        """The kernel's tuned keys, the nearest first, each with what reads its records."""
        if (owner := subject[:2]) not in self._tuned:
            self._tuned[owner] = TunedKeys()
            self._tuned[owner].add(self._leaders(*owner))

        def read(neighbour: Neighbour) -> list[Measurement]:
            key = subject._replace(problem=neighbour.problem), neighbour.toolchain
            if key not in self._neighbours:
                self._counted.add(key)
                self._neighbours[key] = self._bundled(*key) or self._stored(*key)
            return self._neighbours[key]

        found = self._tuned[owner].around(subject.problem, toolchain)
        return [(neighbour, partial(read, neighbour)) for neighbour in found]

    def keep(self, records: Sequence[Measurement]) -> None:
        self._served(records)
        with self._lock:
            for record in records:
                self._neighbours.pop((Subject.of(record), record.toolchain), None)
            if self._settings.out:
                self._file.append(records)
            self._backlog += records
            if not self._send_backlog() and not self._settings.out:
                self._file.append(records)

    def copy_out(self, records: Sequence[Measurement], line: Callable[[], Annotation]) -> None:
        """Completes the results file with what was looked up, and with the kernel itself."""
        if not (self._settings.out and records) or self._file is not self._files[0]:
            return
        with self._lock:
            known = self._file.records(Subject.of(records[0]), records[0].toolchain)
            ids = set(map(measurement_id, known))
            new: list[Entry] = [record for record in records if measurement_id(record) not in ids]
            if not self._file.has_kernel_line(records[0]):
                new.append(line())
            self._file.append(new)

    # Each of these three gives None where there is no store to ask.

    def claim(
        self, subject: Subject, worker: str, seconds: float, lapsed: int | None
    ) -> Holder | None:
        return self._write(lambda store: store.claim(subject, worker, seconds, lapsed))

    def renew(self, worker: str) -> int | None:
        return self._write(lambda store: store.renew_leases(worker))

    def release(self, worker: str) -> None:
        self._write(lambda store: store.release(worker))

    def _served(self, records: Sequence[Measurement]) -> list[Measurement]:
        saving.note_records(unique := list(dict.fromkeys(records)))
        if unique and (tuned := self._tuned.get(Subject.of(unique[0])[:2])):
            tuned.add(unique)
        return unique

    def _bundled(self, subject: Subject, toolchain: Toolchain) -> list[Measurement]:
        found = [r for b in bundles_of(self._settings) for r in b.records(subject, toolchain)]
        if any(record.time_us for record in found):
            tally.note_use("answers", repr(subject))
        return found

    def _stored(
        self, subject: Subject, toolchain: Toolchain, is_live: bool = False
    ) -> list[Measurement]:
        with self._lock:
            counts = (subject, toolchain) not in self._counted
            self._counted.add((subject, toolchain))
            shared = self._read(self._snapshot, lambda s: s.records(subject, toolchain, counts))
            if self._snapshot or (self._settings.frozen and self._is_named):
                shared = self._last_had(subject, toolchain, shared)
            is_pinned = self._snapshot and any(record.time_us for record in shared or ())
            if is_live and self._snapshot and not is_pinned:
                shared = self._read(None, lambda s: s.records(subject, toolchain, counts=False))
            self._send_backlog()
            local = [r for file in self._files for r in file.records(subject, toolchain)]
        local += (r for client in self._earlier for r in client._stored(subject, toolchain))
        # A snapshot's answer does not move, whatever this host has timed.
        return [*(shared or ()), *(r for r in local if not (is_pinned and r.time_us))]

    def _last_had(
        self, subject: Subject, toolchain: Toolchain, found: list[Measurement] | None
    ) -> list[Measurement]:
        """Keeps a copy of each pinned answer, and gives that where the store gave none."""
        key = self._settings.db, self._settings.server, self._snapshot, subject, toolchain
        name = f"pinned/{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.jsonl"
        copies = (folder / name for folder in (run_folder(), home_run_folder()))
        had: list[Measurement] = []
        with suppress(OSError, InputError, StopIteration):
            had = list(read_results(next(filter(Path.is_file, copies))))
        if found is not None and {*found} != {*had} and is_writable((run_folder() / name).parent):
            with suppress(InputError):
                write_results(run_folder() / name, found)
        return had if found is None else found

    def _leaders(self, device: str, kernel: str) -> list[Measurement]:
        sources: list[AnswerSource] = [*bundles_of(self._settings), *self._files]

        def ask(store: StoreBackend) -> list[Measurement]:
            with suppress(InputError):  # a private service answers anyone, but lists for a token
                return store.leaders(device, kernel)
            return []

        with self._lock:
            found = [record for source in sources for record in source.leaders(device, kernel)]
            found += self._read(self._snapshot, ask) or ()
        return found + [r for client in self._earlier for r in client._leaders(device, kernel)]

    def _send_backlog(self) -> bool:
        """Returns whether the backend took it. What it refuses is not offered again."""
        if not self._backlog or self._reads.is_tripped:
            return False
        receipt = self._write(
            lambda store: store.receive(self._backlog, self._origin, self._upload)
        )
        if not self._writes.is_tripped:
            self._backlog = []
        return receipt is not None

    def _read(self, snapshot: str | None, request: _Request[_Result]) -> _Result | None:
        return self._ask(self._reads, snapshot, request)

    def _write(self, request: _Request[_Result]) -> _Result | None:
        return None if self._reads.is_tripped else self._ask(self._writes, self._snapshot, request)

    def _ask(
        self, breaker: CircuitBreaker, snapshot: str | None, request: _Request[_Result]
    ) -> _Result | None:
        """None in an outage, or after a refusal."""
        db, server = self._settings.db, self._settings.server
        try:
            if snapshot not in self._backends:
                backend = open_backend(db, server, snapshot or LIVE, lock_seconds=_LOCK_SECONDS)
                self._backends[snapshot] = backend
            return breaker.attempt(partial(request, self._backends[snapshot]))
        except (GemmtuneError, OSError) as error:
            self._warn(error, is_refused_write=breaker is self._writes)
        except ImportError as error:
            # A bare checkout has no database stack, and needs none if it has a results file.
            if self._is_named or not self._settings.out:
                self._warn(error)
        return None

    def _warn(self, error: Exception, is_refused_write: bool = False) -> None:
        if not self._has_warned:
            self._has_warned = True
            where = "service" if self._settings.server else "store"
            use = "only reading" if is_refused_write else "going on without"
            consequence = f"{use} the {where}; new results go to {self._file.path}"
            if not is_refused_write and (self._snapshot or self._settings.frozen):
                consequence += ", and pinned answers are those that this host last had"
            tally.warn(f"{error}: {consequence}", topic=where)


def _takes_records(path: Path) -> bool:
    is_there = os.path.exists(path)  # noqa: PTH110, since it never raises
    return os.access(path, os.W_OK) if is_there else is_writable(path.parent)


class _IndexedFile:
    """A results file that other ranks append to as well. A look-up reads only the new lines."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._forget()

    def records(self, subject: Subject, toolchain: Toolchain) -> list[Measurement]:
        self._catch_up()
        failures = self._failures[subject.device, toolchain]
        elsewhere = (f for other in failures if other != subject for f in failures[other])
        return [*self._records[subject, toolchain], *elsewhere]

    def leaders(self, device: str, kernel: str) -> list[Measurement]:
        self._catch_up()
        return self._finals[device, kernel]

    def has_kernel_line(self, record: Measurement) -> bool:
        self._catch_up()
        return _kernel_key(to_record(record)) in self._kernel_lines

    def append(self, entries: Sequence[Entry]) -> None:
        if entries:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            ResultsWriter(self.path).append(entries)

    def _forget(self) -> None:
        self._follower = ResultsFollower(self.path)
        self._records: dict[tuple[Subject, Toolchain], list[Measurement]] = defaultdict(list)
        # By device and toolchain, the standing failures of each subject that has had any.
        self._failures: dict[tuple[str, Toolchain], dict[Subject, list[Measurement]]] = defaultdict(
            dict
        )
        self._finals: dict[tuple[str, str], list[Measurement]] = defaultdict(list)
        self._kernel_lines: set[str] = set()

    def _catch_up(self) -> None:
        if not os.access(self.path.parent, os.X_OK):  # a home may be closed to this user
            return
        if self._follower.was_replaced():
            self._forget()
        changed = set()
        for entry in self._follower.new_entries():
            if isinstance(entry, Measurement):
                changed.add(key := (Subject.of(entry), entry.toolchain))
                self._records[key].append(entry)
                self._finals[key[0][:2]] += [entry] * (entry.stage is Stage.FINAL)
            elif entry.type == "kernel":
                self._kernel_lines.add(_kernel_key(entry.fields))
        for subject, toolchain in changed:
            standing = standing_failures(self._records[subject, toolchain])
            failures = self._failures[subject.device, toolchain]
            if standing or subject in failures:
                failures[subject] = standing


def _kernel_key(fields: Mapping[str, Any]) -> str:
    """What a kernel line has in common with the records of its problem."""
    return json.dumps(
        [fields.get(name) for name in ("device", "kernel", "kernel_hash", "problem")],
        sort_keys=True,
    )


@cache
def store_client_for(settings: Settings, process: int) -> StoreClient:
    """One for each process: connections must not cross a fork."""
    return StoreClient(settings)
