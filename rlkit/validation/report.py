"""`validate` and its report. Findings are data here; printing them is the command line's job."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from rlkit.errors import Finding
from rlkit.formats.entries import MAX_RECORD_BYTES, Entry, Options, warning
from rlkit.formats.reading import StrPath, scan_path
from rlkit.formats.schemas import model_named
from rlkit.model.faults import MAX_POSITIONS
from rlkit.validation.checks import check_record

MAX_LISTED = 10_000
"""How many findings of one code a report lists. The counts go on."""


@dataclass
class Report:
    """What `validate` found."""

    strict: bool = False
    files: int = 0
    records: int = 0
    """Valid or not."""
    errors: int = 0
    warnings: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    """All findings, by code."""
    findings: list[Finding] = field(default_factory=list, repr=False)
    """In the order of the input, up to 10,000 of each code."""

    @property
    def valid(self) -> bool:
        """Whether there is no error, and under `strict` no warning either."""
        return not self.errors and not (self.strict and self.warnings)

    def to_dict(self) -> dict[str, Any]:
        """What `rlkit validate --output-format json` prints."""
        totals = {name: getattr(self, name) for name in ("valid", "files", "records", "errors", "warnings")}
        return totals | {"findings": [asdict(finding) for finding in self.findings]}


def validate(
    path: StrPath | Iterable[StrPath],
    *,
    strict: bool = False,
    vocab_size: int | None = None,
    schema: str | None = None,
    max_record_bytes: int = MAX_RECORD_BYTES,
    max_positions: int = MAX_POSITIONS,
) -> Report:
    """Check every record of one or more files. Bad data gives findings; a file that won't open, `OSError`.

    `schema` names the record to expect, if it is not a group.
    """
    options = Options(
        max_record_bytes=max_record_bytes,
        max_positions=max_positions,
        vocab_size=vocab_size,
        pedantic=True,
        model=model_named(schema) if schema else None,
    )
    report = Report(strict)
    for _ in inspect([path] if isinstance(path, str | os.PathLike) else path, options, report):
        pass
    return report


def inspect(paths: Iterable[StrPath], options: Options, report: Report) -> Iterator[Entry]:
    """Each entry of the files with its warnings added, tallied in `report` on the way."""
    for path in paths:
        report.files += 1
        entry = None
        for entry in scan_path(path, options):
            entry.problems = [*entry.problems, *check_record(entry.record)]
            tally(report, entry)
            yield entry
        if entry is None:
            problem = warning("no-records", (), "the file holds no records; did its writer stop before the first?")
            tally(report, Entry("<stdin>" if path == "-" else os.fspath(path), None, problems=[problem]))


def tally(report: Report, entry: Entry) -> None:
    report.records += entry.line is not None
    for problem in entry.problems:
        report.errors += problem.severity == "error"
        report.warnings += problem.severity == "warning"
        report.counts[problem.code] += 1
        if report.counts[problem.code] <= MAX_LISTED:
            report.findings.append(entry.finding(problem))
