"""Forwards to `codegen.program`, for the modules that do not import from there yet."""

from strop.codegen.program import Signature

__all__ = ["Signature"]
