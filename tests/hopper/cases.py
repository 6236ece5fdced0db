"""Problems and configs that reach every path of the Hopper kernel, on ragged sizes."""

import itertools
import random

from gemmtune.tuner.kernels.hopper import rules
from gemmtune.tuner.kernels.hopper.variant import Schedule
from gemmtune.tuner.ops.linear import Activation, Linear
from gemmtune.tuner.ops.scales import Scales, Scaling
from gemmtune.tuner.values import Problem

SCHEDULES = {
    "shared": Schedule(128, 128, 3),
    "widest": Schedule(128, 256, 3, group_m=2),
    "three accumulators": Schedule(128, 208, 2),
    "three consumers": Schedule(192, 96, 3, consumers=3),
    "tall and narrow": Schedule(256, 32, 4),
    "ping-pong": Schedule(128, 64, 3, ping_pong=True),
    "ping-pong of three": Schedule(64, 128, 2, consumers=3, ping_pong=True),
    "swapped": Schedule(160, 128, 3, swap_ab=True, group_m=2),
    "swapped ping-pong": Schedule(16, 64, 5, ping_pong=True, swap_ab=True),
    "narrowest": Schedule(8, 64, 6, ping_pong=True, swap_ab=True, split_k=2),
    "unrolled": Schedule(128, 96, 5, unroll=2),
    "unrolled and split": Schedule(64, 32, 9, ping_pong=True, split_k=6, unroll=4),
    "split": Schedule(128, 64, 3, split_k=3),
    "split more ways than steps": Schedule(64, 32, 3, ping_pong=True, split_k=4),
}
TENSOR, CHANNEL, BLOCK = Scales(Scaling.TENSOR), Scales(Scaling.CHANNEL), Scales.per_block()
# The types and layout, and what follows the product.
KINDS = (
    ({"dtype": "bf16"}, {}),
    ({"dtype": "f16", "layout": "nn", "out_dtype": "f32"}, {}),
    ({"dtype": "bf16", "layout": "tn"}, {}),
    ({"dtype": "f16", "layout": "tt"}, {}),
    ({"dtype": "tf32"}, {"bias": True, "activation": Activation.GELU_TANH}),
    ({"dtype": "tf32", "layout": "nn"}, {}),
    ({"dtype": "tf32", "layout": "tt"}, {}),
    ({"dtype": "i8"}, {}),
    ({"dtype": "f8e5m2"}, {}),
    ({"dtype": "f8e4m3"}, {"scales": TENSOR, "residual": True}),
    ({"dtype": "f8e4m3"}, {"scales": BLOCK}),
    ({"dtype": "i8", "out_dtype": "f16"}, {"scales": BLOCK, "bias": True}),
    ({"dtype": "i8", "out_dtype": "bf16"}, {"scales": CHANNEL, "bias": True}),
    ({"dtype": "bf16"}, {"bias": True, "activation": Activation.RELU, "residual": True}),
    ({"dtype": "bf16"}, {"activation": Activation.SILU, "gated": True}),
    ({"dtype": "f8e4m3"}, {"scales": BLOCK, "activation": Activation.SILU, "gated": True}),
    (
        {"dtype": "f8e4m3"},
        {"scales": CHANNEL, "bias": True, "activation": Activation.GELU, "gated": True},
    ),
)


def cases(device, scale=1):
    """Every legal pair of a schedule and a kind. `scale` multiplies M and N."""
    draw = random.Random(0)
    for schedule, (types, fused) in itertools.product(SCHEDULES.values(), KINDS):
        m, n = (16 * draw.randint(8, 17) * scale + 16 for _ in "mn")
        m -= 3 * (types.get("layout", "nt")[0] == "n")
        n = 384 * scale if fused.get("gated") and fused.get("scales") == BLOCK else n
        layer = Linear(Problem.of(m, n, draw.choice((48, 272, 528)), **types), **fused)
        if not rules.illegalities(device, layer, schedule):
            yield layer.problem(), schedule.knobs()
