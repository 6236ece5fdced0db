"""Tunes tables with the real vLLM from a cold start, and then judges them afresh. Needs a GPU.

python -m benchmarks.engines.tuning ungated int4 mamba --out engines.json
python -m benchmarks.engines.tuning f16 fp8-tensor ep --audit --out engines.json
python -m benchmarks.engines.tuning qwen/config.json:2 deepseek/config.json:8 --out engines.json

Each argument is one of the cases below, or a config.json and its --tp. A config is also compared
with an exhaustive search and with vLLM's own tuner, and its dense products are tuned.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click

from gemmtune.tuner.devices import find_device
from gemmtune.tuner.gpu.testbeds import LocalOptions, local_testbeds
from gemmtune.tuner.kernels.engines import KERNELS, shape_of
from gemmtune.tuner.kernels.engines.kernels import key_of
from gemmtune.tuner.results import ResultsWriter, read_results, winners
from gemmtune.tuner.search.campaign import Campaign
from gemmtune.tuner.search.phases import Recorder
from gemmtune.tuner.search.strategies import Planner, Strategy
from gemmtune.tuner.search.testbed import Candidate, Testbed
from gemmtune.tuner.tables.engines import TableName, read_table
from gemmtune.tuner.values import AnyConfig, Device, OpProblem
from gemmtune.tuner.workloads.engines import Serving, read_engine_workload

MOE, DENSE, MAMBA = "vllm.moe", "vllm.block_fp8", "vllm.state_update"
_EXHAUSTIVE_TOKENS = (64, 1024)
_DENSE_TOKENS = (1, 16, 64, 256, 1024, 4096)
_DRAWN_COUNTS = 40
_GEMMTUNE = [sys.executable, "-m", "gemmtune"]

# Qwen3-30B-A3B's sizes.
_QWEN = {
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
_GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128}}
_MISS = "Config file not found at /{},device_name=any{}.json"
_FEW = "1,16,256,4096"
# Each case's kernel, config or log, and options. The two logs have Nemotron-3-Nano's sizes.
_CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "ungated": (
        MOE,
        _MISS.format("E=128,N=1856", ""),
        {"hidden": 2688, "top_k": 6, "ungated": True},
    ),
    "int4": (MOE, json.dumps(_QWEN | _GPTQ), {"tp": 2}),
    "mamba": (MAMBA, _MISS.format("headdim=64,dstate=128", ",cache_dtype=float32"), {}),
    "f16": (MOE, json.dumps(_QWEN), {"tp": 2, "dtype": "f16", "tokens": _FEW}),
    "fp8-tensor": (MOE, json.dumps(_QWEN), {"tp": 2, "dtype": "fp8", "tokens": _FEW}),
    "ep": (MOE, json.dumps(_QWEN), {"tp": 4, "ep": 4, "tokens": _FEW}),
}


class Model:
    def __init__(self, argument: str, folder: Path, results: Path) -> None:
        self._folder, self._results, self.is_config = folder, results, argument not in _CASES
        if self.is_config:
            path, _, tp = argument.rpartition(":")
            self.name, self.path = f"{Path(path).stem} --tp {tp}", Path(path)
            self.kernel, self._options = MOE, dict[str, Any](tp=int(tp))
        else:
            self.name, self.path = argument, folder / argument
            self.kernel, text, self._options = _CASES[argument]
            self.path.write_text(text)
        self.layer = self.problems(self.kernel, [1])[0]

    @property
    def has_every_key(self) -> bool:
        return "tokens" not in self._options

    def problems(self, kernel: str, tokens: Sequence[int]) -> list[OpProblem]:
        serving = Serving.parse("vllm", **self._options | {"tokens": tokens})
        return [
            p for name, p in read_engine_workload([self.path], serving).counts if name == kernel
        ]

    def tune(self) -> dict[str, Any]:
        """From process start, with an empty compile cache."""
        cache, started = Path(tempfile.mkdtemp(dir=self._folder)), time.monotonic()
        options = ["--engine", "vllm", "--kernel", self.kernel, "--json", *_flags(self._options)]
        command = [*_GEMMTUNE, "tune", str(self.path), *options, "--out", str(self._results)]
        env = os.environ | {"TRITON_CACHE_DIR": str(cache)}
        summary = json.loads(subprocess.check_output(command, env=env))
        seconds, rows = time.monotonic() - started, summary["results"]
        shutil.copytree(cache, os.environ["TRITON_CACHE_DIR"], dirs_exist_ok=True)
        gains = {r["problem"]["params"]["m"]: r["baseline_us"] / r["time_us"] for r in rows}
        counts = {"keys": len(rows), "measurements": summary["measurements"]}
        return {"seconds": round(seconds, 1), **counts, "in_its_finals": _summary(gains)}

    def table(self, device: Device) -> Path:
        return self._folder / "tables" / str(TableName.of(self.kernel, self.layer, device))

    def row_for(self, problem: OpProblem, device: Device) -> AnyConfig:
        row = read_table(self.table(device)).row_for(
            key_of(shape_of(KERNELS[self.kernel], problem))
        )
        assert row is not None
        return row

    def serve(self, device: Device) -> "subprocess.Popen[str]":
        env = {"VLLM_TUNED_CONFIG_FOLDER": str(self._folder / "tables")}
        env["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=self._folder)
        problem = self.problems(self.kernel, [200])[0]
        given = [json.dumps(own.to_json()) for own in (problem, self.row_for(problem, device))]
        arguments = [self.kernel, *given, *["--sample"] * self.is_config]
        return subprocess.Popen(
            [sys.executable, "-m", "benchmarks.engines.served", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | env,
        )

    def audit(self, device: Device) -> dict[str, Any]:
        """Audits three keys of the exported table, with no earlier results to lean on."""
        rows = list(json.loads(self.table(device).read_text()).items())
        excerpt = Path(tempfile.mkdtemp(dir=self._folder)) / self.table(device).name
        excerpt.write_text(json.dumps(dict([rows[0], rows[len(rows) // 2], rows[-1]])))
        named = {
            key: self._options[key]
            for key in ("hidden", "top_k", "ungated")
            if key in self._options
        }
        model = (
            _flags(named)
            if self.path.read_text().startswith("Config")
            else ["--model", str(self.path)]
        )
        command = [*_GEMMTUNE, "audit", str(excerpt), *model, "--json"]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        (table,) = json.loads(done.stdout)["tables"]
        return {row["tokens"]: row["verdict"] for row in table["rows"]}


def _flags(options: dict[str, Any]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
    ]


class Judge:
    """Times pairs of rows afresh, in the same rounds."""

    def __init__(self, testbed: Testbed, writer: ResultsWriter) -> None:
        self._testbed, self._writer = testbed, writer

    def between_the_keys(self, model: Model) -> dict[str, Any] | None:
        if not model.has_every_key:
            return None
        draw, most = random.Random(str(model.layer)), 10 if model.kernel == MAMBA else 12
        counts = sorted({round(2 ** draw.uniform(1, most)) for _ in range(_DRAWN_COUNTS)})
        problems = model.problems(model.kernel, counts)
        ours = {problem: model.row_for(problem, self._testbed.device) for problem in problems}
        return self._speeds(model.kernel, ours, self._defaults(model.kernel, problems))

    def against_exhaustive(self, model: Model) -> dict[str, Any] | None:
        if not model.is_config:
            return None
        best = self._search(model.problems(MOE, _EXHAUSTIVE_TOKENS), Strategy.EXHAUSTIVE)
        ours = {problem: model.row_for(problem, self._testbed.device) for problem in best}
        return self._speeds(MOE, ours, best)

    def dense(self, model: Model) -> dict[str, Any] | None:
        if not (problems := model.problems(DENSE, _DENSE_TOKENS)):
            return None
        ours = self._search(problems, Strategy.GUIDED)
        return self._speeds(DENSE, ours, self._defaults(DENSE, problems))

    def _defaults(self, kernel: str, problems: Iterable[OpProblem]) -> dict[Any, AnyConfig]:
        return {problem: self._testbed.rivals(problem, kernel)[0] for problem in problems}

    def _search(self, problems: Sequence[OpProblem], strategy: Strategy) -> dict[Any, AnyConfig]:
        recorder = Recorder(self._writer)
        Campaign(dict.fromkeys(problems, 1), Planner(strategy)).run([self._testbed], recorder)
        return {winner.problem: winner.config for winner in winners(recorder.measurements)}

    def _speeds(
        self, kernel: str, ours: dict[Any, AnyConfig], theirs: dict[Any, AnyConfig]
    ) -> dict[str, Any]:
        pairs = {p: [Candidate(kernel, rows[p]) for rows in (theirs, ours)] for p in ours}
        builds = [self._testbed.builder.submit(p, entry) for p in pairs for entry in pairs[p]]
        for build in builds:
            build.result()
        speeds = {}
        for problem, pair in pairs.items():
            timings = self._testbed.runner.compare(problem, pair).timings
            other_us, own_us = (timings[entry].time_us for entry in pair)
            assert other_us and own_us, timings
            sizes = (str(problem.params[size]) for size in "mnk" if size in problem.params)
            speeds["x".join(sizes)] = other_us / own_us
            self._testbed.runner.release(problem)
        return _summary(speeds)


def _summary(speeds: dict[Any, float]) -> dict[str, Any]:
    rounded = {size: round(speed, 3) for size, speed in speeds.items()}
    mean = round(geometric_mean(speeds.values()), 3)
    return {"mean": mean, "worst": min(rounded.values()), "speeds": rounded}


def _served(process: "subprocess.Popen[str]") -> dict[str, Any]:
    lines = process.communicate()[0].splitlines()
    if process.returncode:
        raise SystemExit("\n".join(lines[-20:]))
    report: dict[str, Any] = next(json.loads(s) for s in reversed(lines) if s.startswith("{"))
    return report


@click.command(help=__doc__)
@click.argument("arguments", nargs=-1, required=True)
@click.option("--out", type=Path, required=True, help="JSON. Results files are written beside it.")
@click.option("--audit", is_flag=True, help="Also run `gemmtune audit` on each table.")
def main(arguments: Sequence[str], out: Path, audit: bool) -> None:
    report: dict[str, dict[str, Any]] = {}
    results = out.with_suffix(".jsonl")
    results.unlink(missing_ok=True)

    def note(what: str, measure: Callable[[Model], Any]) -> None:
        for model in models:
            if found := measure(model):
                report.setdefault(model.name, {})[what] = found
                out.write_text(json.dumps(report) + "\n")
                click.echo(f"{model.name}, {what}: {json.dumps(found)[:200]}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["TRITON_CACHE_DIR"] = str(folder / "cache")
        models = [Model(argument, folder, results) for argument in arguments]
        note("tuning", Model.tune)
        export = ["export", str(results), "--format", "vllm", "--out", str(folder / "tables")]
        subprocess.run([*_GEMMTUNE, *export], check=True)
        device = find_device(next(iter(read_results(results))).device)
        # The servers' compiles are timed, so they end before the judge's workers start.
        servers = {model: model.serve(device) for model in models}
        note("in vLLM", lambda model: _served(servers[model]))
        if audit:
            note("audit", lambda model: model.audit(device))
        if not any(model.has_every_key for model in models):
            return
        kernels = {m.kernel for m in models} | {DENSE for m in models if m.is_config}
        with local_testbeds(LocalOptions(tuple(sorted(kernels))), only=0) as (testbed,):
            judge = Judge(testbed, ResultsWriter(out.with_name(f"{out.stem}-judged.jsonl")))
            note("against the default, between the keys", judge.between_the_keys)
            note("dense, against the default", judge.dense)
            note("against exhaustive", judge.against_exhaustive)


if __name__ == "__main__":
    main()
