"""Opening, replacing and trusting files."""

import errno
import msvcrt
import os
import stat
import sys
import time
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID
from pathlib import Path

from strop.system.windows.api import function

assert sys.platform == "win32"

MACHINE_FOLDER = Path(os.environ.get("PROGRAMDATA") or "C:/ProgramData")
UNLOCKED_VFS = "win32-none"

_GENERIC_READ = 0x80000000
_SHARE_EVERYTHING = 7  # reading, writing and deleting
_OPEN_EXISTING = 3
_OPEN_LINK_ITSELF = 0x00200000
_NAME_SURROGATE = 0x20000000  # in a reparse tag: the file stands for another name, as links and junctions do
# The rights to write, append, delete a child, delete, change the rules and take ownership; then two generic ones.
_RIGHTS_TO_CHANGE = 0x2 | 0x4 | 0x40 | 0x10000 | 0x40000 | 0x80000 | 0x10000000 | 0x40000000
# The system and its administrators, who can change anything, and two names for a file's owner.
_TRUSTED_ACCOUNTS = {"S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4"}
_ERRORS_OF_USE = (5, 32)  # "access is denied" and "used by another process"
_PAUSES = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)  # seconds before each attempt

_create_file = function("CreateFileW", LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE, result=HANDLE)


def open_without_following(path: Path, writable: bool = False) -> int:
    """Return a descriptor of an existing file, without following a link. The file can be deleted while it is open.

    No lock here needs a `writable` file, and another user's file would refuse that, so it is only opened to be read.
    """
    handle = _create_file(
        os.fspath(path), _GENERIC_READ, _SHARE_EVERYTHING, None, _OPEN_EXISTING, _OPEN_LINK_ITSELF, None
    )
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT | os.O_RDONLY)


def create_public_file(path: Path) -> None:
    """Create an empty file, which every user of its folder can read. Raises `FileExistsError` if there is one."""
    path.touch(exist_ok=False)


def is_private(file: Path | int) -> bool:
    """Whether a file or folder is this user's, and nobody else may write to it. A link is not followed."""
    import pywintypes  # not at the top, as `strop --help` imports this module
    import win32security as security

    status = os.fstat(file) if isinstance(file, int) else os.lstat(file)
    if status.st_reparse_tag & _NAME_SURROGATE:
        return False
    wanted = security.OWNER_SECURITY_INFORMATION | security.DACL_SECURITY_INFORMATION
    try:
        if isinstance(file, int):
            rules = security.GetSecurityInfo(msvcrt.get_osfhandle(file), security.SE_FILE_OBJECT, wanted)
        else:
            rules = security.GetNamedSecurityInfo(os.fspath(file), security.SE_FILE_OBJECT, wanted)
        token = security.OpenProcessToken(-1, security.TOKEN_QUERY)
        user, _ = security.GetTokenInformation(token, security.TokenUser)
        writers = [rules.GetSecurityDescriptorOwner()]
        entries = rules.GetSecurityDescriptorDacl()
        if entries is None:  # everyone may do anything, as on a FAT disk
            return False
        for number in range(entries.GetAceCount()):
            (kind, flags), rights, *_, account = entries.GetAce(number)
            applies_here = kind != security.ACCESS_DENIED_ACE_TYPE and not flags & security.INHERIT_ONLY_ACE
            if applies_here and rights & _RIGHTS_TO_CHANGE:
                writers.append(account)
        return all(x == user or security.ConvertSidToStringSid(x) in _TRUSTED_ACCOUNTS for x in writers)
    except (pywintypes.error, NotImplementedError, TypeError):  # the rules are unreadable, or of an unknown kind
        return False


def is_stream(name: str) -> bool:
    r"""Whether the path is that of a pipe or a device, such as `NUL` or `\\.\pipe\out`."""
    return os.path.abspath(name).startswith("\\\\.\\") or (os.path.exists(name) and not os.path.isfile(name))


def is_closed_pipe(error: OSError) -> bool:
    """The C library reports a write to such a pipe as an invalid argument."""
    is_from_a_write = error.errno == errno.EINVAL and error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError) or (is_from_a_write and stat.S_ISFIFO(os.fstat(1).st_mode))


def replace(draft: Path, final: Path) -> None:
    """Give a file the name of another in one step.

    Windows refuses while either is open. Virus scanners and indexers open new files for a moment, so this tries again.
    """
    if os.path.exists(final) and not os.access(final, os.W_OK):
        draft.chmod(stat.S_IWRITE)  # it may have been given that mode too, and could then not be removed
        raise PermissionError(errno.EACCES, "it is read-only", os.fspath(final))
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            os.replace(draft, final)
            return
        except PermissionError as error:
            if error.winerror not in _ERRORS_OF_USE:
                raise
    raise OSError(errno.EBUSY, "it is open in a program", os.fspath(final))
