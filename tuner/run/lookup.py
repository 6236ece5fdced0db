"""What is known of one call: the configs that lead, those yet to be tried, and its neighbours."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

from gemmtune.tuner.gpu.compiling.loader import COMPILER_BUILD
from gemmtune.tuner.results import Subject
from gemmtune.tuner.values import (
    Device,
    Knobs,
    Measurement,
    Stage,
    Tag,
    Toolchain,
)

from . import host, tally
from .call import Call, knobs_of, short_digest
from .history import FINALISTS, SIZE_CLASS, History, doubts_of, is_deterministic, size_class
from .neighbours import NEAR, RACED, Neighbour, agreed_leaders
from .settings import Settings
from .store_client import StoreClient
from .widening import Widening

# When a list grows, this many of its earlier tiles vote with the new configs.
_VOTING_TILES = 3
MOST_NEIGHBOURS = 3


class Lookup:
    def __init__(
        self,
        call: Call,
        allowed: list[Any],
        device: Device,
        toolchain: Toolchain,
        store: StoreClient,
    ) -> None:
        self._call, self._device, self._toolchain, self._store = call, device, toolchain, store
        self._settings = Settings.current()
        self.is_pinned = self._settings.frozen or bool(self._settings.snapshot)
        self.listed: dict[Knobs, Any] = {}
        for config in allowed:
            self.listed.setdefault(knobs_of(config), config)
        # Whether to read only the bundles, and whether to read past a snapshot that lacks the key.
        self.is_bundled = self.is_live = False
        self.unsafe: set[object] = set()

    def look_up(self) -> None:
        """A key's first call has the key to itself. Those far from it are filed by their size."""
        history = self.first_size = self._read(self._call.problem())
        if history.is_far:
            history = self._read(self._call.problem(**{SIZE_CLASS: size_class(self._call.shape)}))
        self.adopt(history)

    def adopt(self, history: History) -> None:
        self.history, settings = history, self._settings
        for note in history.notes if settings.snapshot else ():
            tally.warn(f"{self._toolchain.kernel} in snapshot {settings.snapshot}: {note}")
        self.unsafe = {*history.unsafe}
        suspects = host.suspects(self._toolchain) - history.ranked.keys()
        self.skipped: set[object] = set() if settings.retry else {*history.failed, *suspects}
        for config in suspects & self.skipped & self.listed.keys():
            self.unsafe.add(config)
            kernel = self._toolchain.kernel
            tally.warn(f"earlier runs here died in {kernel}: skipping {config} until --retry")
        if not self.is_pinned:
            self.skipped -= history.mended(self.listed)
        self.leaders = self.servable(history)
        self.untried = {
            knobs: config
            for knobs, config in self.listed.items()
            if knobs not in history.ranked and knobs not in self.skipped
        }

    def has_news(self, own: Iterable[Measurement]) -> bool:
        """Whether another process has added records since the look-up."""
        known = {*self.history.records, *own}
        return not known.issuperset(self._read(self.history.subject.problem).records)

    def is_settled(self, best: Measurement) -> bool:
        stands_for_all = self.raced_tag in best.tags and not self._settings.exhaustive
        if (self.untried and not stands_for_all) or best.stage is not Stage.FINAL:
            return False
        return not self._settings.widen or self.history.was_widened or bool(doubts_of(best))

    def previous_best(self) -> Iterator[Knobs]:
        """The finalists, which new configs must beat, and enough other tiles for a vote."""
        tiles: set[object] = set()
        is_final = {k: self.history.ranked[k].stage is Stage.FINAL for k in self.leaders}
        # Any of them may be the fastest one that repeats.
        wanted = 0 if any(is_final.values()) else math.inf if is_deterministic() else FINALISTS
        for place, (knobs, config) in enumerate(self.leaders.items()):
            tile = self._call.tile(config)
            is_needed = tile not in tiles and len(tiles) < _VOTING_TILES
            if is_needed or is_final[knobs] or place < wanted:
                tiles.add(tile)
                yield knobs

    def racers(self) -> dict[Knobs, Any]:
        """The leaders of the nearest keys, if those agree."""
        settings, ours = self._settings, self._toolchain
        if self.history.records or settings.exhaustive or settings.widen or settings.retry:
            return {}

        def is_near(neighbour: Neighbour) -> bool:
            if neighbour.distance:
                return neighbour.distance <= NEAR and neighbour.toolchain == ours
            return _any_build(neighbour.toolchain) == _any_build(ours)

        near = list(islice(self.neighbours(is_near), MOST_NEIGHBOURS))
        if not near or (len(near) == 1 and near[0][0].distance):
            return {}
        if any(h.is_far or self.untried.keys() - h.ranked.keys() - h.failed for _, h in near):
            return {}
        rankings = [{knobs: h.ranked[knobs] for knobs in self.usable(h)} for _, h in near]
        if not (leaders := agreed_leaders(rankings)):
            return {}
        # One more config, of another tile, makes a vote.
        return {k: self.listed[k] for k in (*leaders, least_like(leaders[0], rankings[0]))}

    def neighbours(
        self, wanted: Callable[[Neighbour], bool] = lambda _: True
    ) -> Iterator[tuple[Neighbour, History]]:
        subject, widen = self.history.subject, self._settings.widen
        for neighbour, read in self._store.neighbours(subject, self._toolchain):
            if wanted(neighbour):
                records = [r for r in read() if widen or Tag.WIDENED not in r.tags]
                key = subject._replace(problem=neighbour.problem), neighbour.toolchain
                yield neighbour, History(self._call, *key, records, self.is_pinned)

    def usable(self, history: History) -> dict[Knobs, Any]:
        """Another call's leaders, less those that have failed for this one."""
        return {k: config for k, config in self.servable(history).items() if k not in self.skipped}

    def servable(self, history: History) -> dict[Knobs, Any]:
        """The timed configs that this program allows, the best first."""
        widened = [knobs for knobs, t in history.ranked.items() if Tag.WIDENED in t.tags]
        configs = self.listed | (self.widening.allowed(widened[:FINALISTS]) if widened else {})
        allowed = {knobs: configs[knobs] for knobs in history.ranked if knobs in configs}
        barred = history.varying if is_deterministic() else ()
        return {
            knobs: config for knobs, config in allowed.items() if knobs not in barred
        } or allowed

    def history_of(self, subject: Subject, records: list[Measurement]) -> History:
        return History(self._call, subject, self._toolchain, records, self.is_pinned)

    def _read(self, problem: Any) -> History:
        subject = Subject(self._device.name, self._toolchain.kernel, problem)
        read = self._store.bundled_records
        if not self.is_bundled:
            read = partial(self._store.records, widened=self._settings.widen, is_live=self.is_live)
        records, any_build = read(subject, self._toolchain), _any_build(self._toolchain)
        if self.is_pinned and any_build != self._toolchain and not any(r.time_us for r in records):
            # Records from before format 3 name no build.
            records += (record for record in read(subject, any_build) if not record.call)
        return self.history_of(subject, records)

    @cached_property
    def raced_tag(self) -> str:
        """A race stands for one list. When that changes, the key is searched in full."""
        return RACED + short_digest(" ".join(sorted(map(str, self.listed))))

    @cached_property
    def widening(self) -> Widening:
        return Widening(self._call, self._device)


def _any_build(toolchain: Toolchain) -> Toolchain:
    return replace(toolchain, env=tuple(v for v in toolchain.env if v[0] != COMPILER_BUILD))


def least_like(best: Knobs, others: Iterable[Knobs]) -> Knobs:
    """The config least likely to share a fault: its sizes differ in most knobs, and are largest."""

    def distance(other: Knobs) -> tuple[int, int, int]:
        changed = [name for name in other if other[name] != best.get(name)]
        own = [other[name] for name in changed if not name.startswith("num_")]
        return len(own), sum(value for value in own if type(value) is int), len(changed)

    return max(others, key=distance)
