"""Chat with a language model: python generate.py FOLDER [MESSAGE...]

The folder is as optimum or onnxruntime-genai exports it: model.onnx with a cache, tokenizer.json, and a chat template.
With no messages it reads one from each line of the standard input. A model that has no template continues each text.
Needs `pip install tokenizers`.
"""

import argparse
import datetime
import json
import sys
import time
from pathlib import Path

import numpy as np
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

import strop

try:
    from tokenizers import Tokenizer
except ImportError:
    sys.exit("generate.py: this example needs a tokeniser. Run `pip install tokenizers`.")

PIECE = 512  # a long prompt is read in pieces of this many tokens, which bounds the memory of a run


def read_json(path):
    return json.loads(path.read_text("utf-8-sig")) if path.exists() else {}


class Folder:
    """What a model's folder says about its text: how to write a chat as tokens, and where an answer ends."""

    def __init__(self, path):
        if not (path / "tokenizer.json").exists():
            raise ValueError(f"{path} has no tokenizer.json. Give the folder that the exporter wrote.")
        try:
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json"))
        except Exception as error:  # some versions of the package raise nothing more specific
            raise ValueError(f"cannot read {path / 'tokenizer.json'}: {error}") from None
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since version 1

        settings = read_json(path / "tokenizer_config.json")
        named = {name: token for name, token in settings.items() if name.endswith("_token")}
        self.special = {name: token["content"] if isinstance(token, dict) else token for name, token in named.items()}
        self.template = self._read_template(path / "chat_template.jinja", settings.get("chat_template"))

        config = read_json(path / "config.json") | read_json(path / "genai_config.json").get("model", {})
        self.positions = (
            config.get("context_length") or config.get("max_position_embeddings") or config.get("n_positions")
        )
        ends = [own.get("eos_token_id") for own in (config, read_json(path / "generation_config.json"))]
        ends.append(self.tokenizer.token_to_id(self.special.get("eos_token") or ""))
        self.ends = {token for own in ends for token in (own if isinstance(own, list) else [own])}

    @staticmethod
    def _read_template(path, configured):
        text = path.read_text("utf-8-sig") if path.exists() else configured
        if isinstance(text, list):
            text = next((entry["template"] for entry in text if entry["name"] == "default"), None)
        if not text:
            return None

        def refuse(message):
            raise TemplateError(message)

        # A template comes with a download, so it runs in a sandbox.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        return jinja.from_string(text, {"raise_exception": refuse, "strftime_now": datetime.datetime.now().strftime})

    def encode(self, messages):
        if self.template is None:
            return self.tokenizer.encode(messages[-1]["content"]).ids
        text = self.template.render(messages=messages, add_generation_prompt=True, **self.special)
        return self.tokenizer.encode(text, add_special_tokens=False).ids


class Generator:
    """Continues prompts. What a prompt shares with the text before it is not read again."""

    def __init__(self, model, temperature, seed):
        self.state = model.new_state()
        self.held = []  # the tokens that the state holds
        self.temperature = temperature
        self.random = np.random.default_rng(seed)

    def go_back_to(self, prompt):
        """Keep the start of a prompt, and return the rest. That has at least one token, whose logits are needed."""
        shared = 0
        while shared < min(len(self.held), len(prompt) - 1) and self.held[shared] == prompt[shared]:
            shared += 1
        try:
            self.state.truncate(shared)
        except strop.InputError:  # a model with a recurrent memory cannot go back
            self.state.reset()
        del self.held[self.state.length :]
        return prompt[self.state.length :]

    def next_token(self, tokens):
        for start in range(0, len(tokens), PIECE):
            piece = tokens[start : start + PIECE]
            (logits,) = self.state.run(["logits"], {"input_ids": [piece]}, last_only=True)
            self.held += piece
        scores = logits[0, -1]
        if self.temperature > 0:  # with this noise, the greatest score is a draw from the softmax
            scores = scores / self.temperature + self.random.gumbel(size=scores.size)
        return int(scores.argmax())


def answer(folder, generator, messages, most_tokens):
    """Print the answer as it comes, and return it."""
    prompt = folder.encode(messages)
    if not prompt:
        raise ValueError("the message has no tokens.")
    if folder.positions:
        if len(prompt) > folder.positions:
            raise ValueError(f"the chat has {len(prompt):,} tokens, and the model takes {folder.positions:,}.")
        most_tokens = min(most_tokens, folder.positions - len(prompt) + 1)
    unread = generator.go_back_to(prompt)
    began = time.perf_counter()
    token = generator.next_token(unread)
    has_read = time.perf_counter()

    tokens, shown = [], ""
    while token not in folder.ends:
        tokens.append(token)
        text = folder.tokenizer.decode(tokens).rstrip("\ufffd")  # a character may take several tokens
        print(text[len(shown) :], end="", flush=True)
        shown = text
        if len(tokens) == most_tokens:
            break
        token = generator.next_token([token])
    print(flush=True)
    reading = len(unread) / (has_read - began)
    writing = (generator.state.length - len(prompt)) / (time.perf_counter() - has_read)
    print(f"[read {len(unread)} tokens at {reading:.0f}/s, wrote {len(tokens)} at {writing:.0f}/s]", file=sys.stderr)
    return shown


def typed_messages():
    while True:
        if sys.stdin.isatty():
            print("> ", end="", flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        yield line.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("messages", nargs="*", help="what to say, one turn each")
    parser.add_argument("--model", default="model.onnx", help="an .onnx or .strop file in the folder")
    parser.add_argument("--system", help="the system's message")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--threads", type=int)
    options = parser.parse_intermixed_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    folder = Folder(options.folder)
    if folder.template is None:
        print("[this model has no chat template, so it continues each message on its own]", file=sys.stderr)
    path = options.folder / options.model
    model = (strop.load if path.suffix == ".strop" else strop.compile)(path, threads=options.threads)
    generator = Generator(model, options.temperature, options.seed)
    messages = [{"role": "system", "content": options.system}] if options.system else []
    for text in filter(None, options.messages or typed_messages()):
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": answer(folder, generator, messages, options.tokens)})


if __name__ == "__main__":
    try:
        main()
    except (strop.StropError, TemplateError, ValueError, OSError) as error:
        sys.exit(f"generate.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
