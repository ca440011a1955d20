"""What passes between the stages of reading: documents, problems, entries and the caller's options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlkit.errors import Finding, Severity, check_range
from rlkit.model.base import Record
from rlkit.model.faults import MAX_POSITIONS, TOKEN_LIMIT, Location, Rules, json_path

MAX_RECORD_BYTES = 2**30


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to read. The public functions describe each field."""

    max_record_bytes: int = MAX_RECORD_BYTES
    max_positions: int = MAX_POSITIONS
    vocab_size: int | None = None
    pedantic: bool = False
    """Also report `off-schema`."""
    model: type[Record] | None = None
    """The record to expect, if it is not a group."""

    def __post_init__(self) -> None:
        for name in ("max_record_bytes", "max_positions", "vocab_size"):
            check_range(name, getattr(self, name))

    @property
    def rules(self) -> Rules:
        return Rules(min(self.vocab_size or TOKEN_LIMIT, TOKEN_LIMIT), self.max_positions, self.pedantic)


class Document(NamedTuple):
    """One parsed JSON value or table row."""

    line: int
    value: Any
    element: int | None = None
    """Its index in a JSON array, where the line alone doesn't single it out."""


class Unreadable(Exception):
    """Bytes that gave no document. A stage yields this if it can go on, and raises it if it can't."""

    def __init__(self, code: str, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.code, self.message, self.line = code, message, line


def too_large(limit: int) -> Unreadable:
    message = f"this record is larger than the limit of {limit:,} bytes"
    return Unreadable("limit", f"{message}; if that is intended, raise max_record_bytes (--max-record-bytes)")


class Problem(NamedTuple):
    """A finding that knows its place in a record, but not yet in a file."""

    code: str
    location: Location
    message: str
    severity: Severity = "error"


def warning(code: str, location: Location, message: str) -> Problem:
    return Problem(code, location, message, "warning")


Locate = Callable[[Location], tuple[int | None, Location]]


@dataclass
class Entry:
    """One record of a file, or one failure to get one."""

    file: str
    line: int | None
    record: Any = None
    """None if there is an error."""
    problems: Sequence[Problem] = field(default_factory=list)
    element: int | None = None
    locate: Locate | None = None
    """From a place in the record to the line and field that it came from, if they differ."""

    @property
    def findings(self) -> list[Finding]:
        return [self.finding(problem) for problem in self.problems]

    def finding(self, problem: Problem) -> Finding:
        line, location = self.locate(problem.location) if self.locate else (self.line, problem.location)
        where = "" if self.element is None else f" (in element {self.element} of the array)"
        return Finding(problem.code, problem.severity, self.file, line, json_path(location), problem.message + where)


def failure(file: str, error: Unreadable) -> Entry:
    return Entry(file, error.line, problems=[Problem(error.code, (), error.message)])
