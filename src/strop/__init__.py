"""Strop: an auto-tuning compiler for neural networks."""
