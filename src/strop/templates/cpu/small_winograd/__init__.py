"""Winograd convolution of small images, which wait for their weights."""

from strop.templates.cpu.small_winograd.template import SmallWinograd

__all__ = ["SmallWinograd"]
