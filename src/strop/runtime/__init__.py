"""Load and run compiled code."""

from strop.runtime.file import read_program, write_program
from strop.runtime.model import Model, TensorInfo, load_model
from strop.codegen.program import Program

__all__ = ["Model", "Program", "TensorInfo", "load_model", "read_program", "write_program"]
