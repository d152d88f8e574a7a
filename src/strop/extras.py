"""The optional parts of Strop, and how to get each."""

from typing import NamedTuple

from strop.system import shell


class Extra(NamedTuple):
    use: str
    requirements: tuple[str, ...]  # as in pyproject.toml

    @property
    def packages(self) -> list[str]:
        return [requirement.partition(">=")[0] for requirement in self.requirements]


EXTRAS = {
    "bench": Extra("compare with other engines", ("onnxruntime>=1.19", "openvino>=2024.4")),
    "cluster": Extra("tune on a cluster", ("cryptography>=42", "distributed>=2025.4")),
    "cross": Extra("build for other systems", ("ziglang>=0.14",)),
    "hub": Extra("read hf:// models", ("huggingface_hub>=0.25",)),
    "opencl": Extra("use GPUs through OpenCL", ("pyopencl>=2024.3",)),
    "torch": Extra("read PyTorch's models", ("onnxscript>=0.7.2", "torch>=2.13")),
    "webgpu": Extra("use GPUs through Metal or Vulkan", ("wgpu>=0.33,<0.34",)),
}


def how_to_install(extra: str) -> str:
    """It names the packages themselves: Strop is on no index, where `strop[extra]` could find a stranger's package."""
    return f"Install the extra {extra} with: pip install {shell.join(EXTRAS[extra].requirements)}"
