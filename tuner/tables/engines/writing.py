"""Turns winners into the files that an engine looks for."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from gemmtune.tuner.errors import InputError
from gemmtune.tuner.kernels.engines import (
    KERNELS,
    Engine,
    EngineKernel,
    Part,
    nearest_key,
)
from gemmtune.tuner.kernels.engines.backends import possible_backends
from gemmtune.tuner.kernels.engines.kernels import (
    BLOCK_M,
    TILE_KNOBS,
    key_of,
    unpaired,
    usual_counts,
)
from gemmtune.tuner.results import Standings
from gemmtune.tuner.tables.base import Destination, Entry, Folder, FolderFormat
from gemmtune.tuner.tables.carrying import commonest_triton
from gemmtune.tuner.values import TritonVersion

from .advice import backend_notes, directions
from .cards import checked_driver_name, driver_names
from .claims import Claim, claims_by_table
from .names import TableName
from .reading import VERSION_KEY, parse_table, token_count

Rows = dict[int, dict[str, Any]]

# A row is likely to be bad at a token count that is this many times its key, or this many less.
_TOO_FAR = 2


def engine_format(engine: Engine) -> FolderFormat:
    return FolderFormat(
        tuple(name for name, kernel in KERNELS.items() if kernel.engine is engine),
        partial(_write, engine),
        partial(_read, engine),
        lambda name: TableName.parse(name, engine).card,
        needs_runners_up=(EngineKernel(engine, Part.MOE_DOWN).name,),
    )


def path_in_folder(name: TableName, triton: TritonVersion) -> str:
    """SGLang keeps its MoE tables apart by the Triton that they were tuned with."""
    if name.kernel.engine is Engine.SGLANG and name.kernel.is_moe:
        return f"configs/triton_{str(triton).replace('.', '_')}/{name}"
    return str(name)


def _read(engine: Engine, text: str, path: str) -> list[Entry]:
    document, entries = parse_table(text, path, engine).document, []
    for member in document.entries:
        tokens, (line, column) = token_count(member.name), document.position(member.start)
        if tokens is not None and member.row is None:
            raise InputError(f"{path}:{line}:{column}: the row for {tokens} is not an object")
        key = member.name if tokens is None else str(tokens)
        entries.append(Entry(key, member.value, line))
    return entries


def _write(engine: Engine, found: Sequence[Standings], destination: Destination) -> Folder:
    card, *other_cards = driver_names(engine, destination.device)
    claims, notes = claims_by_table(
        engine, found, checked_driver_name(engine, destination.device_name or card)
    )
    files: dict[str, str] = {}
    named = []
    for name, claim in claims.items():
        if made := _Layer(name, claim, destination, notes).files():
            files |= made
            named.append(name)
    if files and other_cards and not destination.device_name:
        notes.append(
            f"the files are named for {card}: if the engine's log says {' or '.join(other_cards)}, "
            "give that as the device name"
        )
    device = destination.device
    backends = {name: possible_backends(engine, claims[name].shape, device) for name in named}
    told = [*directions(engine, named, destination.folder), *backend_notes(backends, device)]
    return Folder(files, notes, told)


class _Layer:
    """One layer's table, and its `_down` table if it has one."""

    def __init__(
        self, name: TableName, claim: Claim, destination: Destination, notes: list[str]
    ) -> None:
        self._name, self._claim, self._destination, self._notes = name, claim, destination, notes
        self._triton = commonest_triton(claim.standings)
        # Each key's up row, and the down row that it won with, if it had one of its own.
        self._winners = {
            key: unpaired(found.ranked[0].config.to_json()) for key, found in claim.up.items()
        }

    def files(self) -> dict[str, str]:
        name, claim = self._name, self._claim
        kept = self._existing(name)
        up = kept | {key: _ordered(self._winners[key][0]) for key in claim.up}
        if not up:
            self._notes.append(f"left out the down rows of {name}, since it has no up rows")
            return {}
        files: dict[str, str] = {}
        if claim.up:
            self._remark_on(name, up, kept.keys() - claim.up.keys())
            files |= self._file(name, up)
        if name.kernel.is_moe and (down := self._down_rows(dict(sorted(up.items())))):
            files |= self._file(name.with_part(Part.MOE_DOWN), down)
        return files

    def _down_rows(self, up: Rows) -> Rows:
        """The down table gets every key of the up table, so that both change rows together.

        The routing is padded once, so an engine runs a down row at the up row's BLOCK_SIZE_M.
        """
        name = self._name.with_part(Part.MOE_DOWN)
        kept, rows, unfit = self._existing(name), {}, []
        partners = {tokens: down for tokens, (_, down) in self._winners.items() if down}
        # Without a down table of ours, SGLang would run its own beside rows that it never met.
        hides_one = name.kernel.engine is Engine.SGLANG and name.is_shipped
        if not (kept or partners or hides_one or self._claim.down):
            return {}
        for tokens in sorted({*up, *kept, *self._claim.down}):
            up_row = up[nearest_key(up, tokens)]
            height = up_row.get(BLOCK_M, 0)
            if winner := self._claim.down_winner(tokens, height):
                rows[tokens] = _ordered(winner.config.to_json())
            elif tokens in partners:
                rows[tokens] = _ordered(partners[tokens])
            elif tokens in kept and kept[tokens].get(BLOCK_M, height) == height:
                rows[tokens] = kept[tokens]
            else:
                # With TMA off, SGLang runs this as it would the up row, and vLLM runs that itself.
                rows[tokens] = up_row | {"USE_TMA": False}
                unfit += [tokens] * (tokens in kept or tokens in self._claim.down)
        if unfit:
            self._notes.append(
                f"{name}: no down row has the up row's {BLOCK_M} at {_listed(unfit)} tokens, so "
                "the up row stands there"
            )
        return rows

    def _remark_on(self, name: TableName, rows: Rows, kept: Iterable[int]) -> None:
        remarks = []
        if kept := sorted(kept):
            remarks.append(f"kept its rows for {_listed(kept)} tokens, which were not measured")
        shape = self._claim.shape
        usual = {m: m * key_of(shape) for m in usual_counts(shape)}
        nearest = {m: sorted((key, nearest_key(sorted(rows), key))) for m, key in usual.items()}
        if far := [m for m, (low, high) in nearest.items() if high > _TOO_FAR * low]:
            remarks.append(
                f"no key is near {_listed(far)} tokens, where the engine will take a distant "
                "key's row in place of its default: tune those counts too"
            )
        tritons = {found.ranked[0].toolchain.triton for found in self._claim.standings}
        if len(tritons) > 1:
            remarks.append(f"its rows were measured under Triton {_listed(sorted(tritons))}")
        self._notes += (f"{name}: {remark}" for remark in remarks)

    def _entries(self, name: TableName) -> Sequence[Entry]:
        return self._destination.existing(path_in_folder(name, self._triton))

    def _existing(self, name: TableName) -> Rows:
        entries = self._entries(name)
        return {int(e.key): e.value for e in entries if token_count(e.key) is not None}

    def _file(self, name: TableName, rows: Rows) -> dict[str, str]:
        """Older releases of vLLM fail on the version key, so only a file that had it gets it."""
        table: dict[str, Any] = {}
        if any(entry.key == VERSION_KEY for entry in self._entries(name)):
            table[VERSION_KEY] = str(self._triton)
        table |= {str(tokens): rows[tokens] for tokens in sorted(rows)}
        return {path_in_folder(name, self._triton): json.dumps(table, indent=4) + "\n"}


def _ordered(knobs: Mapping[str, Any]) -> dict[str, Any]:
    """In the order of the engines' own files, so that a diff against one is short."""
    first = (*TILE_KNOBS, "num_warps", "num_stages")
    return {name: knobs[name] for name in (*first, *knobs) if name in knobs}


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))
