"""`.strop` files of versions 1 and 2, which have no host function.

They are laid out like today's, though their checksum leaves out the version. A processor's file holds a table of calls
in its manifest, and a thread pool that walked that table.
Version 2 only added GPUs, whose programs are the same today.
"""

from dataclasses import replace

from strop.codegen.back_ends import back_end_of, target_of
from strop.codegen.program import Program

OLD_VERSIONS = (1, 2)
_OLD_POOL_SYMBOL = b"strop_pool_start"
_STOPPABLE_POOL_SYMBOL = b"strop_pool_watch"


def is_from_between_releases(program: Program) -> bool:
    """Whether it has a host function that cannot be stopped, which no release has written."""
    has_pool = back_end_of(target_of(program.manifest)).makes_object_code
    return has_pool and not any(_STOPPABLE_POOL_SYMBOL in code for code in program.objects[:1])


def upgraded(program: Program) -> Program:
    """Link the stored kernels again, as if they had just been compiled. Their code stays as it is."""
    kernels = tuple(code for code in program.objects if _OLD_POOL_SYMBOL not in code)
    return back_end_of(target_of(program.manifest)).complete(replace(program, objects=kernels))
