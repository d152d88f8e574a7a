"""ONNX models in, graphs out."""

from strop.frontend.inputs import Binding
from strop.frontend.reader import read_model
from strop.frontend.source import Source, load_proto, source_name

__all__ = ["Binding", "Source", "load_proto", "read_model", "source_name"]
