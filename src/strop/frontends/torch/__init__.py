"""PyTorch's models in, through PyTorch's own ONNX exporter. Importing a module of this package may import torch."""
