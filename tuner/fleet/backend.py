"""One interface to a store, whether it is a database at hand or lies behind a service."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Protocol, TypeVar

from gemmtune.tuner.errors import GemmtuneError, ServiceUnavailableError, StoreError
from gemmtune.tuner.results import Subject
from gemmtune.tuner.results.file import NamedEntries
from gemmtune.tuner.results.ledger import (
    Holder,
    Receipt,
    Retraction,
    Snapshot,
    Upload,
    chosen_snapshot,
)
from gemmtune.tuner.space import XlaRelease
from gemmtune.tuner.values import AnyProblem, Device, Measurement, Recommendation, Toolchain

if TYPE_CHECKING:
    from gemmtune.tuner.selection.extract import Extract

DeviceLike = str | Path | Device

DEFAULT_TIMEOUT_SECONDS = 5.0

_LEAST_PAUSE_SECONDS = 10.0
# The pause is this many times the failed request, so a hung service costs a program 5% at most.
_PAUSE_FACTOR = 20

_Result = TypeVar("_Result")


class AnswerSource(Protocol):
    """What `gemmtune run` reads. A bundle is only this, since it cannot be written."""

    def records(self, subject: Subject, toolchain: Toolchain) -> list[Measurement]:
        """What decides the winner under exactly this toolchain, other problems' failures
        included."""

    def leaders(self, device: str, kernel: str) -> list[Measurement]:
        """The best timing of each of a kernel's problems, under each toolchain."""


class StoreBackend(AnswerSource, Protocol):
    """Questions go to the snapshot that it was opened with. Safe to share between threads."""

    @property
    def name(self) -> str:
        """For messages, so it has no password."""

    def describe(self, device: DeviceLike) -> Device | None:
        """None if only the service knows the card."""

    def answers(
        self,
        device: DeviceLike,
        problems: Sequence[AnyProblem],
        triton: str | None,
        kernel: str,
        xla: XlaRelease | None,
    ) -> list[Recommendation]: ...

    def records(
        self, subject: Subject, toolchain: Toolchain, counts: bool = True
    ) -> list[Measurement]:
        """Unless the caller is only looking again, it `counts` a miss if there is no winner."""

    def extract(self, snapshot: str | None, *, with_shipped: bool) -> "Extract": ...

    def receive(self, records: Iterable[Measurement], origin: str, upload: str) -> Receipt:
        """Adds to the upload of that id, so it is safe to repeat."""

    def load(self, sources: Iterable[NamedEntries], origin: str) -> Receipt:
        """Imports results files as one upload. One bad record refuses them all."""

    # The rest are as in `Store`.

    def claim(
        self, subject: Subject, worker: str, seconds: float, lapsed: int | None
    ) -> Holder: ...

    def renew_leases(self, worker: str) -> int: ...

    def release(self, worker: str) -> None: ...

    def uploads(self, limit: int, before: str | None) -> list[Upload]: ...

    def retract(self, upload: str) -> Retraction: ...

    def restore(self, upload: str) -> Retraction: ...

    def snapshots(self) -> list[Snapshot]: ...

    def create_snapshot(self, name: str) -> Snapshot: ...

    def point(self, channel: str, name: str) -> tuple[str, str | None]: ...

    def delete_snapshot(self, name: str) -> None: ...

    def dump(self, file: IO[bytes]) -> None: ...

    def close(self) -> None: ...


def open_backend(
    db: str | Path | None = None,
    server: str | None = None,
    snapshot: str | None = None,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    lock_seconds: float | None = None,
) -> StoreBackend:
    """The service if one is named, or else the database. Neither is reached before its first use.

    `db` and `snapshot` default to the environment's. `timeout` bounds a request to a service, and
    `lock_seconds` a write's wait for the database's other writers.
    """
    if server:
        from .remote import RemoteBackend  # httpx is slow to import

        return RemoteBackend(server, chosen_snapshot(snapshot), timeout)
    from .local import LocalBackend

    return LocalBackend(db, chosen_snapshot(snapshot), lock_seconds)


class CircuitBreaker:
    """Rides out an outage for a caller that can go on without the backend.

    After a failure it skips requests for a while, so that each does not wait out the timeout.
    """

    def __init__(self, on_outage: Callable[[GemmtuneError], None]) -> None:
        self._on_outage = on_outage
        self._retry_at = 0.0

    @property
    def is_tripped(self) -> bool:
        return time.monotonic() < self._retry_at

    def attempt(self, request: Callable[[], _Result]) -> _Result | None:
        """None in an outage. A refusal of the request itself is raised."""
        if self.is_tripped:
            return None
        started = time.monotonic()
        try:
            return request()
        except (ServiceUnavailableError, StoreError) as error:
            now = time.monotonic()
            self._retry_at = now + max(_LEAST_PAUSE_SECONDS, _PAUSE_FACTOR * (now - started))
            self._on_outage(error)
            return None
