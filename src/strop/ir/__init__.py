"""Tensor expressions (what to compute) and the loop IR (how)."""
