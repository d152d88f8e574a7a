"""What `packages.py` has each package do. A job sets its package up, and returns a function that does the work once.

The work returns its results by name. Arrays of floats may differ by rounding, and everything else must be equal.
"""

import json
import random
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

Results: TypeAlias = dict[str, Any]
Work: TypeAlias = Callable[[], Results]

SENTENCES = [
    "The harbour opens at six, and the first boats leave before seven.",
    "Invoice 2041 is due on 14 March.",
    "Rain is likely in the north, with clear skies elsewhere.",
    "Please return the keys to the front desk.",
    "A quarter of the orders were shipped by rail last year.",
    "Total: 318.50",
    "The library stays open until nine on weekdays.",
    "Turn left at the old mill, then follow the river for two miles.",
]
SAMPLE_RATE = 16000


def page(lines: int = 24) -> Any:
    """Return the picture of a printed page."""
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (900, 1200), "white")
    font = ImageFont.load_default(24)
    for number in range(lines):
        ImageDraw.Draw(image).text((60, 60 + 45 * number), SENTENCES[number % len(SENTENCES)], "black", font)
    return np.array(image)


def rapidocr_onnxruntime() -> Work:
    engine = import_module("rapidocr_onnxruntime").RapidOCR()
    image = page()

    def read() -> Results:
        boxes, texts, scores = zip(*engine(image)[0])
        return {"texts": texts, "boxes": np.array(boxes, float), "scores": np.array(scores, float)}

    return read


def rapidocr() -> Work:
    engine = import_module("rapidocr").RapidOCR(params={"Global.log_level": "error"})
    image = page()

    def read() -> Results:
        found = engine(image)
        return {"texts": found.txts, "boxes": np.array(found.boxes, float), "scores": np.array(found.scores, float)}

    return read


def magika() -> Work:
    identifier = import_module("magika").Magika()
    draws = random.Random(0)
    rows = [[number, draws.choice(SENTENCES), draws.random()] for number in range(60)]
    files = [
        Path(json.__file__).read_text("utf-8"),
        json.dumps(rows, indent=2),
        "\n".join(f'{number},"{text}",{value}' for number, text, value in rows),
        "<html><body>" + "".join(f"<p>{text}</p>\n" for text in SENTENCES) + "</body></html>",
        " ".join(SENTENCES),
    ]

    def identify() -> Results:
        found = [identifier.identify_bytes(text.encode()) for text in files * 4]
        return {"labels": [str(x.output.label) for x in found], "scores": np.array([x.score for x in found])}

    return identify


def fastembed() -> Work:
    from huggingface_hub import hf_hub_download

    name = "Xenova/all-MiniLM-L6-v2"
    for file in ("onnx/model.onnx", "config.json", "special_tokens_map.json", "tokenizer_config.json"):
        hf_hub_download(name, file)
    folder = Path(hf_hub_download(name, "tokenizer.json")).parent
    descriptions = import_module("fastembed.common.model_description")
    embedding = import_module("fastembed").TextEmbedding
    embedding.add_custom_model(name, descriptions.PoolingType.MEAN, True, descriptions.ModelSource(hf=name), dim=384)
    model = embedding(name, specific_model_path=str(folder))
    draws = random.Random(0)
    documents = [" ".join(draws.choices(SENTENCES, k=draws.randint(1, 8))) for _ in range(32)]

    def embed() -> Results:
        queries = [next(iter(model.embed(sentence))) for sentence in SENTENCES]
        return {"queries": np.array(queries), "documents": np.array(list(model.embed(documents, batch_size=8)))}

    return embed


def piper() -> Work:
    from huggingface_hub import hf_hub_download

    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    model, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (file, f"{file}.json"))
    package = import_module("piper")
    voice = package.PiperVoice.load(model, config)
    without_noise = package.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)  # each engine has its own draws

    def speak() -> Results:
        chunks = voice.synthesize(" ".join(SENTENCES[:4]), without_noise)
        return {f"sentence {number}": chunk.audio_float_array for number, chunk in enumerate(chunks, 1)}

    return speak


def vowels(seconds: int) -> Any:
    """Return audio in which a second of sung vowels takes turns with a second of faint noise."""
    time = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    pitch = 130 + 25 * np.sin(5 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE
    formants = [550 + 200 * np.sin(17 * time), 1500 + 500 * np.sin(11 * time), 2600]
    voice = np.zeros_like(time)
    for harmonic in range(1, 30):
        for formant in formants:
            voice += np.sin(harmonic * phase) / (1 + ((harmonic * pitch - formant) / 80) ** 2) / harmonic
    syllables = np.abs(np.sin(4 * np.pi * time)) * (time % 2 < 1)
    noise = np.random.default_rng(0).normal(0, 0.002, time.size)
    return (voice * syllables + noise).astype(np.float32)


def silero_vad() -> Work:
    package = import_module("silero_vad")
    model = package.load_silero_vad(onnx=True)
    audio = import_module("torch").from_numpy(vowels(10))

    def detect() -> Results:
        speech = package.get_speech_timestamps(audio, model)
        return {"speech": speech, "probabilities": model.audio_forward(audio, SAMPLE_RATE).numpy()}

    return detect


# Each job has the name of the module that it needs.
JOBS = {job.__name__: job for job in (rapidocr_onnxruntime, rapidocr, magika, fastembed, piper, silero_vad)}
