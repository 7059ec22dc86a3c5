"""If torch deprecates its RPC, every process of every group would warn. The user hears it once."""

import re
import warnings
from typing import Any

held: list[str] = []
_show = warnings.showwarning


def hold_back() -> None:
    """Call before torch is imported. Forks inherit it."""
    global _show
    if warnings.showwarning is not _hold_or_show:
        _show, warnings.showwarning = warnings.showwarning, _hold_or_show


def _hold_or_show(
    message: Warning | str, category: type[Warning], *source: Any, **more: Any
) -> None:
    text = " ".join(str(message).split())
    is_deprecation = issubclass(category, DeprecationWarning | FutureWarning) or "deprecat" in text
    if is_deprecation and re.search(r"(?<![a-z])(rpc|rref|tensorpipe)", text, re.IGNORECASE):
        held[:] = held or [text]
    else:
        _show(message, category, *source, **more)
