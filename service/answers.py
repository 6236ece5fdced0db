"""A cache of answers. A change to the store invalidates it, and it keeps serving in an outage."""

import dataclasses
import json
import threading
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from cachetools import LRUCache

from gemmtune.tuner.devices import find_device, known_device, with_own_float8
from gemmtune.tuner.errors import GemmtuneError, StoreError
from gemmtune.tuner.ops import operation_of
from gemmtune.tuner.results.ledger import Miss
from gemmtune.tuner.selection import Advisor, Question
from gemmtune.tuner.selection.snapshots import Advisors, is_pinned
from gemmtune.tuner.store import Store
from gemmtune.tuner.values import (
    DEFAULT_KERNEL,
    Device,
    Problem,
    Recommendation,
    Source,
    TritonVersion,
)

from . import models
from .condition import Condition

MOST_CACHED = 100_000

_NEAR_A_SHIPPED_PROBLEM = Problem(250, 4096, 4096)
_OUTAGE_WARNING = "the database is unreachable, so a measurement in it may have been missed"


class Answer(NamedTuple):
    body: bytes
    source: Source
    # The device and the kernel that it is a hit or a miss of.
    owner: tuple[str, str]
    # The miss to count each time that the answer is served.
    miss: Miss | None
    # The store's revision, or None if the answer was made during an outage.
    revision: int | None


class Answers:
    def __init__(self, store: Store, condition: Condition) -> None:
        self._store = store
        self._condition = condition
        self._current = store.revision(), Advisors(store)
        self.shipped = Advisor()
        self.shipped.devices()  # reads them now, so that the first request does not wait
        self._cache: LRUCache[Hashable, Answer] = LRUCache(MOST_CACHED)
        self._lock = threading.Lock()
        self._following = threading.Lock()

    @property
    def advisor(self) -> Advisor:
        """The advisor of the live store. In an outage it knows only the shipped measurements."""
        return self.shipped if self._condition.outage else self._current[1].live

    def whole_advisor(self, snapshot: str | None = None) -> Advisor:
        """Raises in an outage, for callers who would mistake the shipped measurements for all that
        there is."""
        if outage := self._condition.outage:
            raise StoreError(outage)
        return self._current[1].of(snapshot)

    def advisor_of(self, snapshot: str | None) -> Advisor:
        """In an outage, live questions fall back on the shipped measurements, and pinned ones
        raise."""
        return self.whole_advisor(snapshot) if is_pinned(snapshot) else self.advisor

    def device(self, asked: models.QueryScope) -> Device:
        """An unlisted card is known from its measurements, which a snapshot has its own copy of."""
        return known_device(asked.device) or self.advisor_of(asked.snapshot).find_device(
            asked.device
        )

    def question(
        self, asked: models.QueryScope, fields: models.ProblemFields, device: Device | None = None
    ) -> Question:
        """A batch passes `device`, so that it is looked up only once."""
        problem, triton = fields.problem(), TritonVersion.parse_if_given(asked.triton)
        device = device or self.device(asked)
        problem, _ = with_own_float8(device, problem, fields.dtype)
        xla = asked.space_options().release if asked.rules or asked.xla else None
        return Question(device, problem, triton, asked.kernel or DEFAULT_KERNEL, xla)

    def warm_up(self) -> None:
        """Loads what a prediction needs, so that the first caller does not wait for it."""
        with suppress(GemmtuneError):  # a bad model file or database is reported to those who ask
            self.advisor.recommend(Question(find_device("h100"), _NEAR_A_SHIPPED_PROBLEM))

    def cached(self, key: Hashable) -> Answer | None:
        """Never waits for the database."""
        with self._lock:
            answer = self._cache.get(key)
        if answer and (answer.revision == self._current[0] or self._condition.outage):
            return answer
        return None

    def remember(self, key: Hashable, answer: Answer) -> None:
        with self._lock:
            self._cache[key] = answer

    def look_up(self, question: Question, snapshot: str | None) -> Answer | None:
        """None where the answer would be a guess, which takes some twenty times as long."""
        return self._find(question, snapshot, may_guess=False)

    def answer(self, question: Question, snapshot: str | None) -> Answer:
        answer = self._find(question, snapshot, may_guess=True)
        assert answer is not None
        return answer

    def follow_store(self) -> None:
        # Two threads that read revisions at once could otherwise leave the older one in place.
        with self._following:
            try:
                revision = self._store.revision()
            except StoreError as error:
                self._condition.note_outage(error)
                return
            if revision != self._current[0]:
                self._current = revision, Advisors(self._store)
            self._condition.note_reachable()

    def _find(self, question: Question, snapshot: str | None, *, may_guess: bool) -> Answer | None:
        if answer := self.cached((question, snapshot)):
            return answer
        revision: int | None = self._current[0]
        try:
            found = _ask(self.whole_advisor(snapshot), question, may_guess)
        except StoreError as error:
            if not self._condition.outage:
                self._condition.note_outage(error)
            if is_pinned(snapshot):
                raise
            revision, found = None, _ask(self.shipped, question, may_guess)
            if found:
                found = dataclasses.replace(found, warnings=(*found.warnings, _OUTAGE_WARNING))
        if found is None:
            return None
        body = json.dumps(found.to_json(), separators=(",", ":")).encode()
        owner = question.device.name, found.kernel
        answer = Answer(body, found.source, owner, _miss_of(question, found), revision)
        self.remember((question, snapshot), answer)
        return answer


def _ask(advisor: Advisor, question: Question, may_guess: bool) -> Recommendation | None:
    return advisor.recommend(question) if may_guess else advisor.measured(question)


def _miss_of(question: Question, found: Recommendation) -> Miss | None:
    device, problem, triton, _, xla = question
    is_measured = found.source is Source.MEASURED
    # A problem too large for the card could never be tuned, and would head the list for good.
    fits = operation_of(problem).bytes_moved(problem) < device.memory_bytes
    # Workers tune under the native rules, which would not mend a miss under XLA's.
    if (is_measured and not found.stale) or not fits or xla:
        return None
    return Miss(question.subject, str(triton or ""), is_stale=is_measured)
