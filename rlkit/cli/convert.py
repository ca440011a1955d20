"""`rlkit convert`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from rlkit.cli.common import add_input_arguments, input_options, plural, refuse_overwriting
from rlkit.errors import printable
from rlkit.formats.reading import read_groups
from rlkit.formats.writing import encode, write_groups
from rlkit.model.group import TrajectoryGroup

EXAMPLE = "rlkit convert step_*.jsonl -o run.parquet"


def add_arguments(parser: ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        help="a .jsonl or .json (each with an optional .gz or .zst), .arrow or .parquet file, or - for standard output",
    )
    parser.add_argument("--plain", action="store_true", help="repeat every prompt in full: the cookbook's form")
    parser.add_argument("--skip-invalid", action="store_true", help="report bad records and go on, instead of failing")


def run(options: Namespace) -> int:
    count = 0

    def groups() -> Iterator[TrajectoryGroup]:
        nonlocal count
        for group in read_groups(options.files, "skip" if options.skip_invalid else "raise", **input_options(options)):
            count += 1
            yield group

    if options.output == "-":
        sys.stdout.buffer.writelines(encode([group], compact=not options.plain) for group in groups())
        return 0
    refuse_overwriting(options.files, options.output)
    write_groups(options.output, groups(), compact=not options.plain)
    size = plural(os.path.getsize(options.output), "byte")
    print(f"wrote {plural(count, 'group')} to {printable(options.output)} ({size})", file=sys.stderr)
    return 0
