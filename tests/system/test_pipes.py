"""A link carries any bytes both ways, and says why it broke."""

import random
import sys
from contextlib import closing

import pytest

from strop.system.pipes import Broken, Link

pytestmark = pytest.mark.wine

ECHO = """
import sys
while chunk := sys.stdin.buffer.read1():
    sys.stdout.buffer.write(chunk)
    sys.stdout.buffer.flush()
"""


def link_to(program):
    return closing(Link([sys.executable, "-S", "-c", program], lambda _: None))


def test_more_than_the_pipes_hold_goes_there_and_back():
    data = random.Random(0).randbytes(3 << 20)
    with link_to(ECHO) as link:
        link.send(b"welcome\r\nhello you\n", memoryview(data))
        assert link.line_after(b"hello", 60) == "you"
        assert link.receive(len(data), 60) == data


def test_a_program_that_ends_has_the_last_word():
    with link_to("raise SystemExit('no such device')") as link:
        link.send(bytes(1 << 20))
        with pytest.raises(Broken, match="no such device") as broken:
            link.receive(1, 60)
    assert broken.value.status == 1


def test_a_silent_program_is_given_up():
    with link_to(ECHO) as link, pytest.raises(Broken, match="no answer"):
        link.receive(1, 0.05)
