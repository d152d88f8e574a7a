"""Starting the agent on a device, and saying why that failed."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress

from strop.errors import StropError
from strop.export.toolchain import scratch_folder
from strop.measure.machines.agent.address import DeviceAddress
from strop.measure.machines.agent.binary import BASELINES, agent_binary
from strop.measure.machines.agent.protocol import GREETING, VERSION
from strop.system.host import ARCHITECTURE
from strop.system.pipes import Broken, Link

_PATIENCE = 60
_LINES_SHOWN = 3
# One login names the machine, takes the agent if it lacks it, and becomes it. The login shell may be any, so this is
# one line with no single quote, backslash or exclamation mark.
_BOOTSTRAP = " ".join(
    """
    umask 077; trap "" XFSZ; echo; echo strop-machine $(uname -s -m); read name size || exit 1;
    folder="${XDG_CACHE_HOME:-$HOME/.cache}/strop/agents"; agent="$folder/$name"; draft="$agent.$$";
    mkdir -p "$folder" && chmod 700 "$folder" || exit 1;
    [ -O "$folder" ] || { echo "$folder belongs to another user" >&2; exit 1; };
    whole() { [ -f "$1" ] && [ $(wc -c < "$1") -eq "$size" ]; };
    if whole "$agent"; then echo strop-copy no; else
        echo strop-copy yes;
        head -c "$size" > "$draft" && whole "$draft" && chmod 700 "$draft" && mv -f "$draft" "$agent"
        || { rm -f "$draft"; exit 1; };
    fi;
    exec "$agent"
    """.split()  # noqa: SIM905
)
_ELSEWHERE = "or set XDG_CACHE_HOME there to another folder"
_CAUSES = {  # by what ssh, or the device's shell, prints
    "IDENTIFICATION HAS CHANGED": (
        "its host key is not the one on record",
        "Find out why it has changed; if that is expected, remove the old one with ssh-keygen -R.",
    ),
    "Host key verification failed": ("its host key is not known", "Log in once with ssh, and check the key."),
    r"Permission denied \(|Too many authentication failures": (
        "it refused the login",
        "Check the user's name, and set up a key that needs no prompt (ssh-copy-id, ssh-add).",
    ),
    "No space left|quota exceeded|File too large": ("its disk is full", f"Free a megabyte there, {_ELSEWHERE}."),
    "Could not resolve hostname": ("its name is not known", "Check the spelling."),
    "Connection (refused|timed out|closed|reset)|No route to host|is unreachable": (
        "it does not answer",
        "Check that it is up, and that ssh can log in to it.",
    ),
    "Read-only file system|Permission denied|Not a directory|another user": (
        "the agent cannot be stored or run there",
        f"Mend the permissions, {_ELSEWHERE}.",
    ),
}


def launch(address: DeviceAddress, architecture: str | None, on_wait: Callable[[float], None]) -> Link:
    """Start an agent, and wait for its greeting. With no `architecture`, a command tries each. Raises `Broken`."""
    if address.is_ssh:
        return _over_ssh(address, on_wait)
    # The likeliest come first: one that the command names, and then this machine's.
    by_likelihood = sorted(BASELINES, key=lambda name: (name not in address.spec, name != ARCHITECTURE))
    first, *others = [architecture] if architecture else by_likelihood
    try:
        return _through_command(address, first, on_wait)
    except Broken:
        for other in others:
            with suppress(Broken, StropError):
                return _through_command(address, other, on_wait)
        raise


def explained(address: DeviceAddress, failure: Broken) -> str:
    """Return the cause, what was printed, and a remedy."""
    said = " ".join([line.strip() for line in str(failure).splitlines() if line.strip()][-_LINES_SHOWN:])
    for pattern, (cause, remedy) in _CAUSES.items():
        if address.is_ssh and re.search(pattern, str(failure)):
            return f"{cause} ({said}). {remedy}"
    remedy = "ssh can run commands there" if address.is_ssh else "the command runs a program with its stdin and stdout"
    return f"the agent did not start ({said}). Check that {remedy}."


def _over_ssh(address: DeviceAddress, on_wait: Callable[[float], None]) -> Link:
    link = Link(address.starting(f"sh -c '{_BOOTSTRAP}'"), on_wait)
    try:
        system, _, machine = link.line_after(b"strop-machine ", _PATIENCE).partition(" ")
        if system != "Linux" or machine not in BASELINES:
            raise StropError(
                f"it runs {system} on {machine}, and the agent needs Linux on x86-64 or AArch64. "
                "A Mac can serve through --cluster."
            )
        binary = agent_binary(machine)
        link.send(f"{hashlib.sha256(binary).hexdigest()[:24]} {len(binary)}\n".encode())
        if link.line_after(b"strop-copy ", _PATIENCE) == "yes":
            link.send(binary)
    except StropError:
        link.close()
        raise
    return _greeted(link)


def _through_command(address: DeviceAddress, architecture: str, on_wait: Callable[[float], None]) -> Link:
    binary = agent_binary(architecture)
    with scratch_folder() as folder:
        agent = folder / "strop-agent"
        agent.write_bytes(binary)
        agent.chmod(0o755)
        return _greeted(Link(address.starting(str(agent)), on_wait))


def _greeted(link: Link) -> Link:
    version = link.line_after(GREETING, _PATIENCE)
    if version != str(VERSION):
        link.close()
        raise StropError(
            f"its agent speaks version {version[:20]} of the protocol, and this Strop speaks {VERSION}. "
            "Let it run the agent that Strop sends, and not a copy from another release."
        )
    return link
