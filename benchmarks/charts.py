"""Draws the charts in docs/ from the yardstick's files in benchmarks/results/.

python -m benchmarks.charts
"""

import json
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.yardstick import VENDOR, ratios

_ROOT = Path(__file__).parent.parent
_OURS, _THEIRS = "#14705a", "#b4451f"
_LABELS = {
    "predicted": "gemmtune, no timing",
    "guided": "gemmtune guided",
    "exhaustive": "gemmtune exhaustive",
    "inductor": "Inductor max-autotune",
    "autotune": "triton.autotune, 16 configs",
    "triton_configs": "triton.autotune with triton_configs",
}
_LABEL_OFFSETS = {"predicted": (5, -11), "guided": (0, 9), "inductor": (-115, -4)}


def _load(name: str) -> dict[str, Any]:
    report: dict[str, Any] = json.loads((_ROOT / "benchmarks/results" / name).read_text())
    return report


def speed_by_shape(rows: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(7.5, 9), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="grey", linewidth=1)
    for name, colour, marker in (("exhaustive", _OURS, "o"), ("inductor", _THEIRS, "x")):
        shapes = [row["problem"].split()[0] for row in rows if name in row["time_us"]]
        axes.scatter(
            ratios(rows, name, VENDOR), shapes, c=colour, marker=marker, label=_LABELS[name]
        )
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    axes.set(xlabel="speed as a multiple of cuBLAS", title="H100, bf16, layout nt")
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def quality_by_tuning_time(report: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="grey", linewidth=1)
    for name, label in _LABELS.items():
        seconds = report["tuning"].get(name, {"seconds": 0})["seconds"]
        speed = geometric_mean(ratios(report["rows"], name, VENDOR))
        axes.scatter(seconds, speed, c=_THEIRS if name in ("inductor", "autotune") else _OURS)
        offset = _LABEL_OFFSETS.get(name, (7, -4))
        axes.annotate(label, (seconds, speed), offset, textcoords="offset points", fontsize=9)
    axes.set(
        xlabel="seconds to tune twelve shapes, with a cold compile cache",
        ylabel="speed as a multiple of cuBLAS",
        title="H100, geometric mean",
        ylim=(0.6, 1.12),
    )
    return figure


def main() -> None:
    fixed = _load("shapes.json")
    drawn = _load("random.json")["rows"] + _load("more_random.json")["rows"]
    speed_by_shape(fixed["rows"] + drawn).savefig(_ROOT / "docs/speed.png", dpi=90)
    quality_by_tuning_time(fixed).savefig(_ROOT / "docs/tuning-time.png", dpi=90)


if __name__ == "__main__":
    main()
