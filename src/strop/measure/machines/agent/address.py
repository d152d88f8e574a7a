"""How a device is written, and the command that reaches it."""

import os
import re
import shutil
from dataclasses import dataclass
from urllib.parse import unquote

from strop.errors import InputError
from strop.system import shell

_SSH = re.compile(
    r"ssh://(?:(?P<user>[^/]+)@)?(?:\[(?P<v6>[\w:.%]+)\]|(?P<host>[\w.][\w.-]*))(?::(?P<port>\d{1,5}))?/?"
)
_USER = re.compile(r"\w[\w.@\\-]*\$?")
# Nothing here concerns keys or their checking, which stay as the user has configured them.
_SSH_OPTIONS = (
    *("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=5", "ServerAliveCountMax=6"),
    *("ClearAllForwardings=yes", "RemoteCommand=none"),
)
_EMULATORS = re.compile(r"qemu-.*|valgrind.*|sde(64)?|box64|blink|FEX\w*|rosetta")


@dataclass(frozen=True)
class DeviceAddress:
    spec: str  # as the user wrote it
    command: tuple[str, ...]
    is_ssh: bool

    @property
    def names_an_emulator(self) -> bool:
        return not self.is_ssh and any(_EMULATORS.fullmatch(os.path.basename(word)) for word in self.command)

    def starting(self, agent: str) -> list[str]:
        """Return the command that runs a local file (exec), or a line of shell on the device (ssh)."""
        if self.is_ssh or not any("{agent}" in word for word in self.command):
            return [*self.command, agent]
        return [word.replace("{agent}", agent) for word in self.command]


def parse_address(spec: str) -> DeviceAddress:
    if spec.startswith("exec:") and "\0" not in spec:
        return DeviceAddress(spec, _words(spec.removeprefix("exec:"), "Write it like exec:qemu-aarch64."), is_ssh=False)
    match = _SSH.fullmatch(spec)
    user = unquote(match["user"] or "") if match else ""
    if ":" in user:
        raise InputError("a device's address cannot hold a password. Log in with a key: see ssh-copy-id.")
    if not match or (user and not _USER.fullmatch(user)) or not 0 < int(match["port"] or 22) < 1 << 16:
        raise InputError(f"{spec!r} is not a device. Write ssh://USER@HOST[:PORT], or exec:COMMAND.")
    command = [*_words(os.environ.get("STROP_SSH") or "ssh", "Install OpenSSH, or name it in STROP_SSH."), "-T"]
    command += [word for option in _SSH_OPTIONS for word in ("-o", option)]
    if user:
        command += ["-l", user]
    if match["port"]:
        command += ["-p", match["port"]]
    return DeviceAddress(spec, (*command, "--", match["v6"] or match["host"]), is_ssh=True)


def _words(command: str, remedy: str) -> tuple[str, ...]:
    try:
        program, *arguments = shell.split(command)
    except ValueError:
        raise InputError(f"{command!r} is not a command. {remedy}") from None
    if "{agent}" not in program and not shutil.which(program):
        raise InputError(f"there is no program {program!r}. {remedy}")
    return (program, *arguments)
