"""Load and run compiled code."""

from strop.codegen.program import Program
from strop.runtime.file import read_program, read_programs, write_programs
from strop.runtime.model import Model, load
from strop.runtime.state import State
from strop.runtime.tensor_info import TensorInfo

__all__ = ["Model", "Program", "State", "TensorInfo", "load", "read_program", "read_programs", "write_programs"]
