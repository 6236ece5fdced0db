"""`gemmtune best`."""

from typing import Any

import click
from click.core import ParameterSource

from gemmtune.tuner.api.queries import local_answer
from gemmtune.tuner.cli.options import (
    db_option,
    device_option,
    json_option,
    problem_options,
    shape_option,
)
from gemmtune.tuner.cli.output import print_json
from gemmtune.tuner.devices import load_device
from gemmtune.tuner.errors import InputError
from gemmtune.tuner.selection import Question
from gemmtune.tuner.values import BUILTIN_KERNEL, Problem, Recommendation, TritonVersion


@click.command("best")
@device_option
@shape_option
@problem_options
@click.option("--triton", metavar="VERSION", help="Mark answers from other versions as stale.")
@click.option("--kernel", default=BUILTIN_KERNEL, show_default=True, help="The kernel's name.")
@db_option
@click.option("--server", metavar="URL", help="Ask a running service instead.")
@json_option
def command(
    device: str,
    shape: str,
    triton: str | None,
    kernel: str,
    db: str | None,
    server: str | None,
    as_json: bool,
    **fields: Any,
) -> None:
    """Give the best known config for one problem, and say where it came from."""
    problem = Problem.parse(shape, **fields)
    if server is None:
        version = TritonVersion.parse_if_given(triton)
        answer = local_answer(Question(load_device(device), problem, version, kernel), db)
    elif click.get_current_context().get_parameter_source("db") is ParameterSource.COMMANDLINE:
        raise InputError("give --db or --server, not both")
    else:
        from gemmtune.tuner.api.client import Client

        with Client(server, fallback=False) as client:
            (answer,) = client.best_many(device, [problem], triton=triton, kernel=kernel)
    if as_json:
        print_json(answer.to_json())
    else:
        _print(answer)


def _print(answer: Recommendation) -> None:
    click.echo(answer.config)
    click.echo(f"source: {answer.source} ({answer.basis}; Triton {answer.triton})")
    if answer.time_us:
        vendor = f", vendor library {answer.baseline_us:.1f} us" if answer.baseline_us else ""
        verdict = ", which is faster" if answer.vendor_is_faster else ""
        click.echo(f"time: {answer.time_us:.1f} us{vendor}{verdict}")
    if answer.stale:
        click.echo("stale: measured with another version of Triton or of the kernel")
    for warning in answer.warnings:
        click.echo(f"warning: {warning}")
