"""Answers one question from the shipped measurements and any others."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from typing import NamedTuple

from gemmtune.tuner.devices import emulation_warning, find_device, lender_of
from gemmtune.tuner.errors import UnknownDeviceError, UnsupportedProblemError, did_you_mean, quote
from gemmtune.tuner.kernels import Case, family_of, shipped_kernels
from gemmtune.tuner.ops import operation_of
from gemmtune.tuner.results import Standings, Subject, shipped_measurements
from gemmtune.tuner.results.bans import Bans
from gemmtune.tuner.results.devices import device_of, under_listed_name
from gemmtune.tuner.results.evidence import Evidence, InMemory
from gemmtune.tuner.results.launches import is_launch
from gemmtune.tuner.results.standings import best_kernel, standings_of
from gemmtune.tuner.results.timings import comparable_us
from gemmtune.tuner.space import XlaRelease
from gemmtune.tuner.values import (
    AUTO_KERNEL,
    DEFAULT_KERNEL,
    DEFAULT_TRITON,
    AnyProblem,
    Device,
    Measurement,
    Problem,
    ProblemKey,
    Recommendation,
    Source,
    Toolchain,
    TritonVersion,
)

from .xla import guess_for_xla, kept_by_xla, labelled_for_xla

# Problems whose records are searched for an unlisted device's description.
_MOST_SEARCHED = 20
# Under XLA's rules, all the records of this many nearby problems are read.
_MOST_NEARBY_FOR_XLA = 3

_Ask = Callable[[Evidence], Sequence[Measurement]]


class Question(NamedTuple):
    device: Device
    problem: AnyProblem
    # None accepts a measurement from any version.
    triton: TritonVersion | None = None
    kernel: str = DEFAULT_KERNEL
    # If this is set, only the configs that this release of XLA keeps may answer.
    xla: XlaRelease | None = None

    @property
    def subject(self) -> Subject:
        """What is asked about. `auto` counts as the default kernel, which every race measures."""
        kernel = DEFAULT_KERNEL if self.kernel == AUTO_KERNEL else self.kernel
        return Subject(self.device.name, kernel, self.problem)

    @property
    def case(self) -> Case:
        return Case(self.device, self.problem, self.triton or DEFAULT_TRITON)


@cache
def shipped_evidence() -> InMemory:
    return InMemory(shipped_measurements())


class Advisor:
    """Answers questions. It caches failures and kernels, so make a new one when sources change."""

    def __init__(
        self, *sources: Evidence, with_shipped: bool = True, hashes: Mapping[str, str] | None = None
    ) -> None:
        """A snapshot passes `hashes`, the source hash of each built-in kernel at the time."""
        self.hashes = hashes or {}
        self._given, self._with_shipped = sources, with_shipped
        self.bans = lru_cache(maxsize=256)(self._read_bans)
        self._kernels_of = lru_cache(maxsize=64)(self._read_kernels)

    @cached_property
    def _sources(self) -> Sequence[Evidence]:
        return (*self._given, shipped_evidence()) if self._with_shipped else self._given

    def _sources_of(self, kernel: str) -> Sequence[Evidence]:
        """A program's own kernel need not wait for the shipped measurements to be read."""
        return self._sources if kernel in shipped_kernels() else self._given

    def recommend(self, question: Question) -> Recommendation:
        operation_of(question.problem).check(question.problem)
        return self._answer(question, self.verdict(question))

    def measured(self, question: Question) -> Recommendation | None:
        """Answer as `recommend` does, but return None in place of a guess, which is slow."""
        operation_of(question.problem).check(question.problem)
        standings = self.verdict(question)
        return self._answer(question, standings) if standings.winner else None

    def named(self, question: Question) -> Question:
        """Return the question with `auto` replaced by the kernel that answers it."""
        if question.kernel != AUTO_KERNEL:
            return question
        if question.xla:
            return question._replace(kernel=DEFAULT_KERNEL)
        try:
            return question._replace(kernel=self.recommend(question).kernel)
        except UnsupportedProblemError:
            return question._replace(kernel=DEFAULT_KERNEL)

    def verdict(self, question: Question) -> Standings:
        """Find the winner quickly, from only the records that decide it."""
        if question.xla:  # its winner need not be among the leaders
            return self.standings(question)
        if question.kernel == AUTO_KERNEL:
            kernels = list(map(self.verdict, self._for_each_kernel(question)))
            return best_kernel(kernels) or kernels[0]
        subject = question.subject
        return self._judge(question, [source.leaders(subject) for source in self._sources])

    def standings(self, question: Question) -> Standings:
        """Rank all of the problem's records."""
        question = self.named(question)
        return self._standings_of(question, self.measurements(question.subject))

    def records(self, subject: Subject, toolchain: Toolchain) -> list[Measurement]:
        """List a toolchain's records of the subject, and its failures on related problems."""
        failures = self.bans(subject.device, subject.kernel).failures
        kind = subject.problem.key.kind
        elsewhere = (
            failure
            for failure in failures
            if failure.problem != subject.problem
            and (failure.problem.op == Problem.op or failure.problem.key.kind == kind)
        )
        return [r for r in (*self.measurements(subject), *elsewhere) if r.toolchain == toolchain]

    def leaders(self, device: str, kernel: str, limit: int = 2000) -> list[Measurement]:
        """List each toolchain's best timing, for the kernel's first `limit` problems."""
        sources = self._sources_of(kernel)
        return [r for source in sources for r in source.all_leaders(device, kernel, limit)]

    def measurements(self, subject: Subject) -> list[Measurement]:
        sources = self._sources_of(subject.kernel)
        return [record for source in sources for record in source.measurements(subject)]

    def winners(
        self, device: Device, kernel: str, limit: int, op: str | None = None
    ) -> list[Standings]:
        """Judge the first `limit` problems in order of size, and keep those with a winner."""
        if kernel != AUTO_KERNEL:
            found = self._judge_many(
                device, None, kernel, lambda source: source.all_leaders(device.name, kernel, limit)
            )
            if all(op in (None, standings.subject.problem.op) for standings in found):
                return sorted(found, key=lambda own: own.subject.problem.key)[:limit]
        # One at a time is slower, but other operations then take none of the limit.
        problems = (key.problem() for key in self.problems(device.name, kernel))
        asked = itertools.islice((p for p in problems if op in (None, p.op)), limit)
        best = (self.verdict(Question(device, problem, None, kernel)) for problem in asked)
        return [standings for standings in best if standings.winner]

    def problems(self, device: str, kernel: str) -> list[ProblemKey]:
        """List the problems that have any record, in order of size."""
        kernels = self._built_in(device) if kernel == AUTO_KERNEL else [kernel]
        asked = itertools.product(self._sources, kernels)
        return sorted({key for source, name in asked for key in source.problems(device, name)})

    def kernels(self, device: str) -> frozenset[str]:
        """List the kernels that have any record."""
        return frozenset().union(*self._kernels_of(device))

    def devices(self) -> list[str]:
        """List the devices that have any record."""
        return sorted({device for source in self._sources for device in source.devices()})

    def find_device(self, name: str) -> Device:
        """A device of the catalogue, or one that is described by its measurements."""
        try:
            return find_device(name)
        except UnknownDeviceError:
            for kernel in sorted(self.kernels(name)):
                for source in self._sources:
                    for leader in source.all_leaders(name, kernel, _MOST_SEARCHED):
                        if device := device_of(leader):
                            return device
            raise

    def _answer(self, question: Question, standings: Standings) -> Recommendation:
        winner, problem = standings.winner, question.problem
        if question.xla:
            answer = self._for_xla(question, question.xla, standings)
        elif winner:
            answer = as_measured(standings, winner, self._other_kernels(question))
        elif question.kernel == AUTO_KERNEL:
            default, card = question._replace(kernel=DEFAULT_KERNEL), self._card_to_read(question)
            optional = self._nearest_of_optional(question, card)
            answer = optional or self._guess(default, standings, card)
        else:
            answer = self._guess(question, standings, self._card_to_read(question))
        emulated = isinstance(problem, Problem) and emulation_warning(
            question.device, problem.dtype
        )
        return answer.with_warnings(emulated) if emulated else answer

    def _judge(self, question: Question, leaders: Sequence[Sequence[Measurement]]) -> Standings:
        """Rank each source's leaders. Read all the records if the leaders alone could mislead."""
        known = [own for own in leaders if own]
        if len(known) <= 1:
            standings = self._standings_of(question, known[0] if known else ())
            if not (standings.notes or any(map(is_launch, standings.records))):
                return standings
        return self.standings(question)

    def _standings_of(self, question: Question, records: Sequence[Measurement]) -> Standings:
        device, problem, triton, kernel, xla = question
        records = kept_by_xla(records, device, problem, kernel, xla) if xla else records
        bans, pinned_hash = self.bans(device.name, kernel), self.hashes.get(kernel)
        return standings_of(question.subject, records, bans, triton, device, pinned_hash)

    def _judge_many(
        self, device: Device, triton: TritonVersion | None, kernel: str, ask: _Ask
    ) -> list[Standings]:
        leaders: dict[AnyProblem, dict[int, list[Measurement]]] = defaultdict(dict)
        for index, source in enumerate(self._sources):
            for leader in ask(source):
                leaders[leader.problem].setdefault(index, []).append(leader)
        judged = (
            self._judge(Question(device, problem, triton, kernel), list(by_source.values()))
            for problem, by_source in leaders.items()
        )
        return [standings for standings in judged if standings.winner]

    def _for_each_kernel(self, question: Question) -> list[Question]:
        return [question._replace(kernel=name) for name in self._built_in(question.device.name)]

    def _other_kernels(self, question: Question) -> list[Standings]:
        """The other built-in kernels on the problem, if the question names a built-in one."""
        questions = self._for_each_kernel(question)
        if question not in questions:
            return []
        found = []
        for other in (other for other in questions if other != question):
            # Most of them have nothing on the problem, and a source that lacks one is not read.
            kernels = zip(self._sources, self._kernels_of(question.device.name), strict=True)
            leaders = [own.leaders(other.subject) for own, has in kernels if other.kernel in has]
            found += [self._judge(other, leaders)] if any(leaders) else []
        return found

    def _built_in(self, device: str) -> list[str]:
        """The default kernel, and then each other built-in one that the device has run."""
        others = self.kernels(device).intersection(shipped_kernels()) - {DEFAULT_KERNEL}
        return [DEFAULT_KERNEL, *sorted(others)]

    def _nearby(self, question: Question) -> list[Standings]:
        """Rank the nearby problems that have a winner: fresh before stale, and nearest first."""
        device, _, triton, kernel, _ = question
        found = self._judge_many(
            device, triton, kernel, lambda source: source.nearby_leaders(question.subject)
        )
        return sorted(found, key=partial(_remoteness, question.problem))

    def _card_to_read(self, question: Question) -> Device:
        """The card itself, or one of the same chip if it has measured nothing nearby."""
        lender = lender_of(question.device)
        if not lender or question.kernel not in (AUTO_KERNEL, *shipped_kernels()):
            return question.device
        subjects = (asked.subject for asked in self._for_each_kernel(question))
        has_own = any(s.nearby_leaders(subject) for subject in subjects for s in self._sources)
        return question.device if has_own else lender

    def _nearest_of_optional(self, question: Question, card: Device) -> Recommendation | None:
        """Answer with an optional kernel's config if it beat the default on the nearest problem.

        An optional kernel answers an unmeasured problem in no other way, so its config has always
        run.
        """
        questions = self._for_each_kernel(question._replace(device=card))
        if len(questions) == 1:
            return None
        nearby = [s for asked in questions for s in self._nearby(asked)]
        if not nearby:
            return None
        nearest = min(nearby, key=partial(_remoteness, question.problem)).subject.problem
        by_kernel = {s.subject.kernel: s for s in nearby if s.subject.problem == nearest}
        best = best_kernel(by_kernel.values())
        if best is None or by_kernel.get(DEFAULT_KERNEL, best) is best:
            return None
        asked = question._replace(kernel=best.subject.kernel)
        with suppress(UnsupportedProblemError):
            if family_of(asked.kernel, asked.problem).contends(asked.case):
                answer = self._guess(asked, self.verdict(asked), card)
                return answer if answer.nearest == nearest else None
        return None

    def _guess(self, question: Question, own: Standings, card: Device) -> Recommendation:
        device, problem, asked, kernel, _ = question
        is_suspect, case = partial(own.is_suspect, triton=asked), question.case
        nearby = {
            under_listed_name(winner): standings.is_stale
            for standings in self._nearby(question._replace(device=card))
            if (winner := standings.winner) and not is_suspect(winner.config)
        }
        guess = family_of(kernel, problem).guess(case, list(nearby), is_suspect)
        answer = partial(
            Recommendation, guess.config, kernel, op=problem.op, vendor_is_safer=guess.prefer_vendor
        )
        if nearest := guess.nearest:
            lender = nearest.device if nearest.device != device.name else None
            return answer(
                Source.NEAREST,
                nearest.toolchain.triton,
                f"borrowed: measured on {lender} for {nearest.problem}, not on this card"
                if lender
                else f"measured on {device.name} for {nearest.problem}, not for this problem",
                stale=nearby[nearest],
                nearest=nearest.problem,
                warnings=own.notes,
                borrowed_from=lender,
            )
        warnings = (*own.notes, *self._doubts_about(device, kernel))
        basis = f"not measured: {guess.basis}"
        return answer(Source.PREDICTED, case.triton, basis, warnings=warnings)

    def _for_xla(self, question: Question, xla: XlaRelease, own: Standings) -> Recommendation:
        question = self.named(question)
        if own.winner:
            answer = as_measured(own, own.winner)
        else:
            problems = [s.subject.problem for s in self._nearby(question)[:_MOST_NEARBY_FOR_XLA]]
            nearby = (self.standings(question._replace(problem=problem)) for problem in problems)
            is_suspect = partial(own.is_suspect, triton=question.triton)
            answer = guess_for_xla(question.case, xla, nearby, is_suspect).with_warnings(*own.notes)
        return labelled_for_xla(answer, question.case, xla, own)

    def _doubts_about(self, device: Device, kernel: str) -> list[str]:
        if kernel in shipped_kernels() or kernel in self.kernels(device.name):
            return []
        hint = did_you_mean(kernel, [*shipped_kernels(), *self.kernels(device.name)])
        return [f"no kernel named {quote(kernel)} was ever measured on {device.name}{hint}"]

    def _read_bans(self, device: str, kernel: str) -> Bans:
        return Bans(
            f for source in self._sources_of(kernel) for f in source.failures(device, kernel)
        )

    def _read_kernels(self, device: str) -> list[Collection[str]]:
        return [source.kernels(device) for source in self._sources]


