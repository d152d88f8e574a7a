#!/usr/bin/env python3
"""Transcribe a clip with Whisper in Strop and in ONNX Runtime, compare the words, and print the times in Markdown.

    python benchmarks/whisper.py encoder_model.onnx decoder_model_merged.onnx tokenizer.json --threads 1,2

The three files are those of a multilingual Whisper, such as Xenova/whisper-tiny. The clip is a 16-bit .wav file of
English speech, up to 30 seconds long. Without --clip, `espeak-ng` speaks one. Each engine runs in a process of its own,
on the same spectrogram, and decodes greedily. The times are those of the quickest of several transcriptions.
"""

import argparse
import multiprocessing
import os
import subprocess
import time
import wave
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from arguments import thread_list
from markdown_tables import hardware, heading, row
from scipy.signal import resample_poly
from tokenizers import Tokenizer

import strop
from strop.ir.loops import Array

SPEECH = (
    "The train left the station early in the morning, and followed the river to the north. "
    "Most of the people were reading or sleeping, but a few children watched the fields go by. "
    "At twelve o'clock we stopped in a small town, where we bought some bread, cheese and coffee. "
    "When we finally reached the mountains, it was already dark, and it had started to rain."
)
START = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
END = "<|endoftext|>"
MOST_TOKENS = 224
RATE, WINDOW, HOP, FRAMES = 16000, 400, 160, 3000
ENGINES = ("onnxruntime", "strop", "strop with a state")

Step = Callable[[Array], Array]  # from new tokens to their logits


class Transcript(NamedTuple):
    tokens: list[int]
    encoder: float  # seconds
    first_step: float
    other_steps: float

    @property
    def seconds(self) -> float:
        return self.encoder + self.first_step + self.other_steps


def read_tokenizer(path: Path) -> Any:
    return Tokenizer.from_file(str(path)).compile()


def read_clip(path: Path) -> Array:
    with wave.open(str(path)) as clip:
        if clip.getsampwidth() != 2:
            raise SystemExit(f"{path} does not have samples of 16 bits. Convert it.")
        samples = np.frombuffer(clip.readframes(clip.getnframes()), "<i2").reshape(-1, clip.getnchannels())
        return np.asarray(resample_poly(samples.mean(1) / 32768, RATE, clip.getframerate()))


def mel_filters(bands: int) -> Array:
    """Triangles of equal area, evenly spaced on a scale that is linear up to 1 kHz and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    frequencies = np.fft.rfftfreq(WINDOW, 1 / RATE)
    corners = (edges[band : band + 3] for band in range(bands))
    return np.array([np.interp(frequencies, own, [0, 2 / (own[2] - own[0]), 0]) for own in corners])


def spectrogram(sound: Array, bands: int) -> Array:
    sound = np.pad(sound, (0, FRAMES * HOP))[: FRAMES * HOP]
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound, WINDOW // 2, "reflect"), WINDOW)[::HOP][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(WINDOW + 1)[:-1])) ** 2
    levels = np.log10(np.maximum(mel_filters(bands) @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)[None]


def plain_steps(decoder: Any, encoded: Array) -> Step:
    """Feed each `present` back as its `past`. The encoder's are written by the first step alone."""
    shapes = {entry.name: entry.shape for entry in decoder.get_inputs() if entry.name.startswith("past")}
    feeds = {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in shapes.items()}
    feeds |= {"encoder_hidden_states": encoded, "use_cache_branch": np.array([False])}
    renewed = list(shapes)

    def step(ids: Array) -> Array:
        presents = [name.replace("past_key_values", "present") for name in renewed]
        logits, *caches = decoder.run(["logits", *presents], {**feeds, "input_ids": ids})
        feeds.update(zip(renewed, caches), use_cache_branch=np.array([True]))
        renewed[:] = [name for name in renewed if ".encoder." not in name]
        return np.asarray(logits)

    return step


def stateful_steps(decoder: strop.Model, encoded: Array) -> Step:
    state = decoder.new_state()
    return lambda ids: state.run(["logits"], {"input_ids": ids, "encoder_hidden_states": encoded}, last_only=True)[0]


def loaded(engine: str, path: Path, threads: int) -> Any:
    if engine != "onnxruntime":
        return strop.compile(path, threads=threads)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def quickest(engine: str, threads: int, sound: Array, options: argparse.Namespace) -> Transcript:
    encoder = loaded(engine, options.encoder, threads)
    decoder = loaded(engine, options.decoder, threads)
    tokenizer = read_tokenizer(options.tokenizer)
    start = [tokenizer.token_to_id(token) for token in START]
    end = tokenizer.token_to_id(END)
    features = spectrogram(sound, options.bands)

    def transcribe() -> Transcript:
        began = time.perf_counter()
        encoded = encoder.run(["last_hidden_state"], {"input_features": features})[0]
        is_encoded = time.perf_counter()
        step = (stateful_steps if engine == "strop with a state" else plain_steps)(decoder, encoded)
        tokens = [int(step(np.array([start]))[0, -1, : end + 1].argmax())]  # the later tokens are not text
        has_started = time.perf_counter()
        while tokens[-1] != end and len(tokens) < MOST_TOKENS:
            tokens.append(int(step(np.array([tokens[-1:]]))[0, -1, : end + 1].argmax()))
        return Transcript(tokens, is_encoded - began, has_started - is_encoded, time.perf_counter() - has_started)

    return min((transcribe() for _ in range(options.repeats)), key=lambda transcript: transcript.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("encoder", "decoder", "tokenizer"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--clip", type=Path, help="a .wav file")
    parser.add_argument("--bands", type=int, default=80, help="of the spectrogram that the encoder takes")
    parser.add_argument("--threads", type=thread_list, default=[1], metavar="1,2")
    parser.add_argument("--repeats", type=int, default=5, help="transcriptions for each engine")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        clip = options.clip or Path(folder, "speech.wav")
        if not options.clip:
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "160", "-w", clip, SPEECH], check=True)
        sound = read_clip(clip)

    print(f"{hardware()}. The clip has {len(sound) / RATE:.1f} seconds.\n")
    columns = ("Threads", "Encoder ms", "First step ms", "Each other step ms", "Total ms", "Speed", "Same tokens")
    print(*heading("Engine", *columns), sep="\n")
    for threads in options.threads:
        transcripts = []
        for engine in ENGINES:
            with multiprocessing.get_context("spawn").Pool(1) as process:
                own = process.apply(quickest, (engine, threads, sound, options))
            transcripts.append(own)
            peer = transcripts[0]
            seconds = (own.encoder, own.first_step, own.other_steps / max(len(own.tokens) - 1, 1), own.seconds)
            times = [f"{1000 * part:.2f}" for part in seconds]
            is_same = "yes" if own.tokens == peer.tokens else "NO"
            print(row(engine, str(threads), *times, f"{peer.seconds / own.seconds:.2f}x", is_same), flush=True)
    print(f"\n{len(peer.tokens)} tokens:{read_tokenizer(options.tokenizer).decode(peer.tokens)}")


if __name__ == "__main__":
    main()
