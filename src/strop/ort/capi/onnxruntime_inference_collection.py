"""Where ONNX Runtime defines its sessions and values."""

from strop.api.ort.binding import IOBinding
from strop.api.ort.session import InferenceSession, Session
from strop.api.ort.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
