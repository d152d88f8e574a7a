"""Command lines on Windows, where only double quotes group words, and a backslash belongs to a path."""

import glob
import os
import re
import shlex

_PLAIN_WORD = re.compile(r"[\w+=:./\\-]+")


def quote(word: str) -> str:
    """Return a word as a user must type it, in cmd.exe or in PowerShell."""
    if _PLAIN_WORD.fullmatch(word):
        return word
    # Backslashes are doubled before a quote, and so before the closing one too.
    doubled = re.sub(r'(\\+)(?="|\Z)', r"\1\1", word)
    return '"' + doubled.replace('"', '\\"') + '"'


def expand_wildcards(word: str) -> list[str]:
    """Return the files that a word with `*` or `?` stands for, or else the word. Windows's shells leave that to us."""
    # Brackets are common in names, and are no wildcards here.
    pattern = os.path.expanduser(word).replace("[", "[[]")
    matches = sorted(glob.glob(pattern)) if "*" in word or "?" in word else []
    return matches or [word]


def split(command: str) -> list[str]:
    """Return the words of a command line. Raises `ValueError` if a quote is not closed."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split = True
    words.commenters = words.escape = ""
    words.quotes = '"'
    return list(words)
