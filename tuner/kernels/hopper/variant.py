"""The Hopper kernel's knobs, and all that its binary depends on. The rules read it too."""

from dataclasses import dataclass
from typing import NamedTuple

from gemmtune.tuner.arithmetic import ceil_div
from gemmtune.tuner.ops.linear import Linear
from gemmtune.tuner.values import Knobs, Problem

NAME = "hopper"
# One row of the widest swizzle. A K step is this long, and a staged chunk of C this wide.
SWIZZLE_BYTES = 128
# Block scales cover this many columns of B, and one K step.
SCALE_BLOCK = 128
# The widest wgmma. Half of it is the limit for one-byte types, since Triton lacks a wider one for
# int8, and a wider partial sum of FP8 products would not fit beside the accumulators. It is with
# three consumers too: ptxas refuses an instruction with more registers than the kernel starts with.
_WIDEST_MMA = 256
# For each thread of a consumer and of the producer, by the number of consumers. Together the
# warp groups take all 65,536 registers that they can, in multiples of eight.
REGISTERS = {2: (232, 40), 3: (160, 32)}
# For addresses, counters and scales. Found by compiling: with less room, ptxas spills.
SPARE_REGISTERS = 32
GROUP_THREADS = 128
_MOST_JOINED_AT_ONCE = 4
_MOST_STORED_DIRECTLY = 64 * 32


class Schedule(NamedTuple):
    """The knobs, with their defaults."""

    block_m: int = 128
    block_n: int = 128
    num_stages: int = 4
    # Warp groups that multiply. One more warp, the producer, issues the loads.
    consumers: int = 2
    # Each consumer takes whole tiles in turn, so that one stores while another multiplies.
    # Otherwise they share each tile's rows.
    ping_pong: bool = False
    # Compute the transposed product, so that M gets the finely adjustable side of wgmma.
    swap_ab: bool = False
    # Programs that share one tile's K range.
    split_k: int = 1
    # Rows of tiles that are walked together, so that their operands meet in the L2 cache.
    group_m: int = 8
    # Where each K step's sum is promoted to f32: the steps whose wgmmas may overlap each other.
    unroll: int = 1

    def knobs(self) -> Knobs:
        return Knobs(self._asdict())

    @property
    def oriented_tile(self) -> tuple[int, int]:
        """Along wgmma's own M and N."""
        return (self.block_n, self.block_m) if self.swap_ab else (self.block_m, self.block_n)

    def tile_counts(self, gemm: Problem) -> tuple[int, int]:
        return ceil_div(gemm.m, self.block_m), ceil_div(gemm.n, self.block_n)


