"""Readers of what users bring: ONNX models, custom operators, task files and TVM logs."""
