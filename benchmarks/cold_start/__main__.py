"""A new host's first step with a bundle, beside plain Triton's; and the cost of new lengths.

python -m benchmarks.cold_start --out FOLDER [--part training --part compiled --part norm ...]

`training` needs a GPU, transformers, fla-core and liger-kernel. `compiled`, `norm` and `matmul`
shrink to a rehearsal where there is no GPU, and `scaling` never uses one. What only fills a cache
runs side by side, so its times are upper bounds. The two sides of a comparison then take turns,
and the median of three first steps counts.
"""

import compileall
import contextlib
import json
import os
import re
import shutil
import signal
import site
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from typing import Any

import click

import gemmtune.tuner
from gemmtune.tuner.cli.output import print_table

_MODELS = {"training": "benchmarks.libraries.training", "compiled": f"{__package__}.compiled"}
_STREAMS = ("norm", "matmul")
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_DATA_HOME", "XDG_CACHE_HOME")
# Not even root can make a folder under it.
_NO_HOME = "/dev/null/home"
_WARM_ROUNDS = 3

Report = dict[str, Any]


class Program:
    """It starts at once, on a host of its own, and waits after its imports until `finish`."""

    def __init__(
        self,
        stem: Path,
        seconds: float,
        flags: Sequence[object] | None,
        module: str,
        *arguments: object,
        **env: object,
    ) -> None:
        """With no `flags`, it runs without gemmtune."""
        self._seconds, self._log = seconds, stem.with_suffix(".log")
        self.report = stem.with_suffix(".json")
        self.report.unlink(missing_ok=True)
        command = [sys.executable, "-m", f"{__package__}.probe", module, self.report, *arguments]
        if flags is not None:
            # With -P, PYTHONPATH says which release it is, and not the current folder.
            command = [sys.executable, "-P", "-m", "gemmtune", "run", *flags, "--", *command]
        host = tempfile.mkdtemp()
        kept = {k: v for k, v in os.environ.items() if k not in _CACHES and "GEMMTUNE" not in k}
        env = {"HOME": host, "TMPDIR": host, "PYTHONUSERBASE": site.getuserbase()} | env
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                list(map(str, command)),
                env=kept | {name: str(value) for name, value in env.items()},
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        assert self._process.stdout
        (timer := threading.Timer(self._seconds, self._kill)).start()
        while self._process.stdout.readline() not in ("ready\n", ""):
            pass
        timer.cancel()

    def finish(self) -> Report:
        """Empty if it failed, so that the other parts go on."""
        try:
            self._process.communicate("\n", timeout=self._seconds)
        except subprocess.TimeoutExpired:
            self._kill()
        log = self._log.read_text(errors="replace")
        if self._process.wait():
            click.echo(f"{self._log}: status {self._process.returncode}\n{log[-1500:]}", err=True)
            return {}
        found: Report = json.loads(self.report.read_text())
        if compiled := re.search(r"from bundles: .*; compiled (\d+)", log):
            found |= {"compiles": int(compiled[1]), "bundles": compiled[0]}
        if total := re.search(r"^all +(\d+) +(\d+)", log, re.MULTILINE):
            found |= {"hits": int(total[1]), "tuned": int(total[2])}
        return found

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


