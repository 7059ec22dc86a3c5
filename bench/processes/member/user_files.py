"""Which of the user's files a member reads as it sets up: its code, and any checkpoint."""

import contextlib
import os
import site
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_NOT_THE_USERS = (
    *("/proc", "/sys", "/dev", "/etc", "/run", "/usr/lib", "/usr/share", "/usr/include"),
    *(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)),
    *(site.getusersitepackages(), Path(__file__).parents[2]),
)
_CACHES = ("__pycache__", "torchinductor_", "actorbench-", ".triton", "matplotlib", ".egg-info")


@contextlib.contextmanager
def reporting_reads(report: Callable[[list[str]], object]) -> Iterator[None]:
    """Reports the modules imported and the files read inside it, but none that it also wrote.

    Python shows only what it opens itself. A file that a C library reads is missed, unless the
    settings name it.
    """
    read: set[str] = set()
    written: set[str] = set()
    is_listening = True

    def listen(event: str, arguments: tuple[Any, ...]) -> None:  # a hook can never be removed
        if is_listening and event == "open" and not isinstance(arguments[0], int):
            is_for_writing = arguments[2] & (os.O_WRONLY | os.O_RDWR)
            (written if is_for_writing else read).add(os.path.abspath(os.fsdecode(arguments[0])))

    known_modules = set(sys.modules)
    sys.addaudithook(listen)
    try:
        yield
    finally:
        is_listening = False
    for name in sys.modules.keys() - known_modules:
        # Not `getattr`, which a lazy module would answer by importing more.
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str):
            read.add(os.path.abspath(file))
    report(sorted(path for path in read - written if _is_the_users(path)))


def _is_the_users(path: str) -> bool:
    is_installed = path.startswith(tuple(f"{folder}{os.sep}" for folder in _NOT_THE_USERS))
    is_cache = any(name in part for name in _CACHES for part in Path(path).parts[-4:-1])
    return not (is_installed or is_cache) and os.path.isfile(path)
