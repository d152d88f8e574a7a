"""Tiny seeded models that carry something from run to run, as exporters write them, and the plain way to run them."""

import json
from itertools import count

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
VOCABULARY = 50
POSITIONS = 400


class _Writer:
    """`w.Relu(x)` adds a node and returns its output's name. Operands other than names are constants."""

    def __init__(self, seed):
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], []
        self._random, self._numbers = np.random.default_rng(seed), count()

    def weights(self, *shape):
        return self.constant(self._random.standard_normal(shape) / np.sqrt(shape[0]))

    def table(self, *shape):
        return self.constant(self._random.standard_normal(shape))

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == float else array
        self.constants.append(numpy_helper.from_array(array, name := f"c{next(self._numbers)}"))
        return name

    def input(self, name, dtype, shape):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def output(self, name, shape):
        self.outputs.append(helper.make_tensor_value_info(name, FLOAT, shape))
        return name

    def __getattr__(self, op):
        def add(*operands, out=None, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in operands]
            outputs = [out or f"v{next(self._numbers)}"] if not isinstance(out, list) else out
            self.nodes.append(helper.make_node(op, names, outputs, **attributes))
            return outputs[0]

        return add

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def heads(self, x, heads, width):
        return self.Transpose(self.Reshape(x, [0, 0, heads, width]), perm=[0, 2, 1, 3])

    def attend(self, q, k, v, heads, width, bias=None):
        scores = self.Mul(self.MatMul(q, self.Transpose(k, perm=[0, 1, 3, 2])), width**-0.5)
        mixed = self.MatMul(self.Softmax(self.Add(scores, bias) if bias else scores, axis=-1), v)
        return self.Reshape(self.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, heads * width])

    def is_visible(self, seen, total):
        """[new, total]: whether a new position may attend to another."""
        return self.LessOrEqual(self.Range(0, total, 1), self.Unsqueeze(self.Range(seen, total, 1), [1]))

    def norm(self, x):
        return self.Div(x, self.Sqrt(self.Add(self.ReduceMean(self.Mul(x, x), [-1]), 1e-5)))

    def model(self, opset=18):
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def decoder(spelling="plain", layers=1, heads=4, kv_heads=2, width=16, positions=POSITIONS, seed=0, **attributes):
    """A language model with rotary embedding, grouped heads and a gated MLP.

    spelling: "plain" has optimum's inputs and `Concat`; "grouped" has onnxruntime-genai's and `GroupQueryAttention`,
    which gets the `attributes`. "standard" and "multi_head" have optimum's, and `Attention` or `MultiHeadAttention`.
    """
    w = _Writer(seed)
    hidden = heads * width
    ids = w.input("input_ids", INT64, ["batch_size", "sequence_length"])
    mask = w.input("attention_mask", INT64, ["batch_size", "total_sequence_length"])
    angles = np.arange(positions)[:, None] * 100.0 ** (-np.arange(0, width, 2) / width)
    if spelling == "grouped":
        attention = _grouped_attention(w, mask, angles, heads, kv_heads, attributes)
    else:
        attention = _plain_attention(w, mask, angles, heads, kv_heads, spelling)
    logits = w.output("logits", ["batch_size", "sequence_length", VOCABULARY])
    declared_width = "kv_cache_dim" if spelling == "grouped" else width
    past_shape = ["batch_size", kv_heads, "past_sequence_length", declared_width]
    present_shape = ["batch_size", kv_heads, "total_sequence_length", declared_width]

    x = w.Gather(w.table(VOCABULARY, hidden), ids)
    for layer in range(layers):
        pasts = [w.input(f"past_key_values.{layer}.{part}", FLOAT, past_shape) for part in ("key", "value")]
        presents = [w.output(f"present.{layer}.{part}", present_shape) for part in ("key", "value")]
        normed = w.norm(x)
        q, k, v = (w.MatMul(normed, w.weights(hidden, own * width)) for own in (heads, kv_heads, kv_heads))
        x = w.Add(x, w.MatMul(attention(q, k, v, pasts, presents), w.weights(hidden, hidden)))
        normed = w.norm(x)
        gate, up = (w.MatMul(normed, w.weights(hidden, 2 * hidden)) for _ in range(2))
        x = w.Add(x, w.MatMul(w.Mul(w.Mul(gate, w.Sigmoid(gate)), up), w.weights(2 * hidden, hidden)))
    w.MatMul(w.norm(x), w.weights(hidden, VOCABULARY), out=logits)
    return w.model(23 if spelling == "standard" else 18)


