"""Reading text files however they were saved (with a BOM, in UTF-16, with any line ending), and writing text safely."""

import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from strop.errors import InputError
from strop.system.files import open_to_read

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_STRING = re.compile(r'"(?:[^"\\]|\\.?)*+"?')  # of JSON; its end may be cut off
COMMENTS = ("#", "//")
BLANKS = " \t\r\n\ufeff\x1a\x00\xa0"  # with BOMs from joined files, DOS's end mark and a crash's zeros


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file in UTF-8, UTF-16 or UTF-32, with or without a BOM.

    Bytes of a legacy encoding can only be in names and comments, where they are shown as U+FFFD.
    """
    try:
        with open_to_read(path) as file:
            start = file.peek(4)[:4].removeprefix(bytes(4))  # a crash's zeros are no sign of UTF-32
            yield io.TextIOWrapper(file, json.detect_encoding(start), errors="replace")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def content_lines(file: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, leaving out blank lines and comments."""
    for number, raw_line in enumerate(file, 1):
        line = raw_line.strip(BLANKS)
        if line and not line.startswith(COMMENTS):
            yield number, line


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parse `text`, which starts at that line of that file. A fault is an `InputError` that names its place."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            twice, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            place = f", line {first_line}" if "\n" not in text else ""
            raise InputError(f"{path}{place}: the key {twice!r} appears twice in one object. Keep one.")
        return fields

    try:
        value = json.loads(text, object_pairs_hook=unique)
        if _SURROGATE.search(text):  # one without its pair is not text, and cannot be stored or compared
            return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
        return value
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{path}, {place}: not valid JSON ({error.msg}). Correct it there.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {first_line}: nested too deeply, or a number is too long.") from None


def printable(text: str) -> str:
    """Escape the characters that are invisible, reorder text, act on a terminal or cannot be encoded."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escaped_json(text: str, only_ascii: bool = False) -> str:
    """Return the same JSON, with an escape for each character that a terminal or an editor would act on."""

    def spelt(found: re.Match[str]) -> str:
        return found[0] if found[0].isprintable() and not only_ascii else json.dumps(found[0])[1:-1]

    return re.sub(r"[^\n -~]", spelt, text)


def json_document(text: str, path: Path, first_line: int = 1) -> Any:
    """Parse one JSON value that may span lines, and may have comment lines."""
    lines = ["" if line.lstrip(BLANKS).startswith(COMMENTS) else line for line in text.rstrip(BLANKS).split("\n")]
    return parse_json("\n".join(lines).replace("\ufeff", ""), path, first_line)


def json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the records of a file that has one a line, or that is one JSON array of them.

    Each comes after its place, such as "line 7" or "record 7". A last line that was cut off, as by a killed writer,
    is reported and skipped.
    """
    with open_text(path) as file:
        lines = content_lines(file)
        for count, (number, line) in enumerate(lines):
            if count == 0 and line.startswith("["):
                records = json_document(f"{line}\n{file.read()}", path, number)
                yield from ((f"record {position}", record) for position, record in enumerate(records, 1))
                return
            try:
                record = parse_json(line, path, number)
            except InputError:
                if count == 0 or not _is_unfinished(line) or next(lines, None):
                    raise
                warnings.warn(f"{path}, line {number}: the last line is cut off, and was skipped.", stacklevel=1)
                return
            yield f"line {number}", record


def _is_unfinished(line: str) -> bool:
    """Whether it opens an object or a list that it never closes."""
    depth = 0
    for character in _STRING.sub("", line):
        if character in "[{":
            depth += 1
        elif character in "]}":
            depth -= 1
        if depth <= 0:
            return False
    return depth > 0
