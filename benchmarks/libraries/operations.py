"""Each operation is a forward and a backward pass, on seeded inputs.

python -m benchmarks.libraries.operations NAME... runs each once.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pkgutil import resolve_name

import torch
from torch.nn.functional import logsigmoid, normalize

Pass = Callable[[], list[torch.Tensor]]

OPERATIONS: dict[str, Callable[..., Pass]] = {}
_MAMBA = "mamba_ssm.ops.triton"


def make(name: str, **sizes: int) -> Pass:
    torch.manual_seed(0)
    return OPERATIONS[name](**sizes)


def _operation(function: Callable[..., Pass]) -> Callable[..., Pass]:
    return OPERATIONS.setdefault(function.__name__, function)


def _randn(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=dtype) * scale


_heads = partial(_randn, 4, 2048, 8)
_tokens = partial(_randn, 4, 2048)
_f32 = partial(_randn, dtype=torch.float32)


def _unit_heads(width: int = 128) -> torch.Tensor:
    return normalize(_heads(width), dim=-1)


def _both_passes(function: str, inputs: Sequence[torch.Tensor], **options: object) -> Pass:
    """The call gives the output, and then the gradient of each floating-point input."""
    forward, gradients = resolve_name(function), []
    leaves = [tensor.requires_grad_() for tensor in inputs if tensor.is_floating_point()]

    def run() -> list[torch.Tensor]:
        output = forward(*inputs, **options)
        output = output[0] if isinstance(output, tuple) else output
        if not gradients:
            gradients.append(torch.randn_like(output))
        # Some kernels overwrite the gradient that they are given.
        return [output.detach(), *torch.autograd.grad(output, leaves, gradients[0].clone())]

    return run


@_operation
def gla(batch: int = 4, length: int = 2048) -> Pass:
    q, k, v, gate = (_randn(batch, length, 8, 128) for _ in range(4))
    return _both_passes("fla.ops.gla:chunk_gla", (q, k, v, logsigmoid(gate)))


@_operation
def gated_delta_rule() -> Pass:
    inputs = _heads(128), _heads(128), _heads(128), logsigmoid(_heads().float()), _heads().sigmoid()
    name = "fla.ops.gated_delta_rule:chunk_gated_delta_rule"
    return _both_passes(name, inputs, use_qk_l2norm_in_kernel=True)


@_operation
def kda() -> Pass:
    gate = logsigmoid(_heads(128).float())
    inputs = _unit_heads(), _unit_heads(), _heads(128), gate, _heads().sigmoid()
    return _both_passes("fla.ops.kda:chunk_kda", inputs)


@_operation
def rwkv7() -> Pass:
    r, k, v, unit = _heads(64), _heads(64), _heads(64), _unit_heads(64)
    decay = -0.6 * _heads(64).sigmoid()
    inputs = r, decay, k, v, -unit, unit * _heads(64).sigmoid()
    return _both_passes("fla.ops.rwkv7:chunk_rwkv7", inputs)


@_operation
def hgrn() -> Pass:
    return _both_passes("fla.ops.hgrn:chunk_hgrn", (_tokens(1024), logsigmoid(_tokens(1024))))


@_operation
def gated_rms_norm() -> Pass:
    inputs = _heads(128), _heads(128), _randn(128)
    return _both_passes("fla.modules.norm.fused_norm_gate:rms_norm_gated", inputs, bias=None)


@_operation
def convolution() -> Pass:
    name = "fla.modules.causal_conv1d.ops:causal_conv1d"
    return _both_passes(name, (_tokens(2048), _randn(2048, 4), _randn(2048)), activation="silu")


@_operation
def swiglu() -> Pass:
    return _both_passes("fla.modules.activations.ops:swiglu", (_tokens(5632), _tokens(5632)))


@_operation
def token_shift() -> Pass:
    return _both_passes("fla.modules.token_shift.ops:token_shift", (_tokens(2048),))


@_operation
def mamba2() -> Pass:
    step, decay = torch.nn.functional.softplus(_tokens(32) - 4), -_f32(32).exp()
    inputs = _tokens(32, 64), step, decay, _tokens(1, 128), _tokens(1, 128), _f32(32)
    return _both_passes(f"{__name__}:_mamba2", inputs)


def _mamba2(*inputs: torch.Tensor) -> torch.Tensor:
    scan = resolve_name(f"{_MAMBA}.ssd_combined:mamba_chunk_scan_combined")
    return scan(*inputs[:-1], chunk_size=256, D=inputs[-1])


@_operation
def mamba_layer_norm() -> Pass:
    inputs = _tokens(2048), _randn(2048), _randn(2048), _tokens(2048)
    return _both_passes(f"{_MAMBA}.layer_norm:layer_norm_fn", inputs)


@_operation
def mamba_swiglu() -> Pass:
    return _both_passes(f"{_MAMBA}.k_activations:swiglu", (_tokens(2 * 3000),))


@_operation
def moe() -> Pass:
    tokens, experts, hidden, inner, top_k = 4096, 32, 2048, 768, 4
    weights, chosen = _f32(tokens, experts).softmax(-1).topk(top_k)
    up = _randn(experts, 2 * inner, hidden, scale=0.02)
    down = _randn(experts, hidden, inner, scale=0.02)
    inputs = _randn(tokens, hidden), up, down, chosen.int(), weights.bfloat16()
    return _both_passes("liger_kernel.ops.fused_moe:LigerFusedMoEFunction.apply", inputs)


@_operation
def mlp() -> Pass:
    hidden, inner = 2048, 5632
    gate, up = (_randn(inner, hidden, scale=0.02) for _ in range(2))
    inputs = _randn(2, 2048, hidden), gate, up, _randn(hidden, inner, scale=0.02)
    return _both_passes("liger_kernel.ops.mlp:LigerMLPFunction.apply", inputs)


@_operation
def dyt() -> Pass:
    inputs = _tokens(3000), _f32(1).abs(), _randn(3000), _randn(3000)
    return _both_passes("liger_kernel.ops.dyt:LigerDyTFunction.apply", inputs)


@_operation
def rwkv6() -> Pass:
    inputs = _heads(64), _heads(64), _heads(64), logsigmoid(_heads(64)), _randn(8, 64)
    return _both_passes("fla.ops.rwkv6:chunk_rwkv6", inputs)


@_operation
def gsa() -> Pass:
    inputs = _heads(64), _heads(64), _heads(64), _heads(64), logsigmoid(_heads(64))
    return _both_passes("fla.ops.gsa:chunk_gsa", inputs)


@_operation
def delta_rule() -> Pass:
    inputs = _unit_heads(), _unit_heads(), _heads(128), _heads().sigmoid()
    return _both_passes("fla.ops.delta_rule:chunk_delta_rule", inputs)


@_operation
def gdn2() -> Pass:
    gates = logsigmoid(_heads(128).float()), _heads(128).sigmoid(), _heads(128).sigmoid()
    inputs = _unit_heads(), _unit_heads(), _heads(128), *gates
    return _both_passes("fla.ops.gdn2:chunk_gdn2", inputs)


@_operation
def group_norm() -> Pass:
    inputs = _tokens(2048), _randn(2048), _randn(2048)
    return _both_passes("fla.modules.norm.layernorm:group_norm", inputs, num_groups=4)


@_operation
def recurrent_hgrn() -> Pass:
    inputs = _tokens(1024), logsigmoid(_tokens(1024))
    return _both_passes("fla.ops.hgrn:fused_recurrent_hgrn", inputs)


# The operations below were chosen after the trial's code was fixed.


@_operation
def parallel_simple_gla() -> Pass:
    inputs = _heads(64), _heads(64), _heads(64), logsigmoid(_heads().float())
    return _both_passes("fla.ops.simple_gla:parallel_simple_gla", inputs)


@_operation
def linear_attention() -> Pass:
    inputs = _heads(64), _heads(64), _heads(64)
    return _both_passes("fla.ops.linear_attn:fused_chunk_linear_attn", inputs, normalize=False)


@_operation
def recurrent_rwkv6() -> Pass:
    inputs = _heads(64), _heads(64), _heads(64), logsigmoid(_heads(64)), _randn(8, 64)
    return _both_passes("fla.ops.rwkv6:fused_recurrent_rwkv6", inputs)


@_operation
def l2_norm() -> Pass:
    return _both_passes("fla.modules.norm.l2norm:l2norm", (_heads(96),))


@_operation
def rotary() -> Pass:
    angles, name = _randn(2048, 64), "fla.modules.rotary.ops:rotary_embedding"
    return _both_passes(name, (_heads(128),), cos=angles.cos(), sin=angles.sin())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(name)()