def _plain_attention(w, mask, angles, heads, kv_heads, spelling):
    half = angles.shape[1]
    width = 2 * half
    position_ids = w.input("position_ids", INT64, ["batch_size", "sequence_length"])
    cos, sin = (w.Unsqueeze(w.Gather(np.tile(f(angles), 2), position_ids), [1]) for f in (np.cos, np.sin))
    total = w.size(mask, 1)
    is_causal = w.is_visible(w.Sub(total, w.size(position_ids, 1)), total)
    bias = w.Where(w.And(is_causal, w.Cast(w.Unsqueeze(mask, [1, 2]), to=BOOL)), 0.0, -1e30)

    def rotated(x):
        turned = w.Concat(w.Neg(w.Slice(x, [half], [width], [3])), w.Slice(x, [0], [half], [3]), axis=3)
        return w.Add(w.Mul(x, cos), w.Mul(turned, sin))

    def repeated(x):
        shape = w.Concat(w.Shape(x, end=1), [heads], w.Shape(x, start=2), axis=0)
        return w.Reshape(w.Expand(w.Unsqueeze(x, [2]), [1, 1, heads // kv_heads, 1, 1]), shape)

    def attention(q, k, v, pasts, presents):
        keys = w.Concat(pasts[0], rotated(w.heads(k, kv_heads, width)), axis=2, out=presents[0])
        values = w.Concat(pasts[1], w.heads(v, kv_heads, width), axis=2, out=presents[1])
        return w.attend(rotated(w.heads(q, heads, width)), repeated(keys), repeated(values), heads, width, bias)

    def operator(q, k, v, pasts, presents):
        turned = (rotated(w.heads(x, own, width)) for x, own in ((q, heads), (k, kv_heads)))
        q, k = (w.Reshape(w.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1]) for x in turned)
        outputs = [f"{presents[0]}.attended", *presents]
        if spelling == "standard":
            return w.Attention(q, k, v, bias, *pasts, out=outputs, q_num_heads=heads, kv_num_heads=kv_heads)
        attributes = {"domain": "com.microsoft", "num_heads": heads, "unidirectional": 1}
        return w.MultiHeadAttention(
            q, k, v, "", w.Cast(mask, to=TensorProto.INT32), "", *pasts, out=outputs, **attributes
        )

    return attention if spelling == "plain" else operator


def _grouped_attention(w, mask, angles, heads, kv_heads, attributes):
    last = w.Cast(w.Sub(w.ReduceSum(mask, [1], keepdims=0), 1), to=TensorProto.INT32)
    total = w.Cast(w.size(mask, 1), to=TensorProto.INT32)
    tables = [w.constant(f(angles)) for f in (np.cos, np.sin)]
    attributes |= {"domain": "com.microsoft", "num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": 1}

    def attention(q, k, v, pasts, presents):
        outputs = [f"{presents[0]}.attended", *presents]
        return w.GroupQueryAttention(q, k, v, *pasts, last, total, *tables, out=outputs, **attributes)

    return attention


def merged_decoder(heads=2, width=8, positions=POSITIONS, seed=0):
    """A decoder that also attends to an encoder's output, with a branch for its first run, as Whisper's has."""
    w = _Writer(seed)
    hidden = heads * width
    ids = w.input("input_ids", INT64, ["batch_size", "decoder_sequence_length"])
    encoded = w.input("encoder_hidden_states", FLOAT, ["batch_size", "encoder_sequence_length", hidden])
    w.output("logits", ["batch_size", "decoder_sequence_length", VOCABULARY])
    pasts = []
    lengths = {"decoder": ("past_length", "past_length + 1"), "encoder": ("encoder_length", "encoder_length")}
    for side, (before, after) in lengths.items():
        for part in ("key", "value"):
            pasts.append(w.input(f"past_key_values.0.{side}.{part}", FLOAT, ["batch_size", heads, before, width]))
            w.output(f"present.0.{side}.{part}", ["batch_size", heads, after, width])
    embedding, places = w.table(VOCABULARY, hidden), w.table(positions, hidden)
    to_q, to_k, to_v, to_cross_q, to_cross_k, to_cross_v = (w.weights(hidden, hidden) for _ in range(6))
    head = w.weights(hidden, VOCABULARY)

    def branch(has_past):
        w.nodes = []
        seen = w.size(pasts[0], 2) if has_past else w.constant(0)
        total = w.Add(seen, w.size(ids, 1))
        x = w.Add(w.Gather(embedding, ids), w.Slice(places, w.Unsqueeze(seen, [0]), w.Unsqueeze(total, [0]), [0]))
        q, k, v = (w.heads(w.MatMul(x, weights), heads, width) for weights in (to_q, to_k, to_v))
        if has_past:
            k, v = w.Concat(pasts[0], k, axis=2), w.Concat(pasts[1], v, axis=2)
            crossed = pasts[2:]
            given = [w.Identity(np.zeros((0, heads, 1, width), np.float32)) for _ in crossed]
        else:
            given = crossed = [w.heads(w.MatMul(encoded, y), heads, width) for y in (to_cross_k, to_cross_v)]
        x = w.Add(x, w.attend(q, k, v, heads, width, w.Where(w.is_visible(seen, w.size(k, 2)), 0.0, -1e30)))
        x = w.Add(x, w.attend(w.heads(w.MatMul(x, to_cross_q), heads, width), *crossed, heads, width))
        outputs = [helper.make_tensor_value_info(name, FLOAT, None) for name in (w.MatMul(x, head), k, v, *given)]
        return helper.make_graph(w.nodes, "branch", [], outputs)

    branches = {"then_branch": branch(has_past=True), "else_branch": branch(has_past=False)}
    w.nodes = []
    w.If(w.input("use_cache_branch", BOOL, [1]), out=[value.name for value in w.outputs], **branches)
    return w.model()


def remembering():
    """A model with a cache, and with a memory that is the last run's rows. Both have a row for each new position."""
    w = _Writer(seed=0)
    x = w.input("x", FLOAT, [1, "count", 4])
    w.Concat(w.input("past", FLOAT, [1, "seen", 4]), x, axis=1, out=w.output("present", None))
    before = w.ReduceSum(w.input("memory", FLOAT, [1, "before", 4]), [1])
    w.MatMul(w.Add(x, before), w.weights(4, 4), out=w.output("y", [1, "count", 4]))
    w.MatMul(x, w.weights(4, 4), out=w.output("new_memory", [1, "count", 4]))
    return w.model()


def restarting(old_batch):
    """A model with a branch that appends to its cache, and another that starts it anew, with any batch."""
    w = _Writer(seed=0)
    past = w.input("past", FLOAT, [old_batch, "rows", 4])
    x = w.input("x", FLOAT, ["batch", "count", 4])
    branches = {}
    for side, write in {"then_branch": lambda: w.Concat(past, x, axis=1), "else_branch": lambda: w.Neg(x)}.items():
        result = helper.make_tensor_value_info(write(), FLOAT, None)
        branches[side] = helper.make_graph(w.nodes, side, [], [result])
        w.nodes = []
    w.If(w.input("appends", BOOL, []), out=w.output("present", None), **branches)
    return w.model()


def stream(names=("state", "stateN"), batch=None, seed=0):
    """A recurrent model of sound, whose state each run replaces, as Silero's is. An open axis has no name."""
    w = _Writer(seed)
    sound = w.input("input", FLOAT, [batch, 8])
    state = w.input(names[0], FLOAT, [2, batch, 4])
    output = w.output("output", [batch, 4])
    mixed = w.Add(w.MatMul(state, w.weights(4, 4)), w.MatMul(sound, w.weights(8, 4)))
    w.ReduceSum(w.Tanh(mixed, out=w.output(names[1], [2, batch, 4])), [0], keepdims=0, out=output)
    return w.model()


def write_model_folder(folder, model):
    """As an exporter would. Token 7 is the word "w7". A user's turn starts with "w1" and ends with "w2"."""
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    words = {"type": "WordLevel", "vocab": {f"w{token}": token for token in range(VOCABULARY)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    turn = "{% if x.role == 'user' %}{{ bos_token }} {{ x.content }} w2 {% else %}{{ x.content }} {% endif %}"
    settings = {"bos_token": "w1", "chat_template": "{% for x in messages %}" + turn + "{% endfor %}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, shape)


class PlainLoop:
    """Runs one of these decoders through ONNX Runtime's interface, and feeds each `present` back as its `past`."""

    def __init__(self, session, width=16):
        """`width` is that of a head, which a model may leave open."""
        self.session, self.width, self.past, self.mask = session, width, {}, None

    def step(self, ids, mask=None, **others):
        """Return the logits. `mask` covers only the new positions."""
        inputs = {value.name: value.shape for value in self.session.get_inputs()}
        is_first = self.mask is None
        mask = np.ones_like(ids) if mask is None else np.asarray(mask)
        self.mask = mask if is_first else np.concatenate([self.mask, mask], 1)
        for name, shape in inputs.items():
            if is_first and name.startswith("past"):
                width = shape[3] if isinstance(shape[3], int) else self.width
                self.past[name] = np.zeros((len(ids), shape[1], 0, width), np.float32)
        feeds = {
            "input_ids": ids,
            "attention_mask": self.mask,
            "position_ids": np.maximum(self.mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :],
            "use_cache_branch": np.array([not is_first]),
            **self.past,
            **others,
        }
        names = [value.name for value in self.session.get_outputs()]
        results = dict(zip(names, self.session.run(None, {name: feeds[name] for name in inputs})))
        for name in self.past:
            if is_first or ".encoder." not in name:
                self.past[name] = results[name.replace("past_key_values", "present")]
        return results["logits"]
