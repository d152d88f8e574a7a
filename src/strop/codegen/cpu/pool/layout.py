"""The memory of a pool. Fields share a cache line only if the same thread writes them at about the same time."""

from strop.codegen.cpu.blocks import Blocks
from strop.codegen.cpu.systems.interface import LOCK_WORDS
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import Expr, Index, apply, equal
from strop.ir.functions import Field, Structure, moved
from strop.targets.host import MOST_THREADS

MOST_ITEMS = (1 << 32) - 1  # of one stage
SLEEPERS_A_WORD = 32
# An announcement, and the claims of a slot, each have a stage's number above this many bits. That part is its *tag*.
TAG_SHIFT = 24


class PoolInterface(Structure):
    """The start of a pool, which is all that a host function sees of it.

    So a host function imports nothing but its kernels, and runs on the pool of any release. `.strop` files depend on
    this layout: add fields only at its end.
    """

    launch = Field(POINTER)  # these five hold the functions of the same names in `entries.py` and `stopping.py`
    allocate = Field(POINTER)
    copy = Field(POINTER)
    must_stop = Field(POINTER)
    end_run = Field(POINTER)
    threads = Field(INDEX)
    scratch = Field(POINTER, on_new_line=True)
    scratch_stride = Field(INDEX)


class Slot(Structure):
    """What belongs to one thread. The caller of the host function is thread 0."""

    claims = Field(INDEX)  # on its share of the latest stage that it had one of; see `sharing.py`
    pool = Field(POINTER, on_new_line=True)
    number = Field(INDEX)
    thread = Field(POINTER)  # null if there is none
    piece_time = Field(INDEX)  # when its last piece ended, by the rough clock
    mutex = Field(INDEX, LOCK_WORDS, on_new_line=True)
    condition = Field(INDEX, LOCK_WORDS)
    _next = Field(INDEX, 0, on_new_line=True)


class Pool(PoolInterface):
    # The latest stage that was shared. With the two fields before them, these fill one line of 64 bytes.
    announcement = Field(INDEX)  # its tag, plus its *width*: the number of threads that take part
    stage = Field(POINTER)
    arguments = Field(POINTER)
    items = Field(INDEX)
    cycles = Field(INDEX)
    stage_stride = Field(INDEX)  # of its threads' scratch

    is_stopping = Field(INDEX, on_new_line=True)
    is_closing = Field(INDEX)
    wanted = Field(INDEX, on_new_line=True)  # the threads that this run keeps awake; 0 between runs
    sleepers = Field(INDEX, MOST_THREADS // SLEEPERS_A_WORD, on_new_line=True)  # a bit for each thread

    # Only the thread that called the host function uses these.
    blocks = Field(INDEX, Blocks.nbytes // INDEX.bytes, on_new_line=True)
    hook = Field(POINTER)  # or null
    hook_time = Field(INDEX)  # when to ask it next, by the rough clock; 0 until this run has read that clock
    kernel_times = Field(POINTER)  # null unless runs are timed
    last_time = Field(INDEX)  # when the last stage of this run ended, or 0
    last_tag = Field(INDEX)
    widest = Field(INDEX)  # of the stages that the latest run has shared

    slots = Field(INDEX, 0, on_new_line=True)

    def slot(self, number: Index) -> Slot:
        return Slot(moved(self.slots.address, number * Slot.nbytes))


def pool_bytes(threads: Expr) -> Expr:
    return Pool.nbytes + threads * Slot.nbytes


def tag_of(word: Expr) -> Expr:
    return apply("and", word, -1 << TAG_SHIFT)


def width_of(announcement: Expr) -> Expr:
    return apply("and", announcement, (1 << TAG_SHIFT) - 1)


def is_set(flag: Expr) -> Expr:
    return ~equal(flag, 0)
