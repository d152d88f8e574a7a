"""The numbers that `agent.c` and its client share."""

import struct
from enum import IntEnum

VERSION = 3
GREETING = b"strop-agent "
REQUEST = struct.Struct("<4q")
REPLY = struct.Struct("<2q")
MOST_BLOCKS = 1 << 14
EXIT_NO_MEMORY = 71


class RequestKind(IntEnum):
    DESCRIBE = 0  # a: the payload's size
    MAP = 1  # a: size; b: whether it is guarded
    UNMAP = 2
    WRITE = 3  # a: offset; b: the payload's size
    FILL = 4  # a: the size of the payload, which is repeated
    PROTECT = 5  # a: whether it is code
    POOL = 6  # a: the bytes of a mask of the processors to keep to, which follows; b: threads
    RUN = 7  # a: the payload's size
    RESET = 8
    READ_BUFFER = 9  # in the place of a block, the number of one of the last run's buffers; a: size


class ReplyStatus(IntEnum):
    DONE = 0  # the value is the size of what follows
    KILLED = 1  # the value is a signal's number
    FAILED = 2  # the value is an errno


# Linux's numbers, which need not be this machine's.
SIGNALS = {4: "SIGILL", 5: "SIGTRAP", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 11: "SIGSEGV"}
SIGKILL = 9
SIGALRM = 14
ENOMEM = 12
