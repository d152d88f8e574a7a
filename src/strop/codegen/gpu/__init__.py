"""The back end for GPUs: loop IR to OpenCL C or WGSL, which the `drivers` compile and run."""
