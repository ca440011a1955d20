"""Private. The records and their invariants: pydantic and numpy, with no I/O and no async."""
