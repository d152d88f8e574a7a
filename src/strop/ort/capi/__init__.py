"""The inner modules of ONNX Runtime that programs import from, under the same names."""

from strop.ort.capi import onnxruntime_inference_collection, onnxruntime_pybind11_state

__all__ = ["onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
