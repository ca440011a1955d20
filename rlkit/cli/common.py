"""The flags and the bits of output that several commands share."""

import io
import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from typing import Any

from rlkit.errors import ConfigurationError
from rlkit.formats.entries import MAX_RECORD_BYTES
from rlkit.model.faults import MAX_POSITIONS


def add_input_arguments(parser: ArgumentParser, count: Any = "+") -> None:
    parser.add_argument("files", nargs=count, metavar="FILE", help="a dump, or - for standard input")
    reading = parser.add_argument_group("reading")
    reading.add_argument(
        "--max-record-bytes", type=int, default=MAX_RECORD_BYTES, metavar="N", help="after decompression; default 2^30"
    )
    reading.add_argument(
        "--max-positions", type=int, default=MAX_POSITIONS, metavar="N", help="held in memory a record; default 2^28"
    )


def input_options(options: Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("max_record_bytes", "max_positions")}


def add_output_format(parser: ArgumentParser) -> None:
    parser.add_argument("--output-format", choices=["text", "json"], default="text", help="default: text")


def refuse_overwriting(inputs: list[str], output: str) -> None:
    if not os.path.exists(output):
        return
    for path in inputs:
        with suppress(io.UnsupportedOperation):
            if os.path.samestat(os.fstat(sys.stdin.fileno()) if path == "-" else os.stat(path), os.stat(output)):
                raise ConfigurationError(f"{output} is also an input; write to another file")


def use_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
