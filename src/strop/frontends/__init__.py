"""Readers of what users bring: ONNX and PyTorch models, custom operators, task files and TVM logs."""
