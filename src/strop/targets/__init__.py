"""Facts about hardware: vector width, registers, caches."""

from strop.targets.host import can_run, default_threads, host_device, resolve_target
from strop.targets.target import TARGETS, Device, Target

__all__ = ["TARGETS", "Device", "Target", "can_run", "default_threads", "host_device", "resolve_target"]
