"""Working inside tinker-cookbook's training loop (0.6 to 0.8), which must be installed."""

from rlkit.cookbook.adapters import adapt
from rlkit.cookbook.recording import record

__all__ = ["adapt", "record"]
