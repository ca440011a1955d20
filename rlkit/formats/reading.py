"""Reading: from a path, a stream or bytes to entries, and from entries to groups or an exception."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import IO, Literal

from rlkit.errors import ConfigurationError, refusal
from rlkit.formats.documents import documents_in
from rlkit.formats.entries import MAX_RECORD_BYTES, Entry, Options, Unreadable, failure
from rlkit.formats.loading import load
from rlkit.model.faults import MAX_POSITIONS
from rlkit.model.group import TrajectoryGroup

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]


def read_groups(
    path: StrPath,
    on_error: Literal["raise", "skip"] = "raise",
    *,
    max_record_bytes: int = MAX_RECORD_BYTES,
    max_positions: int = MAX_POSITIONS,
) -> Iterator[TrajectoryGroup]:
    """The groups in a file, validated one at a time. `"-"` is standard input.

    A bad record raises `DataValidationError`, or with `on_error="skip"` is logged and passed over.
    """
    if on_error not in ("raise", "skip"):
        raise ConfigurationError(f'on_error is {on_error!r}, expected "raise" or "skip"')
    options = Options(max_record_bytes=max_record_bytes, max_positions=max_positions)
    return groups_of(scan_path(path, options), skip=on_error == "skip")


def decode(
    data: bytes | bytearray | memoryview | str,
    *,
    max_record_bytes: int = MAX_RECORD_BYTES,
    max_positions: int = MAX_POSITIONS,
) -> list[TrajectoryGroup]:
    """The groups in what `encode` made, or in the content of any file that `read_groups` takes."""
    options = Options(max_record_bytes=max_record_bytes, max_positions=max_positions)
    stream = io.BytesIO(data.encode(errors="backslashreplace") if isinstance(data, str) else data)
    return list(groups_of(scan(stream, "<bytes>", options)))


def groups_of(entries: Iterator[Entry], *, skip: bool = False) -> Iterator[TrajectoryGroup]:
    logged: set[str] = set()
    for entry in entries:
        if entry.record is None:
            error = refusal(entry.findings)
            if not skip:
                raise error
            logger.warning("skipped %s", error)
            continue
        for problem in entry.problems:
            if problem.message not in logged and len(logged) < 100:
                logged.add(problem.message)
                logger.warning("%s", entry.finding(problem))
        yield entry.record


def scan_path(path: StrPath, options: Options) -> Iterator[Entry]:
    if path == "-":
        yield from scan(sys.stdin.buffer, "<stdin>", options)
        return
    with open(os.fspath(path), "rb") as stream:
        yield from scan(stream, os.fspath(path), options)


def scan(stream: IO[bytes], file: str, options: Options) -> Iterator[Entry]:
    """An entry for each record of a stream. Bad content gives entries too, never an exception."""
    try:
        rules = options.rules
        for document in documents_in(stream, options):
            if isinstance(document, Unreadable):
                yield failure(file, document)
            else:
                record, problems = load(document.value, options.model or TrajectoryGroup, rules)
                yield Entry(file, document.line, record, problems, document.element)
    except MemoryError:
        yield failure(file, Unreadable("limit", "a record does not fit in memory (the rest of the file was not read)"))