class Model:
    """One host saves a bundle, while plain Triton fills its caches. Then each starts warm."""

    def __init__(self, name: str, out: Path, seconds: float, given: dict[str, Path | None]) -> None:
        self._name, self._out, self._seconds = name, out, seconds
        self._work = Path(tempfile.mkdtemp())
        self._bundle, self._cache = self._work / "job.bundle", given.get("cache")
        self._caches = {"TORCHINDUCTOR_CACHE_DIR": self._work / "inductor"}
        self._caches["TRITON_CACHE_DIR"] = self._cache or self._work / "triton"
        self._given = given
        self.found: Report = {}

    def fill_caches(self) -> None:
        results, seeded = self._work / "results.jsonl", {}
        if earlier := self._given.get("results"):
            shutil.copy(earlier, results)
        if self._cache:
            seeded = {"TRITON_CACHE_DIR": self._cache}
        saving = self._start("saving", ["--out", results, "--save", self._bundle], **seeded)
        with ThreadPoolExecutor(1) as thread:
            saved = thread.submit(saving.finish)
            # A cache that is given may have the binaries, and still lack Triton's own winners.
            run = "priming" if self._cache else "cold"
            self.found[f"triton_{run}"] = self._start(run, None, **self._caches).finish()
            if report := self._given.get("report"):
                self.found["triton_cold"] = json.loads(report.read_text())
            self._copy_caches()
            self.found["saving"] = saved.result()
        self.found["bundle_bytes"] = self._bundle.stat().st_size if self._bundle.exists() else None

    def start_warm(self) -> list[Program]:
        """Plain Triton and the bundle, by turns."""
        return [
            program
            for turn in range(_WARM_ROUNDS)
            for program in (
                self._start(f"warm-{turn}", None, **self._caches),
                self._start(f"bundle-{turn}", ["--bundle", self._bundle], HOME=_NO_HOME),
            )
        ]

    def _copy_caches(self) -> None:
        started, copy = time.monotonic(), self._work / "copy"
        for folder in filter(Path.exists, self._caches.values()):
            shutil.copytree(folder, copy / folder.name)
        self.found["copy_seconds"] = round(time.monotonic() - started, 2)
        self.found["cache_bytes"] = sum(f.stat().st_size for f in copy.rglob("*") if f.is_file())

    def _start(self, run: str, flags: Sequence[object] | None, **env: object) -> Program:
        stem = self._out / f"{self._name}-{run}"
        return Program(stem, self._seconds, flags, _MODELS[self._name], **env)


def _start_stream(name: str, out: Path, seconds: float, release: Path | None) -> dict[str, Program]:
    import torch

    env = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}

    def start(run: str, flags: list[str], *more: Path, **own: str) -> Program:
        results = ["--out", Path(tempfile.mkdtemp()) / "results.jsonl"]
        module = f"{__package__}.lengths"
        return Program(
            out / f"{name}-{run}", seconds, [*results, *flags], module, name, *more, **env, **own
        )

    if release:
        searched = start("searched", [], PYTHONPATH=os.pathsep.join([str(release), *sys.path]))
    else:
        searched = start("searched", ["--exhaustive"])
    return {"searched": searched, "default": start("default", [], searched.report)}


def _scale(out: Path, seconds: float, counts: Sequence[int]) -> Report:
    from .scaling import make_bundle

    work, module = Path(tempfile.mkdtemp()), f"{__package__}.scaling"
    results, found = work / "results.jsonl", {}
    Program(out / "scaling", seconds, ["--out", results], module, TRITON_INTERPRET=1).finish()
    for count in counts:
        make_bundle(results, bundle := work / f"{count}.bundle", count)
        flags = ["--bundle", bundle, "--frozen", "--strict"]
        run = Program(out / f"scaling-{count}", seconds, flags, module, count, TRITON_INTERPRET=1)
        found[str(count)] = run.finish() | {"bundle_bytes": bundle.stat().st_size}
    return found


