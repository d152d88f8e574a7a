"""ONNX models in, graphs out."""

from strop.frontends.binding import Binding
from strop.frontends.onnx.reader import read_model
from strop.frontends.onnx.source import Source, load_proto, source_name

__all__ = ["Binding", "Source", "load_proto", "read_model", "source_name"]
