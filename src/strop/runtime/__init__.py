"""Load and run compiled code."""

from strop.codegen.program import Program
from strop.runtime.file import read_program, write_program
from strop.runtime.model import Model, TensorInfo, load

__all__ = ["Model", "Program", "TensorInfo", "load", "read_program", "write_program"]
