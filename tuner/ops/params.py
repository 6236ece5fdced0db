"""Reads an operation's parameters, and names the one that is missing, wrong or unknown."""

from collections.abc import Sequence

from gemmtune.tuner.errors import InputError, did_you_mean, quote
from gemmtune.tuner.values import AnyProblem, DType
from gemmtune.tuner.values.problem import MAX_SIZE


class Params:
    def __init__(self, problem: AnyProblem, op: str) -> None:
        if problem.op != op:
            raise InputError(f"the operation is {problem.op}, where {op} is needed")
        self._op, self._given = op, problem.params
        self._asked: set[str] = set()

    def size(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._take(name, default)
        if type(value) is not int or not least <= value <= MAX_SIZE:
            raise self._wrong(name, f"a whole number from {least} to {MAX_SIZE:,}")
        return value

    def number(self, name: str, default: float, most: float) -> float:
        value = self._take(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
            raise self._wrong(name, f"a number from 0 to {most:g}")
        return float(value)

    def flag(self, name: str) -> bool:
        if type(value := self._take(name, False)) is not bool:
            raise self._wrong(name, "true or false")
        return value

    def choice(self, name: str, choices: Sequence[str], default: str | None = None) -> str:
        value = self._take(name, default)
        if value not in choices:
            raise self._wrong(name, f"one of {', '.join(choices)}")
        return str(value)

    def dtype(self, name: str) -> DType:
        """Read a type. Problems are compared as text, so no other spelling is accepted."""
        return DType(self.choice(name, tuple(DType)))

    def refuse_the_rest(self) -> None:
        for name in sorted(self._given.keys() - self._asked):
            hint = did_you_mean(name, self._asked)
            raise InputError(f"this {self._op} problem has no parameter {quote(name)}{hint}")

    def _take(self, name: str, default: object) -> object:
        self._asked.add(name)
        if name not in self._given and default is None:
            raise InputError(f"a {self._op} problem needs the parameter {name}")
        return self._given.get(name, default)

    def _wrong(self, name: str, wanted: str) -> InputError:
        return InputError(f"{name} must be {wanted}, not {quote(self._given.get(name))}")
