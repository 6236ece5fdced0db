"""The interface of a search space, the named rules that it is made of, and its explanations."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from gemmtune.tuner.errors import InputError, quote
from gemmtune.tuner.values import AnyConfig, Config, Device, Problem, Rejection, Verdict

Subject = TypeVar("Subject")


class Rules(StrEnum):
    NATIVE = "native"
    XLA = "xla"

    @classmethod
    def parse(cls, name: str) -> "Rules":
        try:
            return cls(name.lower())
        except ValueError:
            raise InputError(f"the rules are native or xla, not {quote(name)}") from None

    @classmethod
    def parse_if_given(cls, name: str | None, xla: str | None = None) -> "Rules | None":
        """Naming a release of XLA, in `xla`, also chooses XLA's rules."""
        rules = cls.parse(name) if name else None
        if xla and rules is cls.NATIVE:
            raise InputError(f"XLA release {xla} was named, but the rules are native")
        return cls.XLA if xla else rules


class Space(Protocol):
    """A config is in `configs()` exactly when it has no `rejections`."""

    device: Device
    problem: Problem

    def configs(self) -> Sequence[Config]: ...

    def rejections(self, config: Config) -> Iterable[Rejection]: ...

    def clamp(self, hint: Config) -> Config:
        """Fit a hint's block sizes to the problem. Nothing else changes."""


@dataclass(frozen=True)
class Explanation:
    config: AnyConfig
    reasons: tuple[Rejection, ...]
    # All None when the config is too malformed to have them, or its family does not give them.
    lowering: str | None = None
    instruction: str | None = None
    shared_bytes: int | None = None

    @property
    def verdict(self) -> Verdict:
        if any(reason.verdict is Verdict.ILLEGAL for reason in self.reasons):
            return Verdict.ILLEGAL
        return Verdict.PRUNED if self.reasons else Verdict.OK

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict.value,
            "reasons": [
                {"rule": reason.rule, "message": reason.message, "verdict": reason.verdict.value}
                for reason in self.reasons
            ],
            "lowering": self.lowering,
            "instruction": self.instruction,
            "shared_bytes": self.shared_bytes,
            "config": self.config.to_json(),
        }


def listing(values: Sequence[object]) -> str:
    """Format values as `1, 2 or 4`, spelled as they are in a config."""
    *most, last = [str(value).lower() for value in values] or ["nothing"]
    return f"{', '.join(most)} or {last}" if most else last


def clamped(value: int, ascending: Sequence[int]) -> int:
    return min(max(value, ascending[0]), ascending[-1])


class Rule(NamedTuple, Generic[Subject]):
    verdict: Verdict
    name: str
    field: str
    # Gives the reason to reject the config, or None.
    check: Callable[[Subject, Config], str | None]


def rule(
    verdict: Verdict, name: str, field: str
) -> Callable[[Callable[[Subject, Config], str | None]], Rule[Subject]]:
    return lambda check: Rule(verdict, name, field, check)


def broken(rules: Iterable[Rule[Subject]], subject: Subject, config: Config) -> list[Rejection]:
    return [
        Rejection(rule.verdict, rule.name, message, rule.field)
        for rule in rules
        if (message := rule.check(subject, config))
    ]


def with_field(config: Config, index: int, value: int) -> Config:
    """Replace a field by its position, at a third of the cost of `_replace`."""
    values = list(config)
    values[index] = value
    return tuple.__new__(Config, values)