@dataclass(frozen=True)
class Variant:
    """In the kernel's own terms, in which `swap_ab` has exchanged M with N, and A with B.

    Sizes are no part of a variant, so one binary serves many shapes.
    """

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    STAGES: int
    CONSUMERS: int
    PING_PONG: bool
    SPLITS_K: bool
    # The rows that one consumer accumulates.
    CONSUMER_M: int
    # Triton's tensors are powers of two, so BLOCK_N is made of accumulators side by side. With
    # a gate, those of the up projection follow those of the gate.
    WIDTHS: tuple[int, ...]
    # C goes through shared memory in chunks this wide, and at most one narrower one.
    CHUNK_N: int
    # Whether each K step's sum is made alone, and then added to the accumulator in f32.
    PROMOTES: bool
    UNROLL: int

    A_TRANSPOSED: bool
    B_TRANSPOSED: bool
    C_TRANSPOSED: bool
    # wgmma transposes only 16-bit operands, but it can take A from registers instead.
    A_IN_REGISTERS: bool

    SCALES: str
    BIAS: bool
    activation: str
    GATED: bool
    RESIDUAL: bool

    @classmethod
    def of(cls, layer: Linear, schedule: Schedule) -> "Variant":
        gemm, swap = layer.gemm, schedule.swap_ab
        height, width = schedule.oriented_tile
        a_transposed, b_transposed = (letter == "t" for letter in gemm.layout)
        if swap:
            a_transposed, b_transposed = not b_transposed, not a_transposed
        # Hopper sums FP8 products in about 14 bits, so its error would grow with K.
        promotes = gemm.dtype.is_float8 or layer.scales.block is not None
        is_limited = gemm.dtype.bytes == 1 or schedule.consumers > 2
        widths = _powers_of_two(width, _WIDEST_MMA // (2 if is_limited else 1))
        return cls(
            BLOCK_M=height,
            BLOCK_N=width,
            BLOCK_K=SWIZZLE_BYTES // gemm.dtype.bytes,
            STAGES=schedule.num_stages,
            CONSUMERS=schedule.consumers,
            PING_PONG=schedule.ping_pong,
            SPLITS_K=schedule.split_k > 1,
            CONSUMER_M=height if schedule.ping_pong else height // schedule.consumers,
            WIDTHS=widths * (2 if layer.gated else 1),
            CHUNK_N=SWIZZLE_BYTES // gemm.out_dtype.bytes,
            PROMOTES=promotes,
            UNROLL=schedule.unroll,
            A_TRANSPOSED=a_transposed,
            B_TRANSPOSED=b_transposed,
            C_TRANSPOSED=swap,
            A_IN_REGISTERS=a_transposed and gemm.dtype.bytes != 2,
            SCALES=layer.scales.kind.value,
            BIAS=layer.bias,
            activation=layer.activation.value,
            GATED=layer.gated,
            RESIDUAL=layer.residual,
        )

    @property
    def PARTS(self) -> int:
        return len(self.WIDTHS)

    @property
    def OUTPUT_PARTS(self) -> int:
        return self.PARTS // 2 if self.GATED else self.PARTS

    @property
    def SUMS_N(self) -> int:
        return sum(self.WIDTHS)

    @property
    def OFFSETS(self) -> tuple[int, ...]:
        """Of each accumulator's first column in the tile."""
        return tuple(sum(self.WIDTHS[: part % self.OUTPUT_PARTS]) for part in range(self.PARTS))

    @property
    def SHARERS(self) -> int:
        """The consumers that read one stage."""
        return 1 if self.PING_PONG else self.CONSUMERS

    @property
    def STAGE_BYTES(self) -> int:
        scales = 4 * self.BLOCK_M if self.SCALES == "block" else 0
        return (self.BLOCK_M + self.SUMS_N) * SWIZZLE_BYTES + scales

    @property
    def STORES_BY_TMA(self) -> bool:
        """A few elements for each thread are stored sooner than a copy can start."""
        return self.CONSUMER_M * self.BLOCK_N > _MOST_STORED_DIRECTLY

    @property
    def CHUNK_BUFFERS(self) -> int:
        """For each consumer. With two, one is filled while TMA drains the other."""
        return min(self.BLOCK_N // self.CHUNK_N, 2) * self.STORES_BY_TMA

    @property
    def TAIL_N(self) -> int:
        return self.BLOCK_N % self.CHUNK_N * self.STORES_BY_TMA

    @property
    def FREE_COLUMNS(self) -> int:
        """Of partial sums, that a consumer has registers for beside its accumulators."""
        usable = self.CONSUMER_REGISTERS - SPARE_REGISTERS
        return usable * GROUP_THREADS // self.CONSUMER_M - self.SUMS_N

    @property
    def RETIRED(self) -> tuple[int, ...]:
        """Before each product of an unrolled loop, and at its end: how many have been promoted.

        As many stay in flight as have registers.
        """
        widths, retired = self.WIDTHS * self.UNROLL, [0]
        for new in range(1, len(widths)):
            fitting = (old for old in range(new) if sum(widths[old : new + 1]) <= self.FREE_COLUMNS)
            retired.append(next(fitting, new))
        return (*retired, len(widths))

    @property
    def IS_SHORT_OF_REGISTERS(self) -> bool:
        """Whether ptxas spills if it is left to overlap the products as it likes."""
        return self.SCALES == "block" or self.WIDTHS == (128, 64, 32)

    @property
    def JOINED_AT_ONCE(self) -> int:
        return min(max(self.FREE_COLUMNS // self.SUMS_N, 1), _MOST_JOINED_AT_ONCE)

    @property
    def CONSUMER_REGISTERS(self) -> int:
        return REGISTERS[self.CONSUMERS][0]

    @property
    def PRODUCER_REGISTERS(self) -> int:
        return REGISTERS[self.CONSUMERS][1]


def _powers_of_two(total: int, largest: int) -> tuple[int, ...]:
    """The fewest that add up to `total`, the largest first."""
    whole, rest = divmod(total, largest)
    bits = reversed(range(rest.bit_length()))
    return (largest,) * whole + tuple(1 << bit for bit in bits if rest >> bit & 1)
