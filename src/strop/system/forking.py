"""A fork waits for this lock, or the child would inherit LLVM's locks from a thread that it does not have."""

import os
import threading

compiling = threading.RLock()
os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)