def _rows(name: str, found: Report) -> list[tuple[str, str]]:
    if name == "scaling":
        return [
            (
                f"{count} kernels",
                f"bundle {run['bundle_bytes'] / 1e6:.0f} MB, {run['hits']} hits, own time "
                f"{run['own_cpu_seconds']:.1f} s of CPU, "
                f"process {run['resident_bytes'] / 1e6:.0f} MB",
            )
            for count, run in found.items()
        ]
    if name in _STREAMS:
        ours, theirs = (sum(found[run]["seconds"]) for run in ("default", "searched"))
        speeds = found["default"]["speeds"]
        return [
            ("tuning time", f"{ours:.1f} s against {theirs:.1f} s: {ours / theirs:.2f}"),
            ("speed", f"{statistics.geometric_mean(speeds):.3f}, and at worst {min(speeds):.3f}"),
        ]
    bundle, warm = (
        sorted(found[side], key=itemgetter("first_step_seconds"))[_WARM_ROUNDS // 2]
        for side in ("bundle", "triton_warm")
    )
    ours, plain = bundle["first_step_seconds"], warm["first_step_seconds"]
    cold = found.get("triton_cold", {}).get("first_step_seconds")

    def gap(other: Report) -> float:
        return float(
            max(abs(a - b) for a, b in zip(bundle["losses"], other["losses"], strict=True))
        )

    built = {n: bundle.get(n, 0) for n in ("compiles", "c_builds", "graphs_compiled", "tuned")}
    return [
        ("first step", f"{ours:.2f} s against {plain:.2f} s warm: {ours / plain:.2f}"),
        ("cold", f"{cold:.1f} s: {cold / ours:.1f} times as long" if cold else "not measured"),
        (
            "gemmtune's part",
            "{own_seconds:.2f} s, and {own_start_up_seconds:.2f} s at import".format(**bundle),
        ),
        ("built", ", ".join(f"{what} {count}" for what, count in built.items())),
        (
            "losses differ by",
            f"{gap(found['saving']):g} from the saving run's, {gap(warm):g} from Triton's",
        ),
        ("bundle", f"{found['bundle_bytes'] / 1e6:.1f} MB"),
        (
            "cache folders",
            f"{found['cache_bytes'] / 1e6:.1f} MB, copied in {found['copy_seconds']} s",
        ),
    ]


@click.command(help=__doc__)
@click.option("--out", type=Path, required=True, help="A folder for logs and cold_start.json.")
@click.option("--part", "parts", multiple=True, type=click.Choice([*_MODELS, *_STREAMS, "scaling"]))
@click.option("--timeout", type=float, default=300, help="Seconds for each process.")
@click.option("--results", type=Path, help="For training: results that need no tuning again.")
@click.option("--triton-cache", type=Path, help="For training: a cache with only its binaries.")
@click.option("--triton-report", type=Path, help="For training: a cold plain run's report.")
@click.option("--release", type=Path, help="For streams: a checkout to race, not --exhaustive.")
@click.option("--kernels", type=int, multiple=True, default=(1, 1000, 10000), help="For scaling.")
def main(
    out: Path,
    parts: Sequence[str],
    timeout: float,
    results: Path | None,
    triton_cache: Path | None,
    triton_report: Path | None,
    release: Path | None,
    kernels: Sequence[int],
) -> None:
    (out := out.absolute()).mkdir(parents=True, exist_ok=True)
    parts = parts or [*_MODELS, "norm"]
    # As pip does when it installs a wheel.
    compileall.compile_dir(Path(gemmtune.tuner.__file__).parent, quiet=2)
    given = {"results": results, "cache": triton_cache, "report": triton_report}
    given = {name: path and path.absolute() for name, path in given.items()}
    found: dict[str, Report] = {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as tempfile.tempdir:
        models = {
            name: Model(name, out, timeout, given if name == "training" else {})
            for name in _MODELS.keys() & parts
        }
        with ThreadPoolExecutor() as threads:
            filling = [threads.submit(model.fill_caches) for model in models.values()]
            waiting = {
                name: _start_stream(name, out, timeout, release and release.absolute())
                for name in {*_STREAMS} & {*parts}
            }
            for future in filling:
                future.result()
        warm = {name: model.start_warm() for name, model in models.items()}

        def note(name: str, own: Report) -> None:
            found[name] = own
            (out / "cold_start.json").write_text(json.dumps(found))

        # The streams need the GPU to themselves, and have it while the models import.
        for name, runs in waiting.items():
            for program in runs.values():
                program.wait_until_ready()
            note(name, {run: program.finish() for run, program in runs.items()})
        for program in (program for runs in warm.values() for program in runs):
            program.wait_until_ready()
        # A first step is nearly all the host's work, so the two models do not disturb each other.
        with ThreadPoolExecutor() as threads:
            finished = threads.map(lambda own: [p.finish() for p in own], warm.values())
            for name, steps in zip(warm, finished, strict=True):
                note(name, models[name].found | {"triton_warm": steps[::2], "bundle": steps[1::2]})
        if "scaling" in parts:
            note("scaling", _scale(out, timeout, kernels))
    rows, has_failed = [], False
    for name, own in found.items():
        try:
            rows += [(name, *row) for row in _rows(name, own)]
        except KeyError:
            rows.append((name, "failed", f"see its logs in {out}"))
            has_failed = True
    print_table(("part", "figure", "measured"), rows)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
