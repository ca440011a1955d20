"""The flags and the bits of output that several commands share."""

import os
import sys
from argparse import ArgumentParser, Namespace
from typing import Any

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


def use_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
