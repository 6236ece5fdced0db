"""`gemmtune tune`."""

import logging
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gemmtune.tuner.cli.engine_options import ENGINE_OPTIONS, engine_keywords, engine_options
from gemmtune.tuner.cli.main import EXIT_FINDINGS
from gemmtune.tuner.cli.options import Between, jobs_option, json_option
from gemmtune.tuner.cli.output import print_json
from gemmtune.tuner.cli.space_options import rules_option, xla_option
from gemmtune.tuner.cli.tuning_view import ProgressBars, print_summary
from gemmtune.tuner.cli.workload_options import operation_options, workload_from, workload_options
from gemmtune.tuner.errors import InputError
from gemmtune.tuner.gpu.deadlines import DEFAULT_COMPILE_SECONDS, DEFAULT_RUN_SECONDS
from gemmtune.tuner.search.strategies import DEFAULT_SAMPLES, Strategy
from gemmtune.tuner.text import refuse_to_overwrite
from gemmtune.tuner.tuning.tune import DEFAULT_LEASE_SECONDS, FAILURES, WorkloadLike, tune
from gemmtune.tuner.values import OpProblem, Status
from gemmtune.tuner.workloads import OPTION_NAMES

_SECONDS = Between(min=0, max=1e6, min_open=True)


@click.command("tune")
@click.argument("files", nargs=-1, type=Path)
@workload_options
@operation_options
@engine_options
@click.option("--op", help="Another operation, such as linear or scaled_gemm.")
@click.option("--params", multiple=True, metavar="JSON", help="A problem of --op. Repeatable.")
@click.option(
    "--strategy",
    type=click.Choice([strategy.value for strategy in Strategy], case_sensitive=False),
    default=Strategy.GUIDED.value,
    show_default=True,
    help="What to time; `sample` gathers data to train a cost model on.",
)
@click.option(
    "--out",
    type=Path,
    default="results.jsonl",
    show_default=True,
    help="The results file. What is already in it is not measured again.",
)
@rules_option
@xla_option
@click.option("--hints", type=Path, help="A hint file.  [default: the device's shipped one]")
@click.option("--budget", type=_SECONDS, metavar="SECONDS", help="A cap on the wall time.")
@click.option(
    "--samples", type=click.IntRange(min=1), default=DEFAULT_SAMPLES, help="For `sample`."
)
@click.option(
    "--kernel",
    multiple=True,
    metavar="NAME",
    help="A built-in kernel, or your own as MODULE:NAME. Repeat it to race several in one final.  "
    "[default: auto, which is gemm and every other built-in kernel that has a chance]",
)
@click.option("--device", help="Use only GPUs of this kind.")
@jobs_option
@click.option(
    "--compile-timeout", type=_SECONDS, default=DEFAULT_COMPILE_SECONDS, show_default=True
)
@click.option("--run-timeout", type=_SECONDS, default=DEFAULT_RUN_SECONDS, show_default=True)
@click.option(
    "--retry",
    multiple=True,
    metavar="STATUS",
    help=f"Try again what failed before: all, or any of {', '.join(FAILURES)}.",
)
@click.option("--retry-timeouts", is_flag=True, help="Try again what timed out before.")
@click.option("--server", metavar="URL", help="Also tune this service's misses, and upload.")
@click.option(
    "--top", type=click.IntRange(1, 1000), default=20, show_default=True, help="Misses to take."
)
@click.option(
    "--watch", is_flag=True, help="Go on taking the service's misses, until stopped or --budget."
)
@click.option(
    "--lease",
    type=Between(min=1, max=3600),
    default=DEFAULT_LEASE_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How soon other workers get this one's misses if it dies.",
)
@click.option("--scheduler", metavar="ADDRESS", help="Measure on the workers of a Dask cluster.")
@click.option("--workers", type=click.IntRange(min=1), default=1, help="Dask workers to wait for.")
@click.option("--replay", type=Path, help="Rehearse on a results file's timings, with no GPU.")
@json_option
def command(
    files: Sequence[Path], retry: Sequence[str], retry_timeouts: bool, as_json: bool, **options: Any
) -> None:
    """Measure configs on the local GPUs, for the problems in FILES and each --shape."""
    refuse_to_overwrite(options["out"], files)
    reading = {name: options.pop(name) for name in ("shapes", *OPTION_NAMES)}
    op, params = options.pop("op"), options.pop("params")
    if bool(op) != bool(params):
        raise InputError("--op and --params go together")
    workload: list[WorkloadLike] = [OpProblem.parse(op, text) for text in params]
    serving = engine_keywords(**{name: options.pop(name) for name in ENGINE_OPTIONS}, **reading)
    workload += files if serving else [workload_from(files, **reading)]
    options |= serving
    timeouts = [Status.COMPILE_TIMEOUT, Status.RUN_TIMEOUT] if retry_timeouts else []
    if options["watch"]:
        logging.getLogger("gemmtune.tuner.tuning.watching").setLevel(logging.INFO)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = tune(*workload, retry=[*retry, *timeouts], observer=ProgressBars(), **options)
    if result.uploaded is not None:
        click.echo(f"Uploaded {result.uploaded:,} new measurements.", err=True)
    if as_json:
        print_json(result.to_json())
    else:
        print_summary(result)
    if not (result.is_complete or options["watch"]):
        raise SystemExit(EXIT_FINDINGS)
