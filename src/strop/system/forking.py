"""Staying right when the user's program forks. Windows has no forks."""

import os
import sys
import threading
from collections.abc import Callable

# Hold this while using LLVM. A fork waits for it, or else the child would inherit LLVM's own locks from a thread that
# does not exist there, and could never take them.
compiling = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


def call_in_forked_child(function: Callable[[], object]) -> None:
    """From now on, call `function` in the child process after each fork."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)
