"""Reading text files however they were saved (with a BOM, in UTF-16, with any line ending), and writing text safely."""

import codecs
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

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
COMMENTS = ("#", "//")
BLANKS = " \t\r\n\ufeff\x1a\x00\xa0"  # with BOMs from joined files, DOS's end mark and a crash's zeros


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 4 and bool(start[0]) == bool(start[2]) != bool(start[1]) == bool(start[3]):
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes of a legacy encoding can only be in names and comments, where they are shown as U+FFFD."""
    try:
        with open_to_read(path) as file:
            yield io.TextIOWrapper(file, _encoding(file.peek(4)[:4]), errors="replace")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None


def content_lines(file: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Numbered lines, without blank ones and comments."""
    for number, line in enumerate(file, 1):
        if (line := line.strip(BLANKS)) and not line.startswith(COMMENTS):
            yield number, line


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            ((twice, _),) = Counter(key for key, _ in pairs).most_common(1)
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
    """Characters that are invisible, reorder text, act on a terminal or cannot be encoded are spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def escaped_json(text: str, only_ascii: bool = False) -> str:
    """The same JSON, with an escape for each character that a terminal or an editor would act on."""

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
    depth, in_string, escaped = 0, False, False
    for character in line:
        if in_string:
            in_string, escaped = escaped or character != '"', character == "\\" and not escaped
        else:
            in_string = character == '"'
            depth += (character in "[{") - (character in "]}")
            if depth <= 0:
                return False
    return True
