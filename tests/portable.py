"""What tests must do differently on Windows."""

import ctypes
import os
import signal
import subprocess
import sys

import psutil
import pytest

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")

# A console's keys reach every process that shares it, so this joins the console of the process that they are meant for.
_PRESS = """
import ctypes, signal, sys
process, key = map(int, sys.argv[1:])
kernel32 = ctypes.windll.kernel32
kernel32.FreeConsole()
assert kernel32.AttachConsole(process)
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGBREAK, signal.SIG_IGN)
assert kernel32.GenerateConsoleCtrlEvent(key, 0)
"""


def posix_only(what):
    """A mark for a test of something that Windows lacks."""
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


def windows_only(what):
    """A mark for a test of something that only Windows has. Other systems leave it to `make test-wine`."""
    return pytest.mark.windows(what)


class Stoppable(subprocess.Popen):
    """A process that a user can stop. On Windows it has a hidden console of its own."""

    def __init__(self, command, **options):
        super().__init__(command, creationflags=subprocess.CREATE_NO_WINDOW if WINDOWS else 0, **options)

    def stop(self, how):
        """`how` is "ctrl-c", "kill" or "terminate", which is SIGTERM or Ctrl-Break."""
        if how == "kill":
            self.kill()
        elif WINE and how == "terminate":
            pytest.skip("Wine cannot send Ctrl-Break")
        elif WINDOWS:
            key = signal.CTRL_C_EVENT if how == "ctrl-c" else signal.CTRL_BREAK_EVENT
            subprocess.run([sys.executable, "-S", "-c", _PRESS, str(self.pid), str(int(key))], check=True)
        else:
            self.send_signal(signal.SIGINT if how == "ctrl-c" else signal.SIGTERM)


def is_gone(process):
    """Whether a process of psutil's has ended."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def symlink(link, target):
    """Make a link, or skip the test where that needs a privilege."""
    try:
        os.symlink(target, link)
    except OSError:
        if not WINDOWS:
            raise
    if not os.path.islink(link):
        pytest.skip("this user cannot make symbolic links")


def file_name(name):
    """The name without the characters that this system forbids."""
    return name.translate(dict.fromkeys(map(ord, '<>:"|?*\udcff'))) if WINDOWS else name


def let_others_write(path):
    if not WINDOWS:
        path.chmod(0o777)
        return
    import win32security as security

    rules = security.ConvertStringSecurityDescriptorToSecurityDescriptor("D:(A;;FA;;;WD)", security.SDDL_REVISION_1)
    security.SetFileSecurity(str(path), security.DACL_SECURITY_INFORMATION, rules)
