"""How a model is served, and the kernels and problems that follow from that."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gemmtune.tuner.devices import native_float8
from gemmtune.tuner.errors import InputError
from gemmtune.tuner.kernels.engines import Engine, EngineKernel, Part, Shape, shape_of
from gemmtune.tuner.kernels.engines.backends import TRITON, Backend, Checkpoint, default_backend
from gemmtune.tuner.kernels.engines.kernels import usual_counts
from gemmtune.tuner.ops.moe import MoeLayer
from gemmtune.tuner.tables.engines import TableName
from gemmtune.tuner.values import Device, DType, OpProblem
from gemmtune.tuner.workloads.options import ReadOptions
from gemmtune.tuner.workloads.workload import Workload


@dataclass(frozen=True)
class Serving:
    engine: Engine
    tp: int = 1
    # The GPUs that divide the experts.
    ep: int = 1
    # With none, each layer is taken at the engine's usual token counts.
    tokens: Sequence[int] = ()
    # The device decides the FP8 type, and which kernel the engine picks.
    device: Device | None = None
    skew: float = 0.0
    # Serves every layer in this type, whatever the model's config says. FP8 is per tensor.
    dtype: DType | None = None
    # For a log with no model: what the name of a MoE table leaves out.
    hidden: int = 0
    top_k: int = 0
    ungated: bool = False

    @classmethod
    def parse(
        cls,
        engine: str,
        *,
        ep: int = 1,
        skew: float = 0.0,
        device: Device | None = None,
        hidden: int | None = None,
        top_k: int | None = None,
        ungated: bool = False,
        **reading: Any,
    ) -> "Serving":
        """`reading` may have tp, tokens and dtype. The engine decides the rest itself."""
        if others := reading.keys() - {"tp", "tokens", "dtype"}:
            raise InputError(f"{min(others)} cannot be used with an engine")
        options = ReadOptions.parse(**reading)
        tokens = () if reading.get("tokens") is None else options.tokens
        experts = hidden or 0, top_k or 0, ungated
        return cls(
            Engine.parse(engine), options.tp, ep, tokens, device, skew, options.dtype, *experts
        )

    def __post_init__(self) -> None:
        if min(self.tp, self.ep) < 1:
            raise InputError(f"tp and ep must be at least 1, not {self.tp} and {self.ep}")
        if bool(self.hidden) != bool(self.top_k):
            raise InputError("--hidden and --top-k go together")
        if self.ungated and not self.hidden:
            raise InputError("--ungated goes with --hidden and --top-k: a model's config says it")
        if self.ep % self.tp and self.ep > 1 and self.engine is Engine.VLLM:
            raise InputError(
                f"vLLM divides the experts among all its GPUs, so ep {self.ep} must be a "
                f"multiple of tp {self.tp}"
            )
        if self.ep % self.tp and self.tp % self.ep:
            raise InputError(f"one of tp {self.tp} and ep {self.ep} must divide the other")

    @property
    def expert_tp(self) -> int:
        """The GPUs that share one expert. Expert parallelism uses the same GPUs, not more."""
        return max(self.tp // self.ep, 1)


@dataclass
class EngineWorkload:
    serving: Serving
    # Each kernel's name and problem, and how many of the model's layers have it.
    counts: Counter[tuple[str, OpProblem]] = field(default_factory=Counter)
    # The kernel that the engine runs each of those with. With no card, only a log's are known.
    backends: dict[tuple[str, OpProblem], Backend] = field(default_factory=dict)
    # This holds the notes and what cannot be tuned, and no problems.
    told: Workload = field(default_factory=Workload)
    # The card as the engine's log names it.
    logged_card: str | None = None

    def add(self, part: Part, shape: Shape, count: int, checkpoint: Checkpoint | None) -> None:
        """Adds a layer at every token count. A layer from a log needs no checkpoint."""
        engine, device = self.serving.engine, self.serving.device
        kernel = EngineKernel(engine, part)
        shape = replace(shape, dtype=native_float8(device, shape.dtype)) if device else shape
        if isinstance(shape, MoeLayer):
            shape = replace(shape, skew=self.serving.skew, down_only=part is Part.MOE_DOWN)
        backend = None if checkpoint else TRITON
        if checkpoint and device:
            backend = default_backend(engine, shape, device, checkpoint)
        for tokens in self.serving.tokens or usual_counts(shape):
            problem = replace(shape, m=tokens).problem()
            shape_of(kernel, problem)
            self.counts[kernel.name, problem] += count
            if backend:
                self.backends[kernel.name, problem] = backend

    def table_of(self, kernel: str, problem: OpProblem) -> TableName | None:
        """None if no card is known."""
        card = self.logged_card or self.serving.device
        return None if card is None else TableName.of(kernel, problem, card)

    @property
    def tables(self) -> list[str] | None:
        """The files' names. None if no card is known."""
        names = dict.fromkeys(self.table_of(*pair) for pair in self.counts)
        return None if None in names else list(map(str, names))

    def to_json(self) -> dict[str, Any]:
        problems = [
            {"kernel": kernel, **problem.to_json(), "count": count}
            | {"backend": self._backend_json(kernel, problem)}
            for (kernel, problem), count in self.counts.items()
        ]
        document = self.told.to_json() | {"problems": problems}
        return document if self.tables is None else document | {"tables": self.tables}

    def _backend_json(self, kernel: str, problem: OpProblem) -> dict[str, Any] | None:
        backend, name = self.backends.get((kernel, problem)), self.table_of(kernel, problem)
        if backend is None or name is None:
            return None
        return {
            "default": backend.kernel,
            "reads_table": backend.reads_table,
            "flag": backend.flag,
            "table": str(name),
            "shipped": name.is_shipped,
            "release": self.serving.engine.release,
        }

    def to_csv(self) -> str:
        rows = [
            {"kernel": kernel, **problem.params, "count": count}
            for (kernel, problem), count in self.counts.items()
        ]
        first = ("kernel", "m", "n", "k", "experts", "hidden", "top_k")
        others = sorted({name for row in rows for name in row} - {*first, "count"})
        text = io.StringIO()
        writer = csv.DictWriter(text, [*first, *others, "count"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()
