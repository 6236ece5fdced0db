"""Whether the vendor library is the safer choice for a problem that was not measured.

Our speed as a multiple of the library's is taken from the most similar measured problems: nearby
winners, and a table for the device that ships with the package.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache

from gemmtune.tuner.devices import lender_of
from gemmtune.tuner.kernels.base import Case
from gemmtune.tuner.ops.linear import Linear
from gemmtune.tuner.ops.linear.vendor_limits import vendor_has_kernel
from gemmtune.tuner.values import AnyProblem, Measurement, Problem

from .predictor import SHIPPED_MODELS

TABLES = SHIPPED_MODELS / "vendor_ratios.json"

_NEIGHBOURS = 8
# Added to a squared distance, so that no one neighbour decides unless it is all but the same.
_SOFTENING = 0.1
# A large lead is a bad choice of the library's for one shape, and does not carry to the next.
_MOST_LEAD = 1.15
# The ratios are of tuned configs. A guessed one is up to 3% slower, and the estimate errs too.
_MARGIN = 1.06
# An optional kernel's vote includes one made-up tie with the vendor, at a shape 20% larger, so that
# one lucky win cannot decide. This is the distance to that shape.
_TIE_DISTANCE = 0.5
_VECTOR_BYTES, _LINE_BYTES = 16, 128

Position = tuple[float, ...]
Ratios = Mapping[Position, float]


def prefers_vendor(case: Case, nearby: Sequence[Measurement], *, is_portable: bool = False) -> bool:
    """Prefer the vendor library, unless it has no kernel or measurements say that ours wins.

    The table that ships is of the portable kernel, and says nothing of any other.
    """
    if not vendor_has_kernel(case.device, Linear.of(case.problem)):
        return False
    kind, card = kind_of(case.problem), case.device
    if _has_wide_leads(Linear.of(case.problem)):
        card = lender_of(case.device) or card
    shipped = shipped_ratios(card.name, kind) if is_portable else {}
    voters = (winner for winner in nearby if winner.device in (case.device.name, card.name))
    known = {**shipped, **ratios_of(voters).get(kind, {})}
    position = position_of(case.problem)
    if not is_portable:
        known[(position[0] + _TIE_DISTANCE, *position[1:])] = 1.0
    return not is_clear_win(position, known)


def is_clear_win(position: Position, known: Ratios) -> bool:
    """Let the nearest measured problems vote, each weighted by its closeness."""
    nearest = sorted((math.dist(position, other), ratio) for other, ratio in known.items())
    leads = (
        math.log(min(ratio, _MOST_LEAD) / _MARGIN) / (distance**2 + _SOFTENING)
        for distance, ratio in nearest[:_NEIGHBOURS]
    )
    return sum(leads) > 0


def kind_of(problem: AnyProblem) -> str:
    """Name the group in which speed ratios carry over. Misaligned rows slow the library a lot."""
    layer = Linear.of(problem)
    gemm = layer.gemm
    if layer.is_plain:
        types = "16-bit" if gemm.dtype.bytes == 2 else f"{gemm.dtype} {gemm.layout}"
    else:  # the types, the scales and the epilogue
        types = problem.key.kind
    return types if _is_aligned(gemm) else f"{types} misaligned"


def position_of(asked: AnyProblem) -> Position:
    """Map a problem to a point, so that problems with similar speed ratios lie close together.

    The short side matters most, down to the smallest tile. Rows that end inside a cache line slow
    our kernel, so they lie apart.
    """
    problem = Linear.of(asked).product
    short, long = sorted((problem.m, problem.n))
    weighted = ((2, max(short, 16)), (0.5, long), (0.5, problem.k), (1, problem.total_bytes))
    fills_lines = _is_aligned(problem) and _row_alignment(problem) == _LINE_BYTES
    return (*(round(weight * math.log2(size), 2) for weight, size in weighted), 4 * fills_lines)


def ratios_of(winners: Iterable[Measurement]) -> dict[str, dict[Position, float]]:
    """Collect speed ratios by kind and position. The first winner at a position counts."""
    ratios: dict[str, dict[Position, float]] = {}
    for winner in winners:
        if (problem := winner.problem).op in Linear.ops and winner.baseline_us and winner.time_us:
            of_kind = ratios.setdefault(kind_of(problem), {})
            of_kind.setdefault(position_of(problem), winner.baseline_us / winner.time_us)
    return ratios


@lru_cache(maxsize=64)
def shipped_ratios(device: str, kind: str) -> Ratios:
    return {tuple(row[:-1]): row[-1] for row in _tables().get(device, {}).get(kind, ())}


@cache
def _tables() -> Mapping[str, Mapping[str, list[list[float]]]]:
    """Read the shipped ratios, by device and kind. A row has a position and then its ratio."""
    return dict(json.loads(TABLES.read_bytes()))


def _has_wide_leads(layer: Linear) -> bool:
    """Whether a lead holds on another card of the chip. Faster memory undoes a narrow one."""
    return layer.gemm.dtype.bytes == 4 or bool(layer.scales.block)


def _is_aligned(problem: Problem) -> bool:
    output_row = problem.n * problem.out_dtype.bytes
    return math.gcd(_row_alignment(problem), output_row) % _VECTOR_BYTES == 0


def _row_alignment(problem: Problem) -> int:
    common = math.gcd(problem.a_row_length, problem.b_row_length)
    return math.gcd(common * problem.dtype.bytes, _LINE_BYTES)
