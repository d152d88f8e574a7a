"""Limits on a graph's size. They lie far above real models, and are checked before anything is allocated."""

from strop.errors import UnsupportedError
from strop.ir.sizes import range_of, surely
from strop.ir.tensor import TensorType
from strop.system.host import usable_memory

MOST_NODES = 1_000_000  # with every function expanded
HIGHEST_RANK = 16
MOST_BYTES = usable_memory()  # of one tensor, of the computed constants together, and of the arena


def check_nodes(count: int) -> None:
    if count > MOST_NODES:
        raise UnsupportedError(f"the model expands to more than {MOST_NODES:,} nodes. Split it with --outputs")


def check_bytes(nbytes: int, subject: str) -> None:
    if surely(nbytes > MOST_BYTES):  # open sizes are checked in each run
        least_bytes, _ = range_of(nbytes)
        raise UnsupportedError(
            f"{subject} would take {least_bytes:,} bytes, and this process may use {MOST_BYTES:,}. Use smaller shapes"
        )


def check_tensor(tensor: TensorType) -> None:
    if len(tensor.shape) > HIGHEST_RANK:
        raise UnsupportedError(f"a tensor has {len(tensor.shape)} axes, and {HIGHEST_RANK} are the most. Merge some")
    if surely(tensor.nbytes > MOST_BYTES):  # every node passes through here, so the words are made only when needed
        check_bytes(tensor.nbytes, f"a tensor of {tensor}")
