"""Turns a problem and a config into a launch of the Hopper kernel."""

import math
from dataclasses import dataclass
from typing import Any

from triton.experimental.gluon import language as gl

from gemmtune.tuner.arithmetic import ceil_div
from gemmtune.tuner.kernels.hopper.variant import NAME, SWIZZLE_BYTES, Schedule, Variant
from gemmtune.tuner.ops.linear import Linear, tensors_of
from gemmtune.tuner.values import AnyProblem, Device, DType, Knobs
from gemmtune.tuner.values.launch import Descriptor, Kernel, Launch, Role, Tensor

from .gemm import hopper_gemm

_B_DESCRIPTORS = 3
_SWIZZLED_ROWS = 8


@dataclass(frozen=True)
class _Constants:
    """Gives a variant's fields as constexprs, which is what Triton unrolls loops by."""

    variant: Variant

    def __getattr__(self, name: str) -> Any:
        if name == "variant":  # it is missing only while a copy is being made
            raise AttributeError(name)
        value = getattr(self.variant, name)
        if isinstance(value, tuple):
            return gl.tuple([gl.constexpr(item) for item in value])
        return gl.constexpr(value)

    def __repr__(self) -> str:
        """Triton keys its cache by this, so it has the derived values too."""
        derived = (name for name, value in vars(Variant).items() if isinstance(value, property))
        return f"{self.variant}{[getattr(self.variant, name) for name in derived]}"


def plan(device: Device, problem: AnyProblem, config: Knobs) -> Launch:
    layer, schedule = Linear.of(problem), Schedule(**config)
    spec, gemm, tensors = Variant.of(layer, schedule), layer.gemm, tensors_of(layer)
    (a, b), (m, n) = ("ba", (gemm.n, gemm.m)) if schedule.swap_ab else ("ab", (gemm.m, gemm.n))
    a_scales = tensors.get(f"{a}_scales")
    widths = dict(enumerate(spec.WIDTHS[: spec.OUTPUT_PARTS]))
    m_tiles, n_tiles = schedule.tile_counts(gemm)
    tiles, steps = m_tiles * n_tiles, ceil_div(gemm.k, spec.BLOCK_K)
    partials = arrivals = None
    if spec.SPLITS_K:
        slots, dtype = tiles * spec.SHARERS, DType.F32 if spec.PROMOTES else gemm.dtype.accumulator
        shape = (slots, schedule.split_k, spec.CONSUMER_M, spec.SUMS_N)
        partials = Tensor("partials", dtype, shape, Role.SCRATCH)
        arrivals = Tensor("arrivals", DType.I32, (slots,), Role.ZEROS)
    arguments: dict[str, Any] = {
        "a": _descriptor(tensors[a], spec.CONSUMER_M, spec.BLOCK_K, spec.A_TRANSPOSED),
        **{
            f"b{part}": _descriptor(tensors[b], spec.BLOCK_K, widths.get(part), spec.B_TRANSPOSED)
            for part in range(_B_DESCRIPTORS)
        },
        "c": _descriptor(tensors["c"], spec.CONSUMER_M, spec.CHUNK_N, spec.C_TRANSPOSED)
        if spec.STORES_BY_TMA
        else tensors["c"],
        "c_tail": _descriptor(tensors["c"], spec.CONSUMER_M, spec.TAIL_N, spec.C_TRANSPOSED),
        "a_scales": _descriptor(a_scales, 1, spec.CONSUMER_M)
        if a_scales and layer.scales.block
        else a_scales,
        "b_scales": tensors.get(f"{b}_scales"),
        "bias": tensors.get("bias"),
        "residual": tensors.get("residual"),
        "partials": partials,
        "arrivals": arrivals,
        "M": m,
        "N": n,
        "steps": spec.UNROLL * ceil_div(steps, spec.UNROLL * schedule.split_k),
        "scale_steps": steps,
        "group": min(schedule.group_m, m_tiles),
        "splits": schedule.split_k,
        "META": _Constants(spec),
    }
    # Every warp group starts with an equal share of the registers, and setmaxnreg then moves them.
    registers = spec.CONSUMERS * spec.CONSUMER_REGISTERS + spec.PRODUCER_REGISTERS
    options = {"num_warps": 4, "maxnreg": registers // (spec.CONSUMERS + 1), "launch_pdl": True}
    # No more programs than the last wave needs, so that fewer compete for the L2 cache.
    units = tiles * schedule.split_k
    return Launch((ceil_div(units, ceil_div(units, device.core_count)),), arguments, options)


def _descriptor(
    tensor: Tensor, height: int, width: int | None, transposed: bool = False
) -> Descriptor | None:
    """With the widest swizzle that the block allows, which avoids bank conflicts."""
    if not width:
        return None
    block = (width, height) if transposed else (height, width)
    swizzle = math.gcd(block[1] * tensor.dtype.bytes, SWIZZLE_BYTES)
    layout = gl.NVMMASharedLayout(
        swizzle if block[0] >= _SWIZZLED_ROWS else 0, tensor.dtype.bits, rank=2
    )
    return Descriptor(tensor, block, layout)


GEMM = Kernel(NAME, hopper_gemm, plan)
