"""Load and run compiled code."""

from strop.codegen.program import Program
from strop.runtime.file import read_program, write_program
from strop.runtime.model import Model, TensorInfo, load_model

__all__ = ["Model", "Program", "TensorInfo", "load_model", "read_program", "write_program"]
