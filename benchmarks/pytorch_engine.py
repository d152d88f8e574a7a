"""The process that runs one engine for pytorch.py: `pytorch_engine.py WAY MODEL THREADS LENGTH...`.

It answers with a line of JSON once it has compiled the model. Each line of its input then gives the seconds of a turn,
and is answered with the mean time of a call in each pass over the requests.
"""

import json
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any
from unittest.mock import MagicMock

import torch  # type: ignore[import-not-found, unused-ignore]

Request = dict[str, Any]


def image_model(name: str) -> tuple[Any, list[Request]]:
    if not find_spec("torchvision"):
        stand_in_for_torchvision()
    import timm  # type: ignore[import-not-found, unused-ignore]

    is_trained = "." in name
    model = timm.create_model(name, pretrained=is_trained)
    shape = model.pretrained_cfg["input_size"]
    if not is_trained:
        calibrate(model, torch.randn(2, *shape))
    return model, [{"x": torch.randn(1, *shape)}]


def calibrate(model: Any, images: Any) -> None:
    """Give the batch norms real statistics. As timm starts them, they silence most layers, and would hide errors."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.2, 0.6)
            layer.momentum = 1.0
    model.train()(images)


def stand_in_for_torchvision() -> None:
    """timm imports it to load data, and to recognise its layers. Neither happens here."""
    package = MagicMock()
    for name in ("FrozenBatchNorm2d", "RandomCrop", "Compose", "ToTensor", "Normalize"):
        setattr(package, name, type(name, (torch.nn.Module,), {}))
    parts = "ops ops.misc transforms transforms.functional models models.feature_extraction datasets"
    sys.modules.update(dict.fromkeys(["torchvision", *(f"torchvision.{part}" for part in parts.split())], package))


def text_model(lengths: Sequence[int]) -> tuple[Any, list[Request]]:
    from transformers import AutoModel  # type: ignore[import-not-found, unused-ignore]

    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased", use_kernels=False)
    requests = []
    for length in lengths:
        tokens = torch.randint(1000, 20000, (1, length))
        requests.append({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})
    return model, requests


def result_of(model: Callable[..., Any], request: Request) -> Any:
    result = model(**request)
    return result if isinstance(result, torch.Tensor) else result[0]


def prepared(way: str, name: str, lengths: Sequence[int]) -> tuple[Any, list[Request], dict[str, float]]:
    """Return the model as the way runs it, its requests, and a report on its first calls."""
    engine, *settings = way.split("+")
    torch.manual_seed(0)
    model, requests = text_model(lengths) if name == "distilbert" else image_model(name)
    model.eval()
    expected = [result_of(model, request) for request in requests]
    if "channels_last" in settings:
        model.to(memory_format=torch.channels_last)
        requests = [{key: x.to(memory_format=torch.channels_last) for key, x in each.items()} for each in requests]
    if "freezing" in settings:
        from torch._inductor import config

        config.freezing = True
    start = time.perf_counter()
    if engine != "eager":
        model = torch.compile(model, backend=engine, dynamic=len(requests) > 1)
    with warnings.catch_warnings(record=True, action="always") as warned:
        results = [result_of(model, request) for request in requests]
    report = {
        "seconds": time.perf_counter() - start,
        "error": max(float((got - want).abs().max() / want.abs().max()) for got, want in zip(results, expected)),
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "warnings": sum("Strop" in str(warning.message) for warning in warned),
    }
    return model, requests, report


def seconds_a_call(model: Callable[..., Any], requests: Sequence[Request]) -> float:
    start = time.perf_counter()
    for request in requests:
        model(**request)
    return (time.perf_counter() - start) / len(requests)


def main() -> None:
    way, name, threads, *lengths = sys.argv[1:]
    torch.set_num_threads(int(threads))
    with torch.no_grad():
        with redirect_stdout(sys.stderr):
            model, requests, report = prepared(way, name, list(map(int, lengths)))
        print(json.dumps(report), flush=True)
        for line in sys.stdin:
            seconds_a_call(model, requests)  # wakes the threads, and refills the caches that other engines have emptied
            end = time.perf_counter() + json.loads(line)[0]
            times = [seconds_a_call(model, requests)]
            while time.perf_counter() < end:
                times.append(seconds_a_call(model, requests))
            print(json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
