"""ONNX Runtime's Python interface, on Strop's models. The public module is `strop.ort`."""
