"""Libraries that only some features need."""

import importlib.util

from bench.errors import BadInput

_MODULES = {"web": ("aiohttp", "httptools", "msgpack", "prometheus_client", "websockets")}


def require(extra: str, feature: str) -> None:
    if missing := [name for name in _MODULES[extra] if not importlib.util.find_spec(name)]:
        raise BadInput(f"{feature} needs the extra `{extra}`: pip install {' '.join(missing)}")
