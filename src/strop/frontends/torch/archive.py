"""Read a `.pt2` file, which `torch.export.save` writes, without unpickling anything.

`torch.export.load` unpickles the example inputs and any weight that is no plain tensor, and loads any native code in
the archive. So it is given a copy that holds only the graph and plain tensors.
"""

import json
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch.export import ExportedProgram

from strop.errors import ModelError, StropError
from strop.frontends.torch.failures import quietly, summary_of
from strop.frontends.torch.names import keys_in
from strop.frontends.torch.translations import define_quantized_operators
from strop.system.files import open_to_read

_GRAPH = "models/model.json"
_EXAMPLES = "data/sample_inputs/model.pt"
_VERSIONS = ("archive_format", "archive_version", "byteorder", ".data/version", ".data/serialization_id")
_TENSOR_LISTS = {"data/weights/": "model_weights_config.json", "data/constants/": "model_constants_config.json"}
_PLAIN_TENSORS = ("weight_", "tensor_")  # how the names of their members start
_SAVE_AGAIN = f"Save it again with torch.export.save, in PyTorch {torch.__version__.partition('+')[0]}."


def read_archive(path: Path) -> ExportedProgram:
    define_quantized_operators()
    try:
        with open_to_read(path) as file, tempfile.TemporaryFile() as copy, quietly():
            with zipfile.ZipFile(file) as original, zipfile.ZipFile(copy, "w") as plain:
                _copy_plain_members(original, plain, path)
            copy.seek(0)
            return torch.export.load(_as_file(copy))
    except (StropError, MemoryError):
        raise
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error}). Check the path and the temporary folder.") from None
    except Exception as error:
        raise ModelError(f"{path} is damaged, or cannot be loaded here ({summary_of(error)}). {_SAVE_AGAIN}") from error


def _as_file(temporary: IO[bytes]) -> IO[bytes]:
    """On some systems a temporary file is a wrapper, which PyTorch does not take for a file."""
    return getattr(temporary, "file", temporary)


def _copy_plain_members(original: zipfile.ZipFile, plain: zipfile.ZipFile, path: Path) -> None:
    members = {name.partition("/")[2]: name for name in original.namelist()}  # all are in one folder
    if _GRAPH not in members:
        raise ModelError(f"{path} holds no exported program. It may hold only AOTInductor's code. {_SAVE_AGAIN}")
    kept = [name for name in _VERSIONS if name in members]
    for folder, listing in _TENSOR_LISTS.items():
        if folder + listing not in members:
            raise ModelError(f"{path} keeps its weights in a pickle, which Strop never loads. {_SAVE_AGAIN}")
        kept.append(folder + listing)
        for name, entry in json.loads(original.read(members[folder + listing]))["config"].items():
            if entry["use_pickle"] or not entry["path_name"].startswith(_PLAIN_TENSORS):
                raise ModelError(
                    f"{path} keeps {name!r} in a pickle, which Strop never loads, since that can run code. "
                    "If you trust the file, give torch.export.load(FILE) to strop.compile."
                )
            kept.append(folder + entry["path_name"])

    for name in dict.fromkeys(kept):
        with original.open(members[name]) as source, plain.open(f"model/{name}", "w", force_zip64=True) as target:
            shutil.copyfileobj(source, target)
    plain.writestr(f"model/{_EXAMPLES}", b"")
    program = json.loads(original.read(members[_GRAPH]))
    _use_plain_containers(program["graph_module"])
    # The range of `2*s0` follows from that of `s0`, and PyTorch cannot decompose a loaded program that has both.
    program["range_constraints"] = {key: x for key, x in program["range_constraints"].items() if key.isidentifier()}
    plain.writestr(f"model/{_GRAPH}", json.dumps(program))


def _use_plain_containers(graph: dict[str, Any]) -> None:
    """A call's containers are stored by the names of their classes, whose library may not be imported or installed."""
    tuple_fields = {name: entry["field_names"] for name, entry in graph.get("treespec_namedtuple_fields", {}).items()}

    def plain(tree: dict[str, Any]) -> dict[str, Any]:
        if tree["type"] is None:
            return tree
        children = list(map(plain, tree["children_spec"]))
        is_named = tree["type"] == "collections.namedtuple"
        keys = keys_in(tuple_fields.get(tree["context"]) if is_named else _decoded(tree["context"]), len(children))
        if keys is None:
            kind = "builtins.list" if tree["type"] == "builtins.list" else "builtins.tuple"
            return {"type": kind, "context": "null", "children_spec": children}
        return {"type": "builtins.dict", "context": json.dumps(keys), "children_spec": children}

    for entry in graph["module_call_graph"]:
        for part in ("in_spec", "out_spec") if entry["signature"] else ():
            protocol, tree = json.loads(entry["signature"][part])
            entry["signature"][part] = json.dumps([protocol, plain(tree)])


def _decoded(context: object) -> object:
    try:
        return json.loads(context) if isinstance(context, str) else context
    except ValueError:
        return None
