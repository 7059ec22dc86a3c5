"""Which of the user's files a member reads as it sets up: its code, and any checkpoint."""

import contextlib
import os
import re
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.processes.channel import Channel
from bench.processes.messages import FilesRead

_OF_THE_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", "/usr/include")
_OF_PYTHON = (
    Path(sys.prefix, "lib"),
    Path(sys.base_prefix, "lib"),
    Path(site.getusersitepackages()),
    Path(__file__).parents[2],
)
_CACHES = re.compile(
    r"/(__pycache__|torchinductor_[^/]*|\.triton|\.cache/matplotlib|[^/]*\.egg-info)/"
)


@contextlib.contextmanager
def reporting_reads(fork_server: Channel, scratch: Path) -> Iterator[None]:
    """Reports the modules imported and the files opened inside it.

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
    read_only, written_too = (
        sorted(path for path in paths if _is_the_users(path, scratch))
        for paths in (read - written, written)
    )
    fork_server.send(FilesRead(read_only, written_too))


def _is_the_users(path: str, scratch: Path) -> bool:
    folders = tuple(f"{folder}{os.sep}" for folder in (*_OF_THE_SYSTEM, *_OF_PYTHON, scratch))
    return not (path.startswith(folders) or _CACHES.search(path)) and os.path.isfile(path)
