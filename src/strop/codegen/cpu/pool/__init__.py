"""The thread pool: the threads that run a program's stages, and the memory that lasts from run to run.

Every function here is generated code, which needs only the system's C library. A pool serves one run at a time.

    layout.py     the memory that the threads share
    entries.py    what the pool's owner and a host function call
    width.py      how many threads take part in a stage
    sharing.py    how those threads divide its work items
    workers.py    waiting for a stage, sleeping and waking
    stopping.py   running items so that a run can be stopped
"""

from strop.codegen.cpu.pool.entries import (
    POOL_FUNCTIONS,
    strop_pool_create,
    strop_pool_free,
    strop_pool_interrupt,
    strop_pool_stop,
    strop_pool_time,
    strop_pool_watch,
)
from strop.codegen.cpu.pool.layout import MOST_ITEMS, PoolInterface
from strop.codegen.cpu.pool.stopping import HOOK_NANOSECONDS

__all__ = [
    "HOOK_NANOSECONDS",
    "MOST_ITEMS",
    "POOL_FUNCTIONS",
    "PoolInterface",
    "strop_pool_create",
    "strop_pool_free",
    "strop_pool_interrupt",
    "strop_pool_stop",
    "strop_pool_time",
    "strop_pool_watch",
]
