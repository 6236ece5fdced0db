"""What a table format offers. A format is one file, or a folder of files that are merged into."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmtune.tuner.results import Standings
from gemmtune.tuner.values import Device


@dataclass(frozen=True)
class Table:
    text: str
    # The notes say what was left out, and what a reader could mistake.
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class TableFormat:
    # It takes the standings of every problem that has a winner.
    write: Callable[[Sequence[Standings]], Table]
    is_for_one_device: bool = False


class Entry(NamedTuple):
    """One key of a file, spelled as the format writes it, with its line."""

    key: str
    value: Any
    line: int


@dataclass(frozen=True)
class Destination:
    device: Device
    # The user can give the driver's name for the card, in place of the catalogue's.
    device_name: str | None = None
    # The directions call the folder by this name.
    folder: str = "FOLDER"
    # This returns the entries of the file that is already at a path in the folder, if any.
    existing: Callable[[str], Sequence[Entry]] = lambda path: ()


@dataclass(frozen=True)
class Folder:
    # This maps each path in the folder to the file's text.
    files: Mapping[str, str]
    notes: Sequence[str] = ()
    # These tell the user how to make the other tool read the files.
    directions: Sequence[str] = ()


@dataclass(frozen=True)
class FolderFormat:
    """A format that is a folder of files, all for one device."""

    # The format holds the results of these kernels.
    kernels: tuple[str, ...]
    # It takes the standings of every problem that has a winner.
    write: Callable[[Sequence[Standings], Destination], Folder]
    # It takes a file's text and path, and raises InputError if the other tool could not read it.
    read: Callable[[str, str], Sequence[Entry]]
    # It returns the driver's name for the card in a file's name, or raises InputError.
    card_of: Callable[[str], str]
    # For these kernels the format may use a config that did not win.
    needs_runners_up: tuple[str, ...] = ()
