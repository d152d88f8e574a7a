"""Where a cluster is, and whether it may be reached in that way. Nothing here touches the network."""

import os
import re
from dataclasses import KW_ONLY, dataclass
from ipaddress import ip_address
from pathlib import Path

from strop.errors import InputError
from strop.system.files import PathLike, looks_like_database

_MOST_LOCAL_WORKERS = 64
_ADDRESS = re.compile(
    r"(?:(?P<scheme>tcp|tls)://)?(?P<host>[\w.-]+|\[[\da-f:.]+\])(?::(?P<port>\d{1,5}))?/?", re.ASCII | re.IGNORECASE
)
_DEFAULT_PORT = 8786


@dataclass(frozen=True)
class Cluster:
    """A Dask cluster on which `strop.tune` builds and measures. See docs/reference/cluster.md.

    address: The scheduler's, as `tls://HOST:PORT`. `local:N` starts N workers on this machine.
    tls_ca, tls_cert, tls_key: PEM files with the authority's certificate, your certificate and its key. By default they
        are the client's files in Dask's configuration.
    insecure: Allow an unencrypted connection to another machine.
    """

    address: str
    _: KW_ONLY
    tls_ca: PathLike | None = None
    tls_cert: PathLike | None = None
    tls_key: PathLike | None = None
    insecure: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.address, str) or not (self.local_workers or self._parts):
            raise InputError(
                f"{self.address!r} is not a cluster. Write its scheduler's address like tls://HOST:8786, "
                f"or local:N for 1 to {_MOST_LOCAL_WORKERS} workers on this machine."
            )
        for flag, path in (("--tls-ca", self.tls_ca), ("--tls-cert", self.tls_cert), ("--tls-key", self.tls_key)):
            if path is not None and not (isinstance(path, str | os.PathLike) and os.path.isfile(_expanded(path))):
                raise InputError(f"there is no file {path}. Give {flag} a PEM file.")
            if path is not None and looks_like_database(_expanded(path)):
                raise InputError(f"{path} is a database. Give {flag} a PEM file.")
        if self.tls_files and (self.local_workers or self.address.lower().startswith("tcp://")):
            raise InputError(
                f"{self.address} would not use the certificates. Write tls://HOST:PORT, or leave them out."
            )

    @property
    def local_workers(self) -> int:
        match = re.fullmatch(r"local:([0-9]{1,2})", self.address)
        return int(match[1]) if match and int(match[1]) <= _MOST_LOCAL_WORKERS else 0

    @property
    def _parts(self) -> tuple[str, str, int] | None:
        if not (match := _ADDRESS.fullmatch(self.address)) or match["host"].lower() == "local":
            return None
        port = int(match["port"] or _DEFAULT_PORT)
        return ((match["scheme"] or "").lower(), match["host"], port) if 0 < port < 1 << 16 else None

    @property
    def tls_files(self) -> dict[str, str]:
        """Those that were given, under the names that Dask's `Security` takes."""
        files = {"tls_ca_file": self.tls_ca, "tls_client_cert": self.tls_cert, "tls_client_key": self.tls_key}
        return {name: _expanded(path) for name, path in files.items() if path is not None}

    def checked_url(self, has_certificates: bool) -> str:
        """An address with no scheme is encrypted if there are certificates."""
        assert self._parts
        scheme, host, port = self._parts
        scheme = scheme or ("tls" if has_certificates or self.tls_files else "tcp")
        if scheme == "tls" and not has_certificates:
            raise InputError(
                f"{self.address} needs certificates. Give --tls-ca, --tls-cert and --tls-key, "
                "or set them under distributed.comm.tls in Dask's configuration."
            )
        if scheme == "tcp" and host.lower() == "localhost":
            host = "127.0.0.1"  # whatever a resolver might say
        if scheme == "tcp" and not self.insecure and not _is_loopback(host):
            raise InputError(
                f"{self.address} is not encrypted, so anyone on the way could read your models and run code on every "
                "machine. Use tls:// with --tls-ca, --tls-cert and --tls-key, or insist with --insecure."
            )
        return f"{scheme}://{host}:{port}"


def _expanded(path: PathLike) -> str:
    return os.path.expanduser(Path(path))


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
