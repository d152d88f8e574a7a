"""Automatic schedules: a space derived from a tensor expression alone."""

from strop.templates.auto.template import Auto

__all__ = ["Auto"]
