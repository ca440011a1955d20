"""A validated queue of groups between samplers and trainers, on SQLite, Redis or an `rlkit serve` server."""

from rlkit.errors import ConflictError, ExchangeError, LeaseExpiredError, QueueFullError
from rlkit.exchange.async_queue import AsyncLease, AsyncQueue, connect_async
from rlkit.exchange.queue import Lease, Queue, connect
from rlkit.exchange.store import PutResult, QueueLimits, QueueStats

# fmt: off
__all__ = [
    "connect", "Queue", "Lease", "connect_async", "AsyncQueue", "AsyncLease",
    "QueueLimits", "PutResult", "QueueStats",
    "ExchangeError", "QueueFullError", "ConflictError", "LeaseExpiredError",
]
# fmt: on
