"""Forwards to `build`, for the modules that do not import from there yet."""

from strop.compiler.build import fitted

with_fitting_groups = fitted
