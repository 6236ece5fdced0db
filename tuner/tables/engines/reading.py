"""Reads an engine's table, and picks a row from it, as the engine would."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gemmtune.tuner.errors import InputError, quote
from gemmtune.tuner.kernels.engines import Engine, Part, nearest_key
from gemmtune.tuner.tables.json_table import MAX_TABLE_BYTES, JsonTable, Member, parse_json_table
from gemmtune.tuner.text import read_text
from gemmtune.tuner.values import Knobs

from .names import TableName

# vLLM's loaders of MoE and Mamba tables drop this key. Every other loader fails on it.
VERSION_KEY = "triton_version"


@dataclass(frozen=True)
class EngineTable:
    name: TableName
    document: JsonTable

    @property
    def entries(self) -> dict[int, Member]:
        """By token count. Of two equal keys the later row counts, in the earlier one's place."""
        keyed = ((token_count(entry.name), entry) for entry in self.document.entries)
        return {tokens: entry for tokens, entry in keyed if tokens is not None}

    @property
    def rows(self) -> dict[int, Knobs]:
        return {
            tokens: Knobs.from_json(entry.value, f"{self.document.name}: the row for {tokens}")
            for tokens, entry in self.entries.items()
        }

    def row_for(self, tokens: int) -> Knobs | None:
        rows = self.rows
        return rows[nearest_key(rows, tokens)] if rows else None

    def is_read(self, key: str) -> bool:
        """Whether the loader gets past this key."""
        kernel = self.name.kernel
        drops_version = kernel.engine is Engine.VLLM and kernel.is_moe
        if kernel.part is Part.STATE_UPDATE:  # this loader skips any key that is not a number
            return True
        return token_count(key) is not None or (key == VERSION_KEY and drops_version)


def token_count(key: str) -> int | None:
    """The loaders call `int`, which also takes "016" and " 16"."""
    try:
        return int(key)
    except ValueError:
        return None


def parse_table(text: str, path: str, engine: Engine | None = None) -> EngineTable:
    """It refuses a key that the engine's loader would fail on."""
    table = EngineTable(TableName.parse(path, engine), parse_json_table(text, path))
    for entry in table.document.entries:
        if not table.is_read(entry.name):
            line, column = table.document.position(entry.start)
            raise InputError(f"{path}:{line}:{column}: {quote(entry.name)} is no token count")
    return table


def read_table(path: Path, engine: Engine | None = None) -> EngineTable:
    return parse_table(read_text(path, MAX_TABLE_BYTES).content, str(path), engine)


class Edge(NamedTuple):
    """Where the engine changes from one key's row to the next one's."""

    lower_key: int
    upper_key: int
    # The largest count that takes the lower key's row. The next count takes the upper key's.
    last_of_lower: int


def edges_between(keys: Collection[int]) -> list[Edge]:
    """Both engines take the nearest key, and of two as near, the lower if the keys ascend."""
    return [Edge(lower, upper, (lower + upper) // 2) for lower, upper in pairwise(sorted(keys))]
