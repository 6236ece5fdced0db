"""Reads a model's layers from its `config.json` and the files beside it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gemmtune.tuner.errors import InputError, MissingExtraError, quote, require
from gemmtune.tuner.values import DType
from gemmtune.tuner.workloads.documents import parse_json, text_of
from gemmtune.tuner.workloads.options import Fusion
from gemmtune.tuner.workloads.workload import Skipped

from .formulas import MODEL_TYPES, MissingSize, by_formula
from .fusing import layers_of
from .layers import Model
from .modules import TOP_K_KEYS, Architecture
from .quantisation import method_of, scheme_of

_WRAPPERS = ("text_config", "llm_config", "language_config", "thinker_config")
_OTHER_TOWERS = ("vision_config", "audio_config", "talker_config")
# NVIDIA's Model Optimizer, AutoGPTQ and AutoAWQ write these files.
_SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
# Latent experts work in a narrower space than the rest of the model.
_EXPERT_INPUTS = ("routed_expert_hidden_size", "moe_latent_size", "hidden_size")
_WIDTHS = {"hidden_size", "d_model", "n_embd", "n_embed", "dim", "embed_dim", "hidden_dim"}

_NORMED = ("gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "olmo2", "olmo3", "glm4")
# A test runs most of these, and sees what follows its projections.
KNOWN_TYPES = (
    *MODEL_TYPES,
    *("qwen3_next", "qwen3_5_text", "glm4_moe", "minimax_m2", "nemotron_h", "llama4_text"),
)


def is_model_config(document: object) -> bool:
    keys = {"model_type", "architectures", *_WRAPPERS}
    return isinstance(document, Mapping) and not keys.isdisjoint(document)


def read_model(path: Path, fusion: Fusion = Fusion.FUSED) -> Model:
    """`path` is a `config.json`, or the folder that holds it."""
    path = path / "config.json" if path.is_dir() else path
    if not is_model_config(document := parse_json(text_of(path), str(path))):
        raise InputError(f"{path} is not a model's config: it has no model_type")
    return model_of(document, path, fusion)


def model_of(document: Mapping[str, Any], path: Path, fusion: Fusion) -> Model:
    nested = [document]
    while inner := next(_objects(nested[-1], _WRAPPERS), None):
        nested.append(inner)
    # A wrapper's types hold unless the language model has its own.
    settings = {key: value for config in nested for key, value in config.items() if value}
    side_file, notes = _side_file(path)
    quantisation = next(_objects(settings, ("quantization_config", "compression_config")), {})
    if side_file:
        notes.append(f"{side_file} is read for the quantisation")
        quantisation = {**_side_settings(side_file), **quantisation}
    try:
        architecture = _architecture(nested[-1], document)
        scheme = scheme_of(quantisation, settings.get("expert_dtype"))
        linears, mixtures = layers_of(architecture, scheme, fusion)
        spelled = settings.get("torch_dtype") or settings.get("dtype")
        dtype = DType.parse(spelled or DType.BF16)
    except (InputError, MissingExtraError) as error:
        raise type(error)(f"{path}: {error}") from None
    if not spelled:
        notes.append("the config names no dtype, so the model's is taken to be bf16")
    if architecture.defaults:
        sizes = ", ".join(f"{key}={size}" for key, size in architecture.defaults.items())
        notes.append(f"the model class's defaults are assumed: {sizes}")
    if quantisation and not any(linear.quantisation for linear in linears):
        notes.append("its quantisation config covers no linear layer")
    if any(settings.get(key) for key in _DRAFT_LAYERS):
        notes.append("the layers for multi-token prediction are left out")
    unread = [
        Skipped(f"{path} ({tower})", "only the language model is read")
        for tower in _OTHER_TOWERS
        if settings.get(tower)
    ]
    unread += [
        Skipped(f"{path} ({name})", "this weight is not that of a linear layer")
        for name in dict.fromkeys(re.sub(r"\.\d+\b", ".*", name) for name in architecture.unread)
    ]
    told = tuple(f"{path}: {note}" for note in notes)
    return Model(
        *(architecture.model_type, dtype, fusion, linears, mixtures, told, tuple(unread)),
        activation=architecture.activation,
        clamps_its_gate=any("swiglu_limit" in key for key in settings),
        before_residual=_before_residual(architecture.model_type, nested[-1]),
        quant_method=method_of(quantisation),
        state_spaces=tuple(architecture.state_spaces),
        state_dtype=settings.get("mamba_ssm_cache_dtype"),
    )


def routing_of(path: Path) -> tuple[int, int] | None:
    """The experts' input size and top-k as a config states them, with no model built."""
    path = path / "config.json" if path.is_dir() else path
    config = parse_json(text_of(path), str(path))
    if not is_model_config(config):
        return None
    while inner := next(_objects(config, _WRAPPERS), None):
        config = inner
    hidden, top_k = (
        next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), 0)
        for keys in (_EXPERT_INPUTS, TOP_K_KEYS)
    )
    return (hidden, top_k) if hidden and top_k else None


def _architecture(config: Mapping[str, Any], document: Mapping[str, Any]) -> Architecture:
    purpose = f"the architecture {quote(config.get('model_type') or document.get('model_type'))}"
    if config.get("model_type") in MODEL_TYPES:
        try:
            return by_formula(config)
        except MissingSize as error:
            # Only inside a wrapper does `transformers` save a config without its defaults.
            if config is document:
                raise
            purpose = f"{error}, and reading its class's default"
    for package in ("transformers", "torch"):
        require(package, purpose, "models")
    from .inspecting import by_transformers

    architecture = by_transformers(config, document)
    if config is document and _WIDTHS.isdisjoint(config):
        raise InputError("the model's config lacks hidden_size")
    return architecture


def _objects(config: Mapping[str, Any], keys: tuple[str, ...]) -> Iterator[Mapping[str, Any]]:
    return (config[key] for key in keys if isinstance(config.get(key), Mapping))


def _side_file(path: Path) -> tuple[Path | None, list[str]]:
    """Finds the quantisation file that shares the config's prefix, as `X_hf_quant_config.json`."""
    prefix, found, _ = path.name.rpartition("config.json")
    for name in _SIDE_FILES:
        if found and path.with_name(prefix + name).is_file():
            return path.with_name(prefix + name), []
    return None, [
        f"{name} lies beside it, but is read only for a file named config.json"
        for name in _SIDE_FILES
        if path.with_name(name).is_file()
    ]


def _side_settings(path: Path) -> Mapping[str, Any]:
    if not isinstance(document := parse_json(text_of(path), str(path)), Mapping):
        raise InputError(f"{path} must hold a JSON object")
    return next(_objects(document, ("quantization",)), document)


def _before_residual(model_type: str, config: Mapping[str, Any]) -> str | None:
    """Says what comes between a block's last projection and the residual add, if anything."""
    if model_type in _NORMED:
        return "a norm comes before it"
    if model_type not in KNOWN_TYPES:
        return f"gemmtune does not know where {model_type} adds it; record_matmuls sees that"
    return "a multiplier comes before it" if config.get("residual_multiplier", 1) != 1 else None
