"""`gemmtune best`."""

from typing import Any

import click

from gemmtune.tuner.cli.options import (
    any_problem_options,
    asked_problem,
    device_option,
    json_option,
)
from gemmtune.tuner.cli.output import print_json
from gemmtune.tuner.cli.space_options import rules_option, xla_option
from gemmtune.tuner.cli.store_options import opened, snapshot_option, store_options
from gemmtune.tuner.errors import printable
from gemmtune.tuner.fleet.backend import DEFAULT_TIMEOUT_SECONDS
from gemmtune.tuner.fleet.queries import best_from
from gemmtune.tuner.kernels import SpaceOptions, baseline_name
from gemmtune.tuner.space import Rules, XlaRelease
from gemmtune.tuner.values import DEFAULT_KERNEL, Recommendation


@click.command("best")
@device_option
@any_problem_options
@click.option("--triton", metavar="VERSION", help="Mark answers from other versions as stale.")
@click.option(
    "--kernel",
    default=DEFAULT_KERNEL,
    show_default=True,
    help="A kernel's name, or auto for the best of the built-in ones.",
)
@rules_option
@xla_option
@store_options
@snapshot_option
@json_option
def command(
    device: str,
    triton: str | None,
    kernel: str,
    rules: Rules,
    xla: XlaRelease | None,
    db: str | None,
    server: str | None,
    snapshot: str | None,
    as_json: bool,
    **fields: Any,
) -> None:
    """Give the best known config for one problem, and say where it came from."""
    problem, spelling = asked_problem(**fields), fields["dtype"]
    with opened(db, server, snapshot, DEFAULT_TIMEOUT_SECONDS) as backend:
        answer = best_from(
            backend, device, problem, triton, kernel, SpaceOptions(rules, xla).release, spelling
        )
    if as_json:
        print_json(answer.to_json())
    else:
        _print(answer, kernel)


def _print(answer: Recommendation, asked: str) -> None:
    click.echo(answer.config)
    if answer.hint:
        click.echo(f"hint for XLA {printable(answer.xla)}: {printable(answer.hint)}")
    if answer.kernel != asked:
        click.echo(f"kernel: {printable(answer.kernel)}")
    click.echo(f"source: {answer.source} ({printable(answer.basis)}; Triton {answer.triton})")
    if answer.time_us:
        peer = baseline_name(answer.kernel, answer.op)
        baseline = f", {peer} {answer.baseline_us:.1f} us" if answer.baseline_us else ""
        verdict = ", which beats this config" if answer.vendor_is_faster else ""
        click.echo(f"time: {answer.time_us:.1f} us{baseline}{verdict}")
    elif answer.prefer_vendor:
        click.echo("prefer the vendor library: this config is not expected to beat it clearly")
    if answer.faster_kernel:
        click.echo(f"faster kernel: {printable(answer.faster_kernel)} (ask with --kernel auto)")
    if answer.snapshot:
        click.echo(f"snapshot: {printable(answer.snapshot)}")
    if answer.stale:
        click.echo("stale: measured with another version of Triton or of the kernel")
    for warning in answer.warnings:
        click.echo(f"warning: {printable(warning)}")
