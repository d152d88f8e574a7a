"""Files that are mistaken for ONNX models, known by their first bytes."""

import re

SNIFFED_BYTES = 256

_EXPORT_WEIGHTS = "Export the model that they belong to as ONNX, for example with `optimum-cli export onnx`"
GIVE_THE_MODULE = (
    "Load it into its module in PyTorch. Then give that module to strop.compile with example_inputs, "
    "or save a .pt2 file with torch.export.save"
)
_KNOWN = (
    (rb"\x89STROP", "already compiled. Give the ONNX model that it was made from"),
    (rb"version https://git-lfs", "a Git LFS pointer, not the file that it stands for. Fetch that with `git lfs pull`"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)",
        "an HTML page, probably the one that shows the file. Download it again from its raw link",
    ),
    (
        rb"PK\x03\x04.*/(data/weights/|archive_format)",
        "a PyTorch program. Give the path of its .pt2 file to strop.compile: sessions and bytes are for ONNX only",
    ),
    (rb"PK\x03\x04.*data\.pkl|\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", f"a PyTorch checkpoint. {GIVE_THE_MODULE}"),
    (
        rb"PK\x03\x04",
        f"a zip archive. Unpack it, if it holds an ONNX model. Is it a PyTorch checkpoint? {GIVE_THE_MODULE}",
    ),
    (rb"\x1f\x8b\x08", "compressed with gzip. Unpack it"),
    (rb"GGUF", f"a GGUF file, which holds only weights. {_EXPORT_WEIGHTS}"),
    (rb".{4}\x00{4}\{", f"a safetensors file, which holds only weights. {_EXPORT_WEIGHTS}"),
    (rb".{4}TFL3", "a TFLite model. Convert it to ONNX with `python -m tf2onnx.convert --tflite`"),
    (rb".{4}ORTM", "in ONNX Runtime's own ORT format. Give the .onnx file that it was converted from"),
)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


def foreign_format(head: bytes) -> str | None:
    """Return what the file is and what to do about it, to follow "FILE is"."""
    return next((text for pattern, text in _KNOWN if re.match(pattern, head, re.DOTALL)), None)


def is_pickle(head: bytes) -> bool:
    return bool(_PICKLE.match(head))
