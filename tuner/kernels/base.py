"""What a kernel family tells search, selection and the store. None of it needs Triton."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmtune.tuner.errors import InputError, UnsupportedProblemError, quote
from gemmtune.tuner.ranking import Ranking
from gemmtune.tuner.space import Rules, Space, XlaRelease
from gemmtune.tuner.space.base import Explanation
from gemmtune.tuner.space.xla import LATEST_XLA
from gemmtune.tuner.values import (
    AnyConfig,
    AnyProblem,
    Device,
    Measurement,
    Rejection,
    TritonVersion,
)
from gemmtune.tuner.values.launch import Kernel, Tunable

from .source import reachable_source_hash


class Case(NamedTuple):
    """One problem on one device, under one compiler."""

    device: Device
    problem: Any
    triton: TritonVersion


@dataclass(frozen=True)
class SpaceOptions:
    rules: Rules = Rules.NATIVE
    xla: XlaRelease | None = None
    # Keep what is merely unlikely to win. This enlarges XLA's space, and the native one that
    # `Family.space` lists, but not the native one that a search times.
    exhaustive: bool = False
    # The values to try for each knob, for a kernel that declares its own.
    knobs: Mapping[str, Sequence[Any]] | None = None

    @classmethod
    def parse(cls, rules: str | None, xla: str | None, exhaustive: bool = False) -> "SpaceOptions":
        release = XlaRelease.parse_if_given(xla)
        return cls(Rules.parse_if_given(rules, release) or Rules.NATIVE, release, exhaustive)

    @property
    def release(self) -> XlaRelease | None:
        """The release of XLA whose rules hold, or None under the native ones."""
        return self.xla or LATEST_XLA if self.rules is Rules.XLA else None

    def require_native_rules(self, subject: str) -> None:
        if self.rules is not Rules.NATIVE:
            raise InputError(f"XLA's rules say nothing of {subject}")


class Neighbourhood:
    """How a guided search moves between configs. By default it changes one knob at a time."""

    # The limit for one batch. A model errs alike on all of a tile's configs, so tiles must vary.
    binaries_per_tile = 2

    def binary_of(self, config: AnyConfig) -> Hashable:
        """Return a key for the config's binary. Configs with equal keys cost one compile."""
        return config.binary_family

    def tile_of(self, config: Any) -> Hashable:
        """Return a key for configs on which a cost model errs alike. A batch takes few of each."""
        return config  # type: ignore[no-any-return]

    def are_neighbours(self, one: Any, other: Any) -> bool:
        ours, theirs = one.to_json(), other.to_json()
        return bool(sum(value != theirs.get(name) for name, value in ours.items()) == 1)

    def always_tried_beside(self, leader: Any) -> Iterable[Any]:
        """List configs to time beside a leader whatever their estimates, if the space has them."""
        return ()


@dataclass(frozen=True)
class Candidates:
    """What a search may time."""

    ranking: Ranking[Any]
    neighbourhood: Neighbourhood
    # What hints are matched against. None if the kernel's knobs are not those of a hint file.
    hint_space: Space | None = None


@dataclass(frozen=True)
class Guess:
    """A config for a problem that was not measured."""

    config: AnyConfig
    basis: str = ""
    # The nearby problem's winner, if the config is taken from one.
    nearest: Measurement | None = None
    # Whether the vendor library is the safer choice for the problem.
    prefer_vendor: bool = False


class Family:
    """Base class of kernel families. The defaults suit a kernel that has results but no source."""

    # The names of the family's built-in kernels.
    kernels: tuple[str, ...] = ()

    def owns(self, kernel: str, problem: AnyProblem | None) -> bool:
        """Whether the kernel is of this family. `problem` is None for a name given to `tune`."""
        return kernel in self.kernels

    def current_hash(self, kernel: str) -> str | None:
        """Return the source hash, or None if only the kernel's own program has its source."""
        return None

    def contends(self, case: Case) -> bool:
        """Whether a built-in kernel could win on the problem, so that `tune` races it."""
        return True

    def binary_of(self, config: AnyConfig) -> Hashable:
        """Return a key for the config's binary. A wrong result bars all configs with that key."""
        return config.binary_family

    def objections(self, case: Case, config: AnyConfig) -> list[Rejection]:
        """List the reasons why a config is illegal, even though a record says that it ran."""
        return []

    def explain(self, case: Case, config: AnyConfig, options: SpaceOptions) -> Explanation:
        """Why a config is illegal or pruned, as far as the family knows."""
        return Explanation(config, tuple(self.objections(case, config)))

    def space(self, case: Case, options: SpaceOptions) -> Sequence[AnyConfig]:
        """The configs that are worth timing, or with `exhaustive` all that could be."""
        return self.candidates(case, options).ranking.configs

    def candidates(self, case: Case, options: SpaceOptions) -> Candidates:
        raise _only_measured(case)

    def guess(
        self, case: Case, nearby: Sequence[Measurement], is_barred: Callable[[AnyConfig], bool]
    ) -> Guess:
        """Choose a config for a problem that was not measured.

        `nearby` has the winners of nearby problems, the most trusted first. None of them is barred.
        """
        raise _only_measured(case)

    def load(self, kernel: str) -> Kernel | Tunable:
        """Import the device code, and Triton with it."""
        raise InputError(f"a kernel is named as module:name, not {quote(kernel)}")

    def hash_of(self, kernel: Kernel | Tunable) -> str:
        roots = (kernel.run,) if isinstance(kernel, Tunable) else (kernel.function, kernel.plan)
        return self.current_hash(kernel.name) or reachable_source_hash(*roots)


def _only_measured(case: Case) -> UnsupportedProblemError:
    return UnsupportedProblemError(
        f"{case.problem} has no measurement on {case.device.name}, and gemmtune has no rules or "
        "model for its kernel"
    )
