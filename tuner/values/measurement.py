"""What happened when one config was tried on one problem."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import NamedTuple

from .knobs import AnyConfig
from .problem import AnyProblem
from .toolchain import Toolchain


class Status(StrEnum):
    OK = "ok"
    WRONG_RESULT = "wrong_result"
    DIFFERS = "differs"  # lost a vote among configs, with nothing proved
    CRASHED = "crashed"  # faulted on the GPU, or took its process down
    RUN_TIMEOUT = "run_timeout"
    COMPILE_ERROR = "compile_error"
    COMPILE_TIMEOUT = "compile_timeout"
    OUT_OF_RESOURCES = "out_of_resources"  # compiled, but too large to load
    SPILLED = "spilled"  # compiled, and was not run because it spills registers

    @property
    def is_unsafe(self) -> bool:
        """Whether the config must not be served. `results.bans` says for which problems."""
        return self in (Status.WRONG_RESULT, Status.DIFFERS, Status.CRASHED)


class Stage(StrEnum):
    """How carefully a time was taken. Times of different stages do not compare."""

    SCREENED = "screened"  # one run, which showed the config to be hopeless
    TIMED = "timed"  # a few replays of a graph
    FINAL = "final"  # interleaved with the other finalists and the vendor library


class Tag(StrEnum):
    """How a measurement came to be taken."""

    # The user asked to try a failure again. If it passes now, the failure no longer bars it.
    RETRY = "retry"
    # The config is not in the kernel's own list. `gemmtune run --widen` proposed it.
    WIDENED = "widened"
    # The kernel has no autotuner. The knobs are the options that differ from its launch's own.
    LAUNCH = "launch"
    # It was replayed from a recording, into a scratch store. No other store takes it.
    REPLAYED = "replayed"


# The operation of every problem that `gemmtune run` meets in a program.
PROGRAM_OP = "autotune"
# Begins a final's warning that its results are not known to be right.
UNCHECKED = "not checked: "
BLANK = "it has only been given blank data"


class ProgramCall(NamedTuple):
    """The program's call that a config was tried on. A key leaves most of a call out."""

    # Of the shapes, strides and scalar arguments. Equal digests mean the same arguments.
    digest: str
    # For each argument, a tensor's elements or a length, and 0 for anything else.
    sizes: tuple[int, ...]
    # A rejected config's grid. The fault may have been the grid's, and the caller may mend it.
    grid: tuple[int, ...] = ()
    # On a final: how long its key took to tune, which every later hit saves.
    seconds: float = 0.0
    # For a kernel with no autotuner: the file and line of its launch, and its part of the time
    # that the program's Triton kernels took on the GPU.
    site: str = ""
    share: float = 0.0


@dataclass(frozen=True, slots=True)
class Measurement:
    """A failure has a status and no time."""

    device: str
    problem: AnyProblem
    toolchain: Toolchain
    config: AnyConfig
    status: Status
    measured_at: str  # UTC, like 2026-12-25T11:14:43Z
    stage: Stage = Stage.TIMED
    time_us: float | None = None
    # The vendor library, timed in the same rounds; finalists only.
    baseline_us: float | None = None
    # The uncertainty of `time_us`, as a fraction of it.
    noise: float | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    # A failure's cause.
    detail: str = ""
    # Reasons to doubt the time, such as another process on the GPU.
    warnings: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()
    call: ProgramCall | None = None
    # The device's description, carried along where the catalogue does not list the device.
    description: str = field(default="", compare=False, repr=False)


def timestamp(moment: datetime | None = None) -> str:
    """The form of `measured_at`, which sorts as text. It defaults to now."""
    return (moment or datetime.now(UTC)).strftime("%Y-%m-%dT%H:%M:%SZ")


def by_problem(
    measurements: Iterable[Measurement],
) -> dict[tuple[str, Toolchain, AnyProblem], list[Measurement]]:
    """Group the measurements that have the same device, toolchain and problem."""
    groups = defaultdict(list)
    for record in measurements:
        groups[record.device, record.toolchain, record.problem].append(record)
    return dict(groups)


@dataclass(frozen=True)
class Build:
    """What the compiler made of a config."""

    status: Status = Status.OK
    detail: str = ""
    registers: int | None = None
    shared_bytes: int | None = None
    spills: bool = False
    # The first matrix instruction in the assembly, or "fma".
    instruction: str = ""
