"""The inputs of a mixture-of-experts layer, and its right result."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from gemmtune.tuner.ops import quantising
from gemmtune.tuner.ops.scales import Scales, Scaling
from gemmtune.tuner.ops.torch_types import TORCH_TYPES
from gemmtune.tuner.values import AnyProblem, DType

from .layer import MoeLayer

# An engine rounds the values between the products. In one byte, each is off by up to 6%, and an
# integer by more.
_TOLERANCE, _QUANTISED_TOLERANCE = 0.06, 0.25
_TOKENS_THAT_DOUBLE_IT = 4096


class Weight(NamedTuple):
    """One product's weight, laid out as the engines hold it."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class Weights:
    """Each tensor's first dimension is the expert. The gate's rows come before the up weight's."""

    up: Weight
    down: Weight


@dataclass(frozen=True)
class MoeInputs:
    layer: MoeLayer
    x: torch.Tensor
    weights: Weights
    # For each token and choice: its weight, its expert among all GPUs', and its expert here or -1.
    router_weights: torch.Tensor
    global_experts: torch.Tensor
    local_experts: torch.Tensor
    # For each expert of all the GPUs, its place here or -1.
    expert_map: torch.Tensor


# The weights take gigabytes, so all token counts and seeds of a layer share one copy.
_weights: WeakValueDictionary[tuple[MoeLayer, torch.device], Weights] = WeakValueDictionary()


def make_inputs(problem: AnyProblem, where: torch.device, seed: int) -> MoeInputs:
    layer = MoeLayer.of(problem)
    routed, shared = layer.global_experts - layer.shared_experts, layer.shared_experts
    ranks = torch.arange(routed, device=where)
    chances = ((ranks + 1.0) ** -layer.skew).expand(layer.m, -1)
    always = torch.arange(routed, routed + shared, device=where)
    chosen = torch.cat([chances.multinomial(layer.top_k - shared), always.expand(layer.m, -1)], 1)
    # Experts are assigned round-robin, so that every GPU holds the same mix of popular experts.
    here = torch.where(ranks % layer.ep == 0, ranks // layer.ep, -1)
    expert_map = torch.cat([here, always - routed + layer.experts - shared]).int()
    router_weights = torch.rand(layer.m, layer.top_k, device=where).softmax(-1)
    x = _tokens(layer, where)
    weights = _weights_of(replace(layer, m=1, down_only=False, block_m=0), where)
    return MoeInputs(
        layer, x, weights, router_weights, chosen.int(), expert_map[chosen], expert_map
    )


def reference(inputs: MoeInputs) -> torch.Tensor:
    layer, weights = inputs.layer, inputs.weights
    result = torch.zeros_like(inputs.x, dtype=torch.float32)
    for expert in (expert for expert in inputs.local_experts.unique().tolist() if expert >= 0):
        tokens, choices = torch.where(inputs.local_experts == expert)
        inner = inputs.x[tokens].float() @ _dequantised(layer, weights.up, expert).T
        if layer.gated:
            gate, up = inner.chunk(2, 1)
            inner = torch.nn.functional.silu(gate) * up
        else:
            inner = inner.relu().square()
        output = inner @ _dequantised(layer, weights.down, expert).T
        result.index_add_(0, tokens, output * inputs.router_weights[tokens, choices, None])
    return result


def tolerance(problem: AnyProblem) -> float:
    """The worst of many tokens is further off than the worst of a few."""
    if (layer := MoeLayer.of(problem)).dtype.bytes > 1:
        return _TOLERANCE
    return _QUANTISED_TOLERANCE * (1 + math.log(layer.m, _TOKENS_THAT_DOUBLE_IT))


def _tokens(layer: MoeLayer, where: torch.device) -> torch.Tensor:
    """The engine quantises the tokens itself. These get power-of-two scales, and lose nothing."""
    out_dtype = TORCH_TYPES[layer.out_dtype]
    if layer.scales.kind is Scaling.NONE:
        return torch.randn(layer.m, layer.hidden, device=where).to(out_dtype)
    x = quantising.random_values((layer.m, layer.hidden), layer.dtype, where).float()
    block_k = quantising.block_of(layer.scales, 1, layer.hidden)[1]
    x[:, ::block_k] = quantising.largest_value(layer.dtype)
    return (x * 2.0 ** -round(math.log2(quantising.deviation(layer.dtype)))).to(out_dtype)


def _weights_of(layer: MoeLayer, where: torch.device) -> Weights:
    if (weights := _weights.get((layer, where))) is None:
        up, down = (_stacked(layer, n, k, where) for n, k in layer.products)
        weights = _weights[layer, where] = Weights(up, down)
    return weights


def _stacked(layer: MoeLayer, n: int, k: int, where: torch.device) -> Weight:
    """Draws one expert at a time, so that no f32 copy of them all is ever held."""
    stacks: list[torch.Tensor] = []
    for expert in range(layer.experts):
        parts = [part for part in _random_weight(layer, n, k, where) if part is not None]
        stacks = stacks or [part.new_empty(layer.experts, *part.shape) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[expert] = part
    return Weight(*stacks)


def _random_weight(layer: MoeLayer, n: int, k: int, where: torch.device) -> Weight:
    if not layer.weight_bits:
        return Weight(*quantising.random_weight(n, k, layer.dtype, layer.scales, where))
    if not layer.group:
        values, scales = quantising.random_weight(n, k, DType.I8, Scales(Scaling.CHANNEL), where)
        return Weight(values, None if scales is None else scales.flatten())
    # Grouped weights are unsigned. Without zero points, the middle of their range stands for 0.
    levels, groups = 2**layer.weight_bits, (n, k // layer.group)
    values = torch.randint(1, levels, (n, k), dtype=torch.uint8, device=where)
    scales = quantising.random_scales(groups, (12 / k) ** 0.5 / levels, where)
    zeros = torch.randint(levels // 2 - 2, levels // 2 + 3, groups, dtype=torch.uint8, device=where)
    if layer.weight_bits == 4:  # two share a byte: values along K, and zero points along N
        values, zeros = values[:, ::2] | values[:, 1::2] << 4, zeros[::2] | zeros[1::2] << 4
    return Weight(values, scales.to(TORCH_TYPES[layer.dtype]), zeros if layer.zero_points else None)


def _dequantised(layer: MoeLayer, weight: Weight, expert: int) -> torch.Tensor:
    values = weight.values[expert]
    if weight.scales is None:
        return values.float()
    scales = weight.scales[expert].float()
    if not layer.weight_bits:
        return quantising.dequantised(
            values, scales, quantising.block_of(layer.scales, *values.shape)
        )
    if not layer.group:
        return values * scales[:, None]

    def unpacked(packed: torch.Tensor, axis: int) -> torch.Tensor:
        halves = (packed & 15, packed >> 4) if layer.weight_bits == 4 else (packed,)
        return torch.stack(halves, axis + 1).flatten(axis, axis + 1).float()

    zeros = torch.full_like(scales, 2 ** (layer.weight_bits - 1))
    if weight.zero_points is not None:
        zeros = unpacked(weight.zero_points[expert], 0)
    groups = unpacked(values, 1).view(len(values), -1, layer.group)
    return ((groups - zeros[..., None]) * scales[..., None]).flatten(1)
