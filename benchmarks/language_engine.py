"""The process that runs one engine for language.py: `language_engine.py WAY MODEL THREADS INTERFACE.json`.

It imports only what a user of that engine would, so that it also runs in the Python of onnxruntime-genai. It answers
with a line of JSON once it has imported the engine, once it has loaded the model, and then for each line of its input.
Such a line is a list: the name of a method of `Tasks`, and its arguments.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

WARM_UP_STEPS = 4  # which wake the threads, and refill the caches that other engines have emptied


class Conversation(Protocol):
    def feed(self, ids: Sequence[int]) -> Any:
        """Append tokens, and return the logits of the last, if the engine hands them out for free."""

    def mark(self) -> None:
        """Note the present length, for `rewind`."""

    def rewind(self) -> None: ...


class PlainLoop:
    """Feeds each `present` back as its `past`, through ONNX Runtime's interface."""

    def __init__(self, session: Any, interface: dict[str, Any]) -> None:
        self.session = session
        self.interface = interface
        caches = interface["caches"]
        self.outputs = ["logits", *(cache["present"] for cache in caches)]
        self.past = {cache["past"]: np.zeros(cache["shape"], cache["dtype"]) for cache in caches}
        self.length = 0
        self.mark()

    def feed(self, ids: Sequence[int]) -> Any:
        total = self.length + len(ids)
        feeds = {self.interface["tokens"]: np.array([ids]), **self.past}
        feeds.update((name, np.ones((1, total), np.int64)) for name in self.interface["masks"])
        feeds.update((name, np.arange(self.length, total)[None]) for name in self.interface["positions"])
        logits, *presents = self.session.run(self.outputs, feeds)
        self.past = dict(zip(self.past, presents))
        self.length = total
        return logits[0, -1]

    def mark(self) -> None:
        self.marked = self.past, self.length

    def rewind(self) -> None:
        self.past, self.length = self.marked


class InPlace:
    """A state of Strop's."""

    def __init__(self, model: Any, interface: dict[str, Any]) -> None:
        self.state = model.new_state()
        self.tokens = interface["tokens"]
        self.mark()

    def feed(self, ids: Sequence[int]) -> Any:
        (logits,) = self.state.run(["logits"], {self.tokens: np.array([ids])}, last_only=True)
        return logits[0, -1]

    def mark(self) -> None:
        self.marked = self.state.length

    def rewind(self) -> None:
        self.state.truncate(self.marked)


class GenAi:
    """A generator of onnxruntime-genai, with little more room than it needs. Its logits are not copied.

    A step picks its own token, which is faster than being given one.
    """

    def __init__(self, genai: Any, model: Any, room: int) -> None:
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=room + 4, min_length=room + 4, do_sample=False)
        self.generator = genai.Generator(model, parameters)
        self.length = 0
        self.mark()

    def feed(self, ids: Sequence[int]) -> None:
        if self.length and len(ids) == 1:
            self.generator.generate_next_token()
        else:
            self.generator.append_tokens(np.array(ids, np.int32))
        self.length += len(ids)

    def mark(self) -> None:
        self.marked = self.length

    def rewind(self) -> None:
        if self.length != self.marked:
            self.generator.rewind_to(self.marked)
        self.length = self.marked


Starter = Callable[[int], Conversation]  # takes the most tokens that the conversation will hold


def import_engine(way: str, threads: int, interface: dict[str, Any]) -> Callable[[str], Starter]:
    """Return the function that loads a model. `way` is "genai", or one of `memory_probe`'s, perhaps with "+state"."""
    if way == "genai":
        import onnxruntime_genai as genai

        def load_genai(path: str) -> Starter:
            config = genai.Config(str(Path(path).parent))
            config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
            model = genai.Model(config)
            return lambda room: GenAi(genai, model, room)

        return load_genai

    from memory_probe import import_loader

    loader = import_loader(way.removesuffix("+state"), threads)

    def load(path: str) -> Starter:
        model = loader(path)
        return lambda _: InPlace(model, interface) if way.endswith("+state") else PlainLoop(model, interface)

    return load


class Tasks:
    def __init__(self, start: Starter, vocabulary: int) -> None:
        self.start = start
        self.vocabulary = vocabulary
        self.conversations: dict[tuple[int, int], Conversation] = {}

    def prompt(self, tokens: int) -> float:
        """Return the seconds for a prompt, after one that warms up."""
        conversation = self._rewound(0, tokens)
        conversation.feed(self._any_tokens(tokens))
        conversation.rewind()
        return self._seconds(conversation, [self._any_tokens(tokens)])

    def decode(self, context: int, steps: int) -> float:
        """Return the seconds for so many steps, after a prompt of `context` tokens."""
        conversation = self._rewound(context, WARM_UP_STEPS + steps)
        self._seconds(conversation, [[token] for token in self._any_tokens(WARM_UP_STEPS)])
        conversation.rewind()
        return self._seconds(conversation, [[token] for token in self._any_tokens(steps)])

    def generate(self, prompt: list[int], steps: int, forced: list[int], path: str) -> list[int]:
        """Save the logits of each step, and return the tokens: the likeliest ones, unless some are `forced`."""
        conversation = self.start(len(prompt) + steps)
        logits = []
        tokens: list[int] = []
        for step in range(steps):
            logits.append(np.array(conversation.feed(tokens[-1:] or prompt)))
            tokens.append(forced[step] if forced else int(logits[-1].argmax()))
        np.save(path, logits)
        return tokens

    def _rewound(self, context: int, more: int) -> Conversation:
        if (context, more) not in self.conversations:
            conversation = self.conversations[context, more] = self.start(context + more)
            if context:
                conversation.feed(self._any_tokens(context))
            conversation.mark()
        self.conversations[context, more].rewind()
        return self.conversations[context, more]

    def _any_tokens(self, count: int) -> list[int]:
        """The time does not depend on which they are. These avoid the special ones, which usually lie at either end."""
        return [self.vocabulary // 4 + 37 * number % (self.vocabulary // 2) for number in range(count)]

    @staticmethod
    def _seconds(conversation: Conversation, pieces: Sequence[Sequence[int]]) -> float:
        start = time.perf_counter()
        for ids in pieces:
            logits = conversation.feed(ids)
            if logits is not None:
                logits.argmax()
        return time.perf_counter() - start


def main() -> None:
    way, path, threads, interface_file = sys.argv[1:]
    interface = json.loads(Path(interface_file).read_text())
    start = time.perf_counter()
    load = import_engine(way, int(threads), interface)
    print(json.dumps(time.perf_counter() - start), flush=True)
    sys.stdin.readline()  # the parent reads the memory first
    start = time.perf_counter()
    tasks = Tasks(load(path), interface["vocabulary"])
    print(json.dumps(time.perf_counter() - start), flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(tasks, name)(*arguments)), flush=True)


if __name__ == "__main__":
    main()
