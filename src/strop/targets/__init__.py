"""Targets: their features, dot instructions and names, and which of them a machine runs."""

from strop.targets.host import can_run, default_threads, host_device, resolve_target
from strop.targets.target import TARGETS, Device, Target

__all__ = ["TARGETS", "Device", "Target", "can_run", "default_threads", "host_device", "resolve_target"]
