#!/usr/bin/env python3
"""Write real inputs for `precision.py`: some in FOLDER/tune, and others in FOLDER/unseen.

Images are random crops of photographs, prepared as for ImageNet's classifiers. Sentences come from the docstrings of
Python's standard library, prepared as for BERT.
"""

import argparse
import ast
import math
import re
import sysconfig
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, Truncation

from strop.ir.loops import Array

SIDE = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)
SMALLEST_CROP = 0.4  # of a photograph's shorter side
FEWEST_WORDS = 5
LONGEST_SENTENCE = 128  # tokens


def crops(folder: Path, name: str, random: Random) -> Iterator[Mapping[str, Array]]:
    photographs = [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]
    while True:
        photograph = random.choice(photographs)
        side = math.floor(min(photograph.size) * random.uniform(SMALLEST_CROP, 1))
        left, top = (random.randint(0, size - side) for size in photograph.size)
        crop = photograph.resize((SIDE, SIDE), box=(left, top, left + side, top + side))
        pixels = (np.asarray(crop, np.float32) / 255 - MEAN) / DEVIATION
        yield {name: np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}


def docstring_sentences() -> list[str]:
    found = set()
    for path in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text = " ".join((ast.get_docstring(node) or "").split())
                found.update(re.findall(r"[A-Z][^.]*\.", text))
    return sorted(sentence for sentence in found if len(sentence.split()) >= FEWEST_WORDS)


def texts(tokenizer_file: Path, length: int | None, random: Random) -> Iterator[Mapping[str, Array]]:
    """Yield one sentence at a time or, given a `length`, as many as fill it."""
    settings = Tokenizer.from_file(str(tokenizer_file))
    settings.padding = None
    settings.truncation = Truncation(length or LONGEST_SENTENCE)
    tokenizer = settings.compile()
    sentences = docstring_sentences()
    random.shuffle(sentences)
    while sentences:
        text = sentences.pop()
        while length and len(tokenizer.encode(text).ids) < length:
            text += f" {sentences.pop()}"
        ids = np.array([tokenizer.encode(text).ids], np.int64)
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--photographs", type=Path, metavar="FOLDER", help="such as those of scikit-image")
    source.add_argument("--tokenizer", type=Path, metavar="FILE", help="the model's tokenizer.json")
    parser.add_argument("--name", default="x", help="of the model's input for images (%(default)s)")
    parser.add_argument("--length", type=int, help="join sentences to this many tokens")
    parser.add_argument("--tune", type=int, default=64, help="inputs to tune on (%(default)s)")
    parser.add_argument("--unseen", type=int, default=100, help="inputs to keep from tuning (%(default)s)")
    options = parser.parse_args()

    random = Random(0)
    if options.photographs:
        inputs = crops(options.photographs, options.name, random)
    else:
        inputs = texts(options.tokenizer, options.length, random)
    for part, count in (("tune", options.tune), ("unseen", options.unseen)):
        (options.folder / part).mkdir(parents=True)
        for number, feeds in enumerate(islice(inputs, count)):
            np.savez(options.folder / part / f"{number:03}.npz", allow_pickle=False, **feeds)


if __name__ == "__main__":
    main()
