"""Building the agent."""

import hashlib
from functools import cache
from importlib.resources import files

from strop.codegen.cpu.cache import cached_code
from strop.codegen.cpu.host import pool_object
from strop.export.toolchain import find_toolchain
from strop.measure.machines.agent.protocol import VERSION
from strop.targets import TARGETS

# The agent must start on every processor of its architecture, to say what that can do.
BASELINES = {target.architecture: target for target in TARGETS.values()}


@cache
def agent_binary(architecture: str) -> bytes:
    """Return a static executable for Linux."""
    target = BASELINES[architecture]
    inputs = {"agent.c": files(__package__).joinpath("agent.c").read_bytes(), "pool.o": pool_object(target)}
    digest = hashlib.sha256(b"".join(inputs.values())).hexdigest()

    def build() -> bytes:
        return find_toolchain(target, static=True).static_executable(inputs, [f"-DPROTOCOL={VERSION}"])

    return cached_code(f"agent {VERSION} {digest}", target, build)
