"""Problems and configs that reach every path of the kernel, on ragged sizes."""

import itertools
import random

from gemmtune.tuner.hardware.target import unsupported_because
from gemmtune.tuner.ops.linear import Activation, Linear
from gemmtune.tuner.ops.scales import Scales, Scaling
from gemmtune.tuner.values import Config, Problem

LAYOUTS = ("nn", "nt", "tn", "tt")
TYPES = (
    ("bf16", None),
    ("f16", None),
    ("f16", "f32"),
    ("f32", None),
    ("tf32", None),
    ("f64", None),
    ("i8", None),
    ("i8", "bf16"),
    ("f8e4m3", None),
    ("f8e5m2", "f16"),
    ("f8e4m3fnuz", None),
    ("f8e5m2fnuz", None),
)
VARIANTS = {
    "plain": Config(64, 32, 32, 4, 3, group_m=2),
    "small": Config(16, 16, 64, 2, 2, chiplet_chunk=2),
    "compound": Config(64, 48, 32, 4, 3),
    "swapped": Config(16, 64, 32, 4, 3, swap_ab=True),
    "swapped compound": Config(48, 64, 32, 4, 3, swap_ab=True, group_m=2),
    "split": Config(64, 32, 32, 4, 3, split_k=3),
    "split more ways than steps": Config(16, 64, 64, 4, 2, split_k=11, swap_ab=True),
    "split tail": Config(64, 48, 32, 4, 3, split_k=2, split_tail=True),
    "persistent": Config(64, 32, 32, 4, 3, persistent=True),
    "persistent halved": Config(64, 96, 32, 4, 3, persistent=True, split_epilogue=True),
    "persistent split tail": Config(64, 32, 32, 4, 3, persistent=True, split_k=4, split_tail=True),
    "persistent swapped": Config(
        48, 64, 32, 4, 3, swap_ab=True, persistent=True, split_epilogue=True
    ),
}


def cases(device, scale=1):
    """Every variant in every layout, with types, batch and alignment drawn by a fixed seed.

    `scale` multiplies M and N, so that a real GPU's cores get more than one wave.
    """
    draw = random.Random(0)
    loads = (False, True) if device.has_tma else (False,)
    types = [
        pair
        for pair in TYPES
        if not unsupported_because(device, Problem.of(1, 1, 1, dtype=pair[0], out_dtype=pair[1]))
    ]
    every_type = itertools.cycle(types)
    for config, layout, tma in itertools.product(VARIANTS.values(), LAYOUTS, loads):
        dtype, out_dtype = next(every_type)
        sizes = [16 * draw.randint(4, 6) * scale + 16, 16 * draw.randint(4, 6) * scale + 16, 112]
        if not tma:
            sizes = [size + draw.choice((0, -1, 1, 2, 8)) for size in sizes]
        else:  # sizes that no stored row of A or B runs along may be anything
            sizes[0] -= 3 * (layout[0] == "n")
            sizes[1] -= draw.choice((0, 1)) * (layout[1] == "t")
        batch = draw.choice((1, 1, 2))
        problem = Problem.of(*sizes, batch=batch, dtype=dtype, out_dtype=out_dtype, layout=layout)
        yield problem, config._replace(is_tma_allowed=tma)
    for sizes in ((1, 1, 1), (1, 40, 7), (33, 1, 64)):
        yield Problem.of(*sizes, dtype="f16"), VARIANTS["split"]._replace(is_tma_allowed=True)
    yield Problem.of(128, 64, 64, dtype="f16"), Config(64, 32, 32)


def layer(shape, dtype="bf16", scales="none", activation="none", out_dtype=None, **flags):
    """A scaled or fused problem. `scales` is a kind, or the (n, k) of a block."""
    if isinstance(scales, tuple):
        chosen = Scales.per_block(*scales)
    else:
        chosen = Scales.per_block() if scales == "block" else Scales(Scaling(scales))
    out_dtype = out_dtype or (None if scales == "none" else "bf16")
    gemm = Problem.of(*shape, dtype=dtype, out_dtype=out_dtype)
    return Linear(gemm, chosen, activation=Activation(activation), **flags).problem()


def layer_cases(device, scale=1):
    """Every variant with every kind of scales, with and without a gate, on ragged sizes.

    Types, loads, activations, the bias and the residual are drawn by a fixed seed.
    """
    draw = random.Random(0)
    narrow = [
        dtype
        for dtype in ("i8", "f8e4m3", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz")
        if not unsupported_because(device, Problem.of(1, 1, 1, dtype=dtype))
    ]
    for config, kind, gated in itertools.product(VARIANTS.values(), Scaling, (False, True)):
        tma = device.has_tma and draw.random() < 0.6
        m, n, k = 64 * scale + draw.choice((1, 6, 8)), 80 * scale, 80
        n += draw.choice((0, 8, 8, 3))
        if kind is Scaling.BLOCK:  # several blocks along N and K
            n, k = 256 if gated else n + 64, 272
            config = config._replace(block_k=draw.choice((64, 128)))
        k += 0 if tma else draw.choice((0, -1, 4))
        is_scaled = kind is not Scaling.NONE
        problem = layer(
            (m, n, k),
            draw.choice(narrow if is_scaled else ("bf16", "f16", "f32")),
            kind.value,
            draw.choice(list(Activation)[gated or not is_scaled :]),
            draw.choice(("bf16", "f16", "f32")) if is_scaled else None,
            gated=gated,
            bias=draw.random() < 0.6,
            residual=draw.random() < 0.6,
        )
        # With wgmma, Triton's code for a swapped gate of a wider type has a race.
        has_race = gated and config.swap_ab and not is_scaled
        yield problem, config._replace(is_tma_allowed=tma and not has_race)
    # Tiles that span two or more scale blocks, whose last ones lie outside the weights.
    for block, swap in itertools.product(((128, 128), (32, 64), (1, 128)), (False, True)):
        config = Config(16, 256, 64, 4, 2, is_tma_allowed=device.has_tma, swap_ab=swap)
        yield layer((19, 300, 144), "i8", block), config
    for kind in ("tensor", "channel", "block"):
        yield layer((1, 1, 1), "i8", kind, "gelu", bias=True, residual=True), VARIANTS["split"]
    yield layer((1, 1, 1), "f16", activation="silu", gated=True), VARIANTS["swapped"]
