"""Compile and run kernels on a GPU, through OpenCL or WebGPU."""
