"""Checks a kernel that has no reference: each config against what the others agree on."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import torch

from gemmtune.tuner.search.testbed import Timing
from gemmtune.tuner.values import Status
from gemmtune.tuner.values.measurement import BLANK

from .agreement import Result, are_blank, has_nan, typical
from .copies import Copies, Output, bits, chunks
from .effects import Effects

# With more different results than this, an output has no majority worth its memory.
_MOST_GROUPS = 8
# Fewer elements could be a tie that rounding has tipped.
_LEAST_PROOF = 16
_MOST_REPEATS = 4
# What a sum can lose, as a multiple of one of its terms and the root of their number.
_CANCELLATION = 8 * 2.0**-23

Name = TypeVar("Name", bound=Hashable)


class Voter(NamedTuple):
    # Configs with equal tiles differ only in compiler options, so they are one program.
    tile: Hashable
    effects: Effects
    # Gives the number of programs in its grid.
    programs: Callable[[], int]


@dataclass(eq=False)
class _Group(Generic[Name]):
    """Configs whose results agree, and the first of those results."""

    result: Result
    members: list[Name] = field(default_factory=list)


@dataclass(eq=False)
class _Ballot(Generic[Name]):
    """The different results in one output."""

    output: Output
    groups: list[_Group[Name]] = field(default_factory=list)
    agreed: _Group[Name] | None = None


class Vote(Generic[Name]):
    def __init__(
        self,
        copies: Copies,
        launch: Callable[[Name], None],
        voters: Mapping[Name, Voter],
        inputs: Mapping[str, torch.Tensor],
        lengths: Collection[int],
        reference: Name | None = None,
    ) -> None:
        """`inputs` are the tensors that the kernel loads, and `lengths` its integer arguments.

        A `reference` must be the first voter. Its results are right, whatever the others give.
        """
        self._has_reference = reference is not None
        self._copies, self._launch, self._voters = copies, launch, dict(voters)
        self._inputs, self._lengths = inputs, lengths
        self._floats = {
            name: t for name, t in inputs.items() if t.is_floating_point() and t.numel()
        }
        self._epsilon = max(voter.effects.epsilon for voter in voters.values())
        self._ballots = [_Ballot[Name](output) for output in copies.outputs]
        self._overruns: dict[Name, str] = {}
        # The configs that may not win.
        self.rejected: dict[Name, Timing] = {}
        # Why the others are not known to be right.
        self.doubts: list[str] = []

    def hold(self) -> None:
        """Launches every config once, and settles what the right results are."""
        for name in self._voters:
            self._run(name)
            if overrun := self._copies.overrun():
                self._overruns[name] = overrun
            for ballot in self._ballots:
                self._cast(ballot, name)
        is_forgiven = self._has_reference and next(iter(self._voters)) in self._overruns
        if is_forgiven or len(self._overruns) == len(self._voters):
            self.doubts.append(f"every config writes outside {min(self._overruns.values())}")
        else:
            self.rejected = {name: _overran(tensor) for name, tensor in self._overruns.items()}
        for ballot in self._ballots:
            self._settle(ballot)
        if len(self.rejected) == len(self._voters):
            self.rejected, self._ballots = {}, []
            self.doubts.append("no config is in the majority on every output")
        elif len(self._voters) == 1:
            self.doubts.append("only one config can be launched")
        elif self._saw_blank_data():
            self.doubts.append(BLANK)

    def check(self, name: Name, voter: Voter) -> Timing | None:
        """Launches a config, which need not have voted, and holds it to the agreed results."""
        self._voters[name] = voter
        self._run(name)
        if name not in self._overruns and (overrun := self._copies.overrun()):
            return _overran(overrun)
        for ballot in self._ballots:
            if (agreed := ballot.agreed) and not self._belongs(ballot.output, agreed, name):
                return self._verdict(name, agreed)
        return None

    def repeats(self, name: Name, launches: int) -> bool:
        """Whether each of this many launches gives the very same bits."""

        def fingerprints() -> list[int]:
            self._run(name)
            return [_fingerprint(output.values) for output in self._copies.outputs]

        first = fingerprints()
        return all(fingerprints() == first for _ in range(launches - 1))

    def _run(self, name: Name) -> None:
        self._copies.reset()
        self._launch(name)

    def _cast(self, ballot: _Ballot[Name], name: Name) -> None:
        output = ballot.output
        group = next((g for g in ballot.groups if self._belongs(output, g, name)), None)
        if group is None and len(ballot.groups) < (1 if self._has_reference else _MOST_GROUPS):
            result = Result(
                output, self._copies.hold(output.values), self._epsilon, self._floor(output)
            )
            ballot.groups.append(group := _Group(result))
        if group:
            group.members.append(name)

    def _belongs(self, output: Output, group: _Group[Name], name: Name) -> bool:
        """Whether the last launch gave the group's result, or differs for a harmless reason."""
        ours, theirs = self._voters[name], self._voters[group.members[0]]
        if (found := group.result.difference(output.values)).agrees:
            return True
        if ours.effects.takes_turns and group.result.has_the_same_values(output.values):
            return True
        if ours.tile == theirs.tile:
            return False
        # Scratch space is judged by the outputs that are computed from it.
        scratch = ours.effects.scratch | theirs.effects.scratch
        if scratch.issuperset(output.names) and ours.effects.writes - scratch:
            return True
        return group.result.has_the_same_totals(output.values, found)

    def _settle(self, ballot: _Ballot[Name]) -> None:
        flaws = {group: flaw for group in ballot.groups if (flaw := self._flaw(group, ballot))}
        if len(flaws) == len(ballot.groups) or self._has_reference:
            flaws = {}
        excluded = {name for group in flaws for name in group.members}
        excluded |= self.rejected.keys() & self._overruns.keys()
        tiles = {name: voter.tile for name, voter in self._voters.items() if name not in excluded}
        ballot.agreed = ballot.groups[0] if self._has_reference else _majority(ballot.groups, tiles)
        # To rule the other tiles out is not to confirm the one that is left.
        is_alone = len({*tiles.values()}) == 1 < len({v.tile for v in self._voters.values()})
        if is_alone or not ballot.agreed:
            self.doubts.append(f"no majority of configs agrees on {ballot.output.name}")
        groups = {name: group for group in ballot.groups for name in group.members}
        for name in [name for name in self._voters if name not in self.rejected]:
            own = groups.get(name)
            trusted = ballot.agreed or self._tile_majority(ballot, name)
            if trusted and trusted is not own:
                self._run(name)  # only a group's first result is kept
                self.rejected[name] = self._verdict(name, trusted)
            is_shown_wrong = self.rejected.get(name, Timing()).status is Status.WRONG_RESULT
            if own and own in flaws and not is_shown_wrong:
                self.rejected[name] = Timing(Status.DIFFERS, detail=flaws[own])

    def _tile_majority(self, ballot: _Ballot[Name], name: Name) -> _Group[Name] | None:
        tile = self._voters[name].tile
        siblings = {other for other, voter in self._voters.items() if voter.tile == tile}
        is_most = (g for g in ballot.groups if 2 * len(siblings & {*g.members}) > len(siblings))
        return next(is_most, None)

    def _flaw(self, group: _Group[Name], ballot: _Ballot[Name]) -> str | None:
        """Why the group gets no vote. Most configs of a list can share one of these faults."""
        values = group.result.values
        for rival in (other for other in ballot.groups if other is not group):
            found = rival.result.difference(values)
            if found.ours_not_finite and not found.theirs_not_finite and self._inputs_are_finite:
                return found.describe(ballot.output.name)
            if found.is_rounding and found.only_theirs and not found.only_ours:
                if rival.result.fills_in(values, self._lengths):
                    return found.describe(ballot.output.name)
            elif not (found.only_ours or found.only_theirs):
                for name in self._inputs:
                    if self._loads_too_little(group, name) and self._loads_enough(rival, name):
                        return f"it cannot load all of {name}, and its results differ"
        return None

    def _loads_too_little(self, group: _Group[Name], name: str) -> bool:
        loads = [self._loads(member, name) for member in group.members]
        return 0 < max(loads) < self._inputs[name].numel() and not set(loads) & set(self._lengths)

    def _loads_enough(self, group: _Group[Name], name: str) -> bool:
        """Many more loads than elements are repeats, which say nothing of what is covered."""
        share = min(self._loads(m, name) for m in group.members) / self._inputs[name].numel()
        return 1 <= share <= _MOST_REPEATS

    def _loads(self, member: Name, name: str) -> float:
        voter = self._voters[member]
        return round(voter.effects.reads.get(name, 0) * voter.programs(), 3)

    def _verdict(self, name: Name, trusted: _Group[Name]) -> Timing:
        """On the last launch. It is shown wrong only if its own tile is among the right ones."""
        voter, output = self._voters[name], trusted.result.output
        found = trusted.result.difference(output.values)
        detail = found.describe(output.name)
        if found.agrees:
            detail = f"its results in {output.name} change from run to run"
        is_proved = (
            any(self._voters[member].tile == voter.tile for member in trusted.members)
            and found.gross + found.only_ours + found.only_theirs >= _LEAST_PROOF
            and not voter.effects.takes_turns
            and voter.effects.scratch.isdisjoint(output.names)
        )
        return Timing(Status.WRONG_RESULT if is_proved else Status.DIFFERS, detail=detail)

    def _saw_blank_data(self) -> bool:
        if all(group.result.is_blank for ballot in self._ballots for group in ballot.groups):
            return True
        # An accumulator or a state often starts at zero, so the largest plain input decides.
        written = {name for output in self._copies.outputs for name in output.names}
        return are_blank([tensor for name, tensor in self._floats.items() if name not in written])

    @cached_property
    def _inputs_are_finite(self) -> bool:
        written = {name for output in self._copies.outputs for name in output.names}
        return not any(has_nan(t) for name, t in self._floats.items() if name not in written)

    @cached_property
    def _smallest_input(self) -> float:
        return min(filter(None, map(typical, self._floats.values())), default=0.0)

    def _floor(self, output: Output) -> float:
        if not self._floats or output.values.dtype is torch.float64:
            return 0.0
        terms = max(t.numel() for t in self._floats.values()) / max(math.prod(output.layout[0]), 1)
        return _CANCELLATION * self._smallest_input * math.sqrt(terms) if terms > 1 else 0.0


def _majority(groups: list[_Group[Name]], tiles: Mapping[Name, Hashable]) -> _Group[Name] | None:
    """The group with half of the votes or more, and no equal. `tiles` has the configs that vote."""
    sizes = Counter(tiles.values())

    def share(tile: Hashable) -> Fraction:
        """A tile has one vote, since its configs share any fault of the tile."""
        return Fraction(1, sizes[tile])

    votes = [sum(share(tiles[name]) for name in g.members if name in tiles) for g in groups]
    most = max(votes)
    return groups[votes.index(most)] if 2 * most >= len(sizes) and votes.count(most) == 1 else None


def _fingerprint(values: torch.Tensor) -> int:
    """It changes with any bit, and with the order of the elements. It needs no second copy."""
    total = 0
    for (piece,) in chunks(values, device=values.device):
        mixed = torch.arange(len(piece), device=piece.device).mul_(0x2545F4914F6CDD1D)
        mixed.add_(bits(piece)).mul_(0x1B03738712FAD5C9)
        total = hash((total, int(mixed.bitwise_xor_(mixed >> 29).sum())))
    return total


def _overran(tensor: str) -> Timing:
    return Timing(Status.WRONG_RESULT, detail=f"it writes outside the memory of {tensor}")
