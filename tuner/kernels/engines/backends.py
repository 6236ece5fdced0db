"""The kernel that an engine picks for a layer by default. Only its Triton kernel reads a table.

The rules are for a server with the engine's usual dependencies, no flag beyond tensor and expert
parallelism, and aiter off. `benchmarks/engines/selection.py` checks them against the engines' code.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from gemmtune.tuner.ops.moe import MoeLayer
from gemmtune.tuner.ops.scaled import ScaledProduct
from gemmtune.tuner.ops.scales import Scaling
from gemmtune.tuner.values import Device, DType

from .kernels import Engine, Shape

COMPRESSED = "compressed-tensors"

# The major compute capability.
_HOPPER, _BLACKWELL, _SMALL_BLACKWELL = 9, 10, 12
_RECENT = (_HOPPER, _BLACKWELL, _SMALL_BLACKWELL)
_ADA = 89
_SQUARE_BLOCK = (128, 128)
# vLLM keeps DeepGEMM from these families on Blackwell.
_WITHOUT_DEEPGEMM = ("qwen3_5", "qwen3_5_moe")
_DEEPSEEK = {"deepseek_v3", "deepseek_v32", "kimi_k2", "glm_moe_dsa", "glm5_next"}
_QWEN = {"qwen3_moe", "qwen3_vl_moe", "qwen3_next", "qwen3_5_moe", "qwen4_exp"}
# The families that SGLang gives to FlashInfer on a B200, by their checkpoint's quantisation method.
_FLASHINFER_IN_SGLANG = {
    "": {*_DEEPSEEK, *_QWEN, "glm4_moe", "cohere2_moe"},
    "fp8": {*_DEEPSEEK, *_QWEN, "mimo_v2_flash"},
    "modelopt": _DEEPSEEK,
}


class Backend(NamedTuple):
    kernel: str
    # What makes the engine run its Triton kernel instead. None if it does already, or cannot.
    flag: str | None = None

    @property
    def reads_table(self) -> bool:
        return self == TRITON


TRITON = Backend("Triton")


@dataclass(frozen=True)
class Checkpoint:
    """What an engine's choice depends on, beyond the layer's own sizes and types."""

    family: str = ""
    # The config's `quant_method`. It is empty if the layer is not quantised.
    method: str = ""
    # Whether the checkpoint holds the activations' scales.
    is_static: bool = False
    # By Hugging Face's name.
    activation: str = "silu"
    # The size of its groups of integer weights, before any is halved to suit tensor parallelism.
    group: int = 0


def default_backend(
    engine: Engine, shape: Shape, device: Device, checkpoint: Checkpoint
) -> Backend:
    if isinstance(shape, ScaledProduct):
        choose = _vllm_dense if engine is Engine.VLLM else _sglang_dense
        return choose(shape, device.capability, checkpoint) if device.capability else TRITON
    if not isinstance(shape, MoeLayer):
        return TRITON
    if engine is Engine.SGLANG:
        return _sglang_moe(shape, device.capability, checkpoint)
    if shape.weight_bits:
        return _vllm_integer_moe(shape, device, checkpoint)
    return _vllm_moe(shape, device.capability, checkpoint) if device.capability else TRITON


def possible_backends(engine: Engine, shape: Shape, device: Device) -> list[Backend]:
    """For a layer whose model is not known, as in a results file."""
    methods, families = [""], ["", "deepseek_v3"]
    if shape.dtype.is_float8:
        methods = ["fp8", COMPRESSED]
    if isinstance(shape, MoeLayer):
        methods = [COMPRESSED, "awq"] if shape.group else methods
        families = families if shape.gated else ["nemotron_h"]
    checkpoints = (Checkpoint(*facts) for facts in product(families, methods, (False, True)))
    return list(dict.fromkeys(default_backend(engine, shape, device, own) for own in checkpoints))


def _vllm_moe(layer: MoeLayer, capability: int, checkpoint: Checkpoint) -> Backend:
    generation, activation = capability // 10, checkpoint.activation
    is_usual = activation in ("silu", "relu2")
    suits_flashinfer = generation in _RECENT and (is_usual or activation == "gelu_pytorch_tanh")
    kernel = None
    if layer.dtype.is_float8 and capability < _ADA:
        return Backend("Marlin")
    if layer.scales.block == _SQUARE_BLOCK:
        if (generation == _HOPPER and layer.ep > 1 and suits_flashinfer) or (
            generation == _BLACKWELL and is_usual
        ):
            kernel = "FlashInfer"
        elif generation == _SMALL_BLACKWELL and is_usual:
            kernel = None if checkpoint.family in _WITHOUT_DEEPGEMM else "DeepGEMM"
    elif layer.scales.kind is Scaling.NONE:
        kernel = "FlashInfer" if suits_flashinfer else None
    elif layer.scales.kind is Scaling.TENSOR and checkpoint.is_static and suits_flashinfer:
        kernel = "FlashInfer"
    elif layer.dtype.is_float8 and not layer.scales.block and checkpoint.method == COMPRESSED:
        suits_cutlass = layer.gated and activation != "swigluoai"
        kernel = "CUTLASS" if generation in (_HOPPER, _BLACKWELL) and suits_cutlass else None
    return Backend(kernel, "--moe-backend triton") if kernel else TRITON


def _vllm_integer_moe(layer: MoeLayer, device: Device, checkpoint: Checkpoint) -> Backend:
    is_compressed, flag = checkpoint.method == COMPRESSED, "--moe-backend triton"
    is_plain_int4 = is_compressed and layer.weight_bits == 4 and not layer.zero_points
    if not layer.group:  # only `--quantization experts_int8` makes such weights
        return TRITON
    if not device.capability:
        has_own = is_plain_int4 and device.arch.startswith(("gfx1100", "gfx115"))
        return Backend("HIP", flag) if has_own else TRITON
    if device.capability // 10 == _HOPPER and not (is_compressed and layer.zero_points):
        kernel = "Humming"
    elif _suits_marlin(layer, checkpoint):
        kernel = "Marlin"
    else:
        return TRITON
    return Backend(kernel, flag if is_compressed else f"--quantization moe_wna16 {flag}")


def _vllm_dense(dense: ScaledProduct, capability: int, checkpoint: Checkpoint) -> Backend:
    generation = capability // 10
    kernel = "Humming" if generation == _HOPPER else "Marlin"
    if generation in _RECENT and dense.scales.block == _SQUARE_BLOCK:
        is_allowed = generation == _HOPPER or checkpoint.family not in _WITHOUT_DEEPGEMM
        if is_allowed and _suits_deepgemm(dense):
            kernel = "DeepGEMM"
        elif generation == _BLACKWELL and dense.out_dtype is DType.BF16:
            kernel = "FlashInfer"
        elif generation != _SMALL_BLACKWELL or dense.n % 128 == 0:
            kernel = "CUTLASS"
    return Backend(kernel, "--linear-backend triton" if capability >= _ADA else None)


def _sglang_moe(layer: MoeLayer, capability: int, checkpoint: Checkpoint) -> Backend:
    flag, method = "--moe-runner-backend triton", checkpoint.method
    is_blackwell = capability // 10 == _BLACKWELL
    if layer.group and method != COMPRESSED:
        suits_marlin = _suits_marlin(layer, checkpoint) and layer.n % 64 == 0
        if capability and method == "awq" and not suits_marlin:
            return TRITON
        return Backend(
            "Marlin" if capability else f"its {method} kernel", "--quantization moe_wna16"
        )
    if layer.group and capability:
        group = checkpoint.group or layer.group
        if layer.weight_bits != 4 or layer.zero_points or group not in (32, 128):
            return Backend("Marlin")
        if not is_blackwell:
            return Backend("Marlin", flag)
        takes_flashinfer = checkpoint.family in _DEEPSEEK and group == 32
    elif checkpoint.family == "nemotron_h":
        takes_flashinfer = capability >= _ADA and method in ("", "modelopt")
    else:
        families = _FLASHINFER_IN_SGLANG.get(method, ())
        takes_flashinfer = is_blackwell and checkpoint.family in families
    return Backend("FlashInfer", flag) if takes_flashinfer else TRITON


def _sglang_dense(dense: ScaledProduct, capability: int, checkpoint: Checkpoint) -> Backend:
    """Each of its other kernels falls back to Triton for a shape that it cannot take."""
    generation, block, flag = capability // 10, dense.scales.block, "--fp8-gemm-backend triton"
    if block == (32, 32) and generation == _HOPPER and dense.out_dtype is DType.BF16:
        return Backend("DeepGEMM", flag) if dense.n % 8 == dense.k % 32 == 0 else TRITON
    if block == _SQUARE_BLOCK and generation in (_HOPPER, _BLACKWELL) and _suits_deepgemm(dense):
        return Backend("DeepGEMM", flag)
    suits_cutlass = block == _SQUARE_BLOCK and dense.n % 128 == dense.k % 128 == 0
    return Backend("CUTLASS", flag) if generation == _SMALL_BLACKWELL and suits_cutlass else TRITON


def _suits_marlin(layer: MoeLayer, checkpoint: Checkpoint) -> bool:
    is_whole = checkpoint.group in (0, layer.group)
    return is_whole and layer.hidden % 128 == 0 and layer.group in (32, 64, 128)


def _suits_deepgemm(dense: ScaledProduct) -> bool:
    return dense.out_dtype is DType.BF16 and dense.n % 64 == dense.k % 128 == 0
