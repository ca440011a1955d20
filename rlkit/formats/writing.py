"""Writing: from groups to bytes or to a file, in the format that its name asks for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from rlkit.errors import ConfigurationError
from rlkit.formats.blocks import Compression, compress
from rlkit.formats.files import append_lines, replacing
from rlkit.formats.json_write import json_array, json_lines
from rlkit.formats.reading import StrPath
from rlkit.model.group import each_checked
from rlkit.model.protocols import GroupLike

COMPRESSIONS: dict[str, Compression] = {".gz": "gzip", ".zst": "zstd"}
_LINES = (".jsonl", ".ndjson")


def encode(groups: Iterable[GroupLike], format: Literal["json"] = "json", *, compact: bool = True) -> bytes:
    """The groups as JSON Lines. `compact=False` gives the cookbook's form."""
    if format != "json":
        raise ConfigurationError(f'format is {format!r}, expected "json"')
    return b"".join(json_lines(each_checked(groups), compact))


def write_groups(path: StrPath, groups: Iterable[GroupLike], compact: bool = True, append: bool = False) -> None:
    """Write the groups as they come. If anything fails, the file stays as it was.

    The suffix picks the format: `.jsonl`, or `.json` for one array, each with an optional `.gz`
    or `.zst`. `compact=False` gives the cookbook's form. Only JSON Lines can be appended to.
    """
    path = Path(path)
    suffix, compression = format_of(path)
    if append and suffix not in _LINES:
        raise ConfigurationError(f"can't append to {path}: only JSON Lines (.jsonl) can grow")
    lines = json_lines(each_checked(groups), compact)
    if append:
        append_lines(path, lines, compression)
        return
    with replacing(path) as stream:
        stream.writelines(compress(json_array(lines) if suffix == ".json" else lines, compression))


def format_of(path: Path) -> tuple[str, Compression | None]:
    """The suffix that names the format, and the compression around it."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    suffix = (path.with_suffix("") if compression else path).suffix.lower() or ".jsonl"
    if suffix not in (*_LINES, ".json"):
        raise ConfigurationError(f"can't tell a format from the name {path}: end it in .jsonl or .json")
    return suffix, compression
