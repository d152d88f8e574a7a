"""What a script or a C program sees of Strop. `record.py` stores this for a release, and the tests look again."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
from typer.main import get_command
from typer.testing import CliRunner

import strop
from strop.cli import app

RELEASES = Path(__file__).parents[1] / "data" / "releases"
CASES = Path(__file__).parents[1] / "data" / "cases"
ZOO = ["tiny", "resnet18", "resnet50", "mobilenet_v2", "unet", "spectrogram", "image_filter"]
RECORDED_DEVICE = "Recorded"  # the start of the processor's name in a release's database

# In these objects of the JSON the keys are data, such as the names of kernels.
_MAPPINGS = {"attributes", "failed", "layouts", "relaid", "spent_s", "templates", "unchanged", "unusable"}

# Each runs in a folder that the commands before it have written to.
JSON_COMMANDS = [
    "tasks zoo:tiny",
    "tune zoo:tiny --trials 12 --repeat 1 --min-repeat-ms 0.1 --threads 1 --db own.db",
    "compile zoo:tiny -o tiny.strop --threads 1 --db own.db",
    "compile zoo:tiny -o libtiny.a --threads 1 --db own.db",
    "run tiny.strop",
    "bench zoo:tiny --vs onnxruntime --time 0.05 --threads 1 --db own.db",
    "profile zoo:tiny --time 0.05 --threads 1 --db own.db",
    "explain zoo:tiny --threads 1 --db own.db",
    "explain zoo:tiny conv --threads 1 --db own.db",
    "forecast zoo:tiny --time 1m --threads 1 --db own.db",
    "report zoo:tiny -o page.html --time 0.05 --threads 1 --db own.db",
    "doctor --threads 1 --db own.db",
    "db list --db own.db",
    "db best -o best.jsonl --db own.db",
    "db import best.jsonl --db imported.db",
    "db merge own.db -o merged.db",
    "db prune --db own.db",
]


def recorded(release, name):
    return json.loads((release / name).read_text())


def command_json(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def flags(command=None, path="strop"):
    """Return how each argument and each spelling of each flag is given, as in `{"strop tune --only": "values"}`."""
    command = command or get_command(app)
    found = {path: "command"}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for number, argument in enumerate(arguments):
        found[f"{path} #{number}"] = _manner(argument)
    for option in command.params:
        if option not in arguments:
            found |= {f"{path} {spelling}": _manner(option) for spelling in (*option.opts, *option.secondary_opts)}
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return found


def _manner(parameter):
    if getattr(parameter, "is_flag", False):
        return "switch"
    manner = "values" if parameter.multiple or parameter.nargs == -1 else "value"
    return f"required {manner}" if parameter.required else manner


def json_keys(value, path=""):
    """Return the type of each key that is not null, as in `{".models[].name": "str"}`, and "null" for the others."""
    found = {}
    if isinstance(value, dict) and path.rpartition(".")[2] not in _MAPPINGS:
        for key, inner in value.items():
            found[f"{path}.{key}"] = {"NoneType": "null", "int": "float"}.get(
                type(inner).__name__, type(inner).__name__
            )
            found |= json_keys(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            found |= json_keys(inner, f"{path}[]")
    return found


def declarations(header):
    """Return a C header's macros, statements and enumerators, in order and without comments or layout."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    code = re.sub(r"(^#.*|= \d+),?", r"\1;", code, flags=re.MULTILINE)
    parts = (" ".join(re.findall(r"\w+|\S", part)) for part in re.split(r"[;{}]", code))
    return [part for part in parts if part]


def ids(name):
    """Return the ids of a model's tasks, each with those of its variants. `name` is `zoo:NAME`, or a case's."""
    if name.startswith("zoo:"):
        tasks = strop.tasks(name)
    else:
        path = CASES / name / "model.onnx"
        graph = onnx.load(path, load_external_data=False).graph
        open_sizes = {size.dim_param for x in graph.input for size in x.type.tensor_type.shape.dim if size.dim_param}
        tasks = strop.tasks(path, dims=dict.fromkeys(open_sizes, 2))
    return {task.id: sorted(variant.id for variant in task.variants) for task in tasks}


def _with_weights(text, **shapes):
    """The weights come from a formula, since a stored plan knows its model by their bits."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    for name, shape in shapes.items():
        steps = np.arange(np.prod(shape)) ** 2 % 251 - 125
        weights = (steps / 1024).astype(np.float32).reshape(shape)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def planned_models():
    """Models that a release's database has a plan for, each named by what its plan is to use."""
    two_convolutions = """
        two (float[1, {0}, 12, 12] x) => (float[1, 32, 12, 12] y) {{
            first = Conv<pads = [1, 1, 1, 1]>(x, w0)
            positive = Relu(first)
            y = Conv<pads = [1, 1, 1, 1]>(positive, w1)
        }}
    """
    product = "product (float[1, 128, 256] x) => (float[1, 128, 256] y) { y = MatMul(x, w) }"
    bottleneck = """
        bottleneck (float[1, 8, 40, 40] x) => (float[1, 8, 20, 20] y) {
            stem = Conv<pads = [1, 1, 1, 1]>(x, w0)
            wide = Conv(stem, w1)
            filtered = Conv<group = 64, pads = [1, 1, 1, 1]>(wide, w2)
            narrow = Conv(filtered, w3)
            y = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(narrow, w4)
        }
    """
    narrow = (8, 8, 3, 3)
    return {
        "winograd": _with_weights(two_convolutions.format(16), w0=(32, 16, 3, 3), w1=(32, 32, 3, 3)),
        "blocked": _with_weights(two_convolutions.format(8), w0=(48, 8, 3, 3), w1=(32, 48, 3, 3)),
        "strassen": _with_weights(product, w=(256, 256)),
        "strips": _with_weights(bottleneck, w0=narrow, w1=(64, 8, 1, 1), w2=(64, 1, 3, 3), w3=(8, 64, 1, 1), w4=narrow),
    }


def compiled_kernels(model, db, folder):
    """Compile for the recorded device, and return each kernel's task, schedule and basis by name."""
    onnx.save(model, folder / "model.onnx")
    options = ["--db", db, "--records-of", RECORDED_DEVICE, "--strict"]
    result = command_json("compile", folder / "model.onnx", "-o", folder / "model.strop", *options)
    return {kernel["name"]: [kernel["task"], kernel["schedule"], kernel["basis"]] for kernel in result["kernels"]}


def shipped_model():
    """A model with all that a `.strop` file describes: several types, packed weights, scratch memory and a check."""
    text = """
        shipped (float[1, 8, 12, 12] x, int64[3] rows, float16[3, 4] half)
        => (float[1, 8, 12, 12] y, float16[3, 4] sum, bool[3] later)
        <int64 one = {1}> {
            features = Conv<pads = [1, 1, 1, 1]>(x, w)
            y = Softmax<axis = 1>(features)
            found = Gather(table, rows)
            narrowed = Cast<to = 10>(found)
            sum = Add(narrowed, half)
            later = Greater(rows, one)
        }
    """
    model = _with_weights(text, w=(8, 8, 3, 3), table=(5, 4))
    feeds = {
        "x": np.linspace(-1, 1, 8 * 144, dtype=np.float32).reshape(1, 8, 12, 12),
        "rows": np.array([4, 0, 2]),
        "half": np.arange(12, dtype=np.float16).reshape(3, 4),
    }
    return model, feeds
