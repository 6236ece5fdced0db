"""Calls a kernel that is keyed on its length with a stream of new lengths, as packed batches do.

Its binaries are compiled beforehand, so that the stream's time is that of tuning alone. Given the
report of another run, it also times each length's config against that run's.
"""

import itertools
import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

_IS_GPU = torch.cuda.is_available()
_DEVICE, _TYPE = ("cuda", torch.bfloat16) if _IS_GPU else ("cpu", torch.float32)
_LENGTHS = random.Random(4177).sample(range(2048, 16384), 50) if _IS_GPU else [70, 75, 72, 80]
_WIDTH, _HEAD = (2048, 128) if _IS_GPU else (128, 128)
_ROUNDS = 3

_NORMS = itertools.product((8, 16, 32, 64, 128), (1, 2, 4, 8, 16) if _IS_GPU else (4,))
_TILES = itertools.product((64, 128), (64, 128, 256), (3, 4) if _IS_GPU else (3,))


@triton.autotune([triton.Config({"ROWS": n}, num_warps=w) for n, w in _NORMS], ["tokens"])
@triton.jit
def norm(x, w, y, tokens, WIDTH: tl.constexpr, HEAD: tl.constexpr, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Scales each head of each token to unit length."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    at, mask = rows * HEAD + tl.arange(0, HEAD)[None, :], rows < tokens * (WIDTH // HEAD)
    values = tl.load(x + at, mask, 0.0).to(tl.float32)
    tl.store(y + at, values * tl.rsqrt(tl.sum(values * values, 1) + 1e-6)[:, None], mask)


@triton.autotune(
    [
        triton.Config({"M": m, "N": n}, num_warps=8 if m * n > 8192 else 4, num_stages=stages)
        for m, n, stages in _TILES
        if n <= _WIDTH
    ],
    ["tokens"],
)
@triton.jit
def matmul(
    x, w, y, tokens, WIDTH: tl.constexpr, HEAD: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):  # type: ignore[no-untyped-def]
    """Multiplies the tokens by a square weight."""
    rows = tl.program_id(0) // (WIDTH // N) * M + tl.arange(0, M)[:, None]
    columns = tl.program_id(0) % (WIDTH // N) * N + tl.arange(0, N)[None, :]
    total, steps = tl.zeros((M, N), tl.float32), tl.arange(0, 64)
    for k in range(0, WIDTH, 64):
        left = tl.load(x + rows * WIDTH + k + steps[None, :], rows < tokens, 0.0)
        total = tl.dot(left, tl.load(w + columns * WIDTH + k + steps[:, None]), total)
    tl.store(y + rows * WIDTH + columns, total, rows < tokens)


_KERNELS = {"norm": norm, "matmul": matmul}


def _grid(meta: dict[str, Any]) -> tuple[int]:
    if "ROWS" in meta:
        return (triton.cdiv(meta["tokens"] * _WIDTH // _HEAD, meta["ROWS"]),)
    return (triton.cdiv(meta["tokens"], meta["M"]) * _WIDTH // meta["N"],)


def _arguments(tokens: int) -> tuple[Any, ...]:
    x, w = (torch.randn(rows, _WIDTH, device=_DEVICE, dtype=_TYPE) for rows in (tokens, _WIDTH))
    return x, w, torch.empty_like(x), tokens, _WIDTH, _HEAD


def _milliseconds(launch: Callable[[], object]) -> float:
    if _IS_GPU:
        return float(triton.testing.do_bench(launch, warmup=2, rep=15, return_mode="median"))
    started = time.perf_counter()
    launch()
    return 1000 * (time.perf_counter() - started)


def prepare(name: str, *_: str) -> None:
    """Triton has one binary for the lengths that 16 divides, and one for the rest."""
    for tokens, config in itertools.product((2048, 2049) * _IS_GPU, _KERNELS[name].configs):
        _KERNELS[name].fn.warmup(*_arguments(tokens), grid=(1,), **config.all_kwargs())


def main(report: Path, name: str, other: str = "") -> None:
    kernel, configs, seconds = _KERNELS[name], [], []
    for tokens in _LENGTHS:
        arguments = _arguments(tokens)
        started = time.monotonic()
        kernel[_grid](*arguments)
        arguments[2][0, 0].item()
        seconds.append(round(time.monotonic() - started, 3))
        configs.append(kernel.best_config.all_kwargs())
    found: dict[str, Any] = {"lengths": _LENGTHS, "configs": configs, "seconds": seconds}
    if other:
        pairs = zip(_LENGTHS, configs, json.loads(Path(other).read_text())["configs"], strict=True)
        found["speeds"] = [_speed(kernel, *pair) for pair in pairs]
    report.write_text(json.dumps(found))


def _speed(kernel: Any, tokens: int, ours: dict[str, Any], theirs: dict[str, Any]) -> float:
    if ours == theirs:
        return 1.0
    launch = partial(kernel.fn[_grid], *_arguments(tokens))
    ratios = (
        _milliseconds(partial(launch, **theirs)) / _milliseconds(partial(launch, **ours))
        for _ in range(_ROUNDS)
    )
    return round(statistics.median(ratios), 4)