def _remoteness(problem: AnyProblem, standings: Standings) -> tuple[bool, float, ProblemKey]:
    other = standings.subject.problem
    return standings.is_stale, operation_of(problem).distance(problem, other), other.key


def as_measured(
    standings: Standings, winner: Measurement, others: Sequence[Standings] = ()
) -> Recommendation:
    """Make an answer of a winner. `others` are other kernels' standings on its problem."""
    warnings = [*winner.warnings, *standings.notes]
    if env := winner.toolchain.env:
        warnings.append(f"measured with {' '.join(f'{name}={value}' for name, value in env)}")
    return Recommendation(
        winner.config,
        standings.subject.kernel,
        Source.MEASURED,
        winner.toolchain.triton,
        f"measured on {standings.subject.device} on {winner.measured_at[:10]}",
        winner.time_us,
        winner.baseline_us,
        standings.is_stale,
        warnings=tuple(warnings),
        op=winner.problem.op,
        faster_kernel=_faster_kernel(standings, winner, others),
    )


def _faster_kernel(own: Standings, winner: Measurement, others: Sequence[Standings]) -> str | None:
    """The kernel that `auto` answers with, if it is ahead on time and not merely less stale."""
    best = best_kernel(standings for standings in (own, *others) if standings.is_built_in)
    if not (own.is_built_in and best and best.winner):
        return None
    ours, theirs = (comparable_us(timing, winner.baseline_us) for timing in (winner, best.winner))
    return best.subject.kernel if theirs < ours else None
