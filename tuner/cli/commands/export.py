"""`gemmtune export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from gemmtune.tuner.cli.options import (
    chosen_device,
    results_device_option,
)
from gemmtune.tuner.cli.output import warn, write_output
from gemmtune.tuner.cli.store_options import extract_from, source_options, standings_from
from gemmtune.tuner.errors import InputError, did_you_mean, printable, quote
from gemmtune.tuner.results.standings import Standings, champions
from gemmtune.tuner.selection.extract import Extract
from gemmtune.tuner.tables import FOLDER_FORMATS, TABLE_FORMATS
from gemmtune.tuner.tables.folders import export_folder
from gemmtune.tuner.values import AUTO_KERNEL, DEFAULT_KERNEL, REPLAYED, Measurement, Problem

_OF_ANY_KERNEL = ("json", "csv")


@click.command("export")
@click.argument("results", nargs=-1, type=Path)
@click.option(
    "--format",
    "style",
    type=click.Choice([*TABLE_FORMATS, *FOLDER_FORMATS]),
    default="json",
    show_default=True,
)
@results_device_option
@click.option(
    "--kernel",
    help="For json and csv: only this kernel's winners, or with auto the best built-in kernel's.",
)
@click.option(
    "--device-name", help="The card's name in an engine's log, if it is not the usual one."
)
@click.option(
    "--out", type=Path, help="The file to write, or an engine's folder.  [default: stdout]"
)
@source_options
def command(
    results: Sequence[Path],
    style: str,
    device: str | None,
    kernel: str | None,
    device_name: str | None,
    out: Path | None,
    **source: Any,
) -> None:
    """Write the winners of RESULTS or a store for another tool. With neither, the shipped ones."""
    if kernel and style not in _OF_ANY_KERNEL:
        raise InputError(f"--kernel is for the formats {' and '.join(_OF_ANY_KERNEL)}")
    shipped_filter = None if kernel else _is_plain
    extract = extract_from(results, out, shipped_filter=shipped_filter, **source)
    if style in FOLDER_FORMATS:
        _export_folder(style, extract, device, device_name, out)
        return
    if device_name:
        raise InputError(f"--device-name is for the formats {' and '.join(FOLDER_FORMATS)}")
    table_format = TABLE_FORMATS[style]
    name = None
    if device or table_format.is_for_one_device:
        name = chosen_device(extract.measurements, device).name
    winners = [found for found in standings_from(extract, name) if found.winner]
    if style in _OF_ANY_KERNEL:
        winners = _of_kernel(winners, kernel) if kernel else _without_challengers(winners)
    table = table_format.write(winners)
    for note in table.notes:
        warn(note)
    write_output(out, table.text)


def _is_plain(record: Measurement) -> bool:
    """Released scripts read every shipped row as a plain GEMM of the default kernel."""
    return isinstance(record.problem, Problem) and record.toolchain.kernel == DEFAULT_KERNEL


def _of_kernel(winners: Sequence[Standings], kernel: str) -> list[Standings]:
    if kernel == AUTO_KERNEL:
        return champions(winners)
    if chosen := [found for found in winners if found.subject.kernel == kernel]:
        return chosen
    hint = did_you_mean(kernel, sorted({found.subject.kernel for found in winners}))
    raise InputError(f"the results have no winner of a kernel named {quote(kernel)}{hint}")


def _without_challengers(winners: Sequence[Standings]) -> list[Standings]:
    """A script that runs `tune` and then `export` counts on one row for each problem."""
    subjects = {found.subject for found in winners}
    kept, left_out = [], set()
    for found in winners:
        kernel = found.subject.kernel
        default = REPLAYED + DEFAULT_KERNEL if kernel.startswith(REPLAYED) else DEFAULT_KERNEL
        if found.is_challenger and found.subject._replace(kernel=default) in subjects:
            left_out.add(kernel)
        else:
            kept.append(found)
    if left_out:
        warn(f"left out {' and '.join(sorted(left_out))} where gemm has a winner; see --kernel")
    return kept


def _export_folder(
    style: str,
    extract: Extract,
    device: str | None,
    device_name: str | None,
    out: Path | None,
) -> None:
    if out is None:
        raise InputError(f"the {style} format is a folder of files: name one with --out")
    card = chosen_device(extract.measurements, device)
    winners = [standings for standings in standings_from(extract, card.name) if standings.winner]
    export = export_folder(FOLDER_FORMATS[style], winners, out, card, device_name)
    for note in export.notes:
        warn(note)
    for line in (*(f"wrote {file}" for file in export.files), *export.directions):
        click.echo(printable(line))
