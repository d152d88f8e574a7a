"""Kernels on a GPU, through OpenCL or WebGPU."""
