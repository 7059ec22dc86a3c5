"""The address of someone else's server, as `--target` names it."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

KEY = "ACTORBENCH_TARGET_KEY"  # the variable of the environment that holds its key
_PORTS = {"ws": 80, "http": 80, "wss": 443, "https": 443}
_MODEL_PATH = re.compile(r"(.*/v2)/models/[^/]+(/versions/[^/]+)?")
_EXPECTED = "expected ws://HOST:PORT for openpi, or http://HOST:PORT/v2/models/NAME"


@dataclass(frozen=True)
class Target:
    url: str
    authority: str  # the host and any port, as in the URL
    host: str
    port: int
    path: str
    is_openpi: bool  # and otherwise of the Open Inference Protocol
    uses_tls: bool

    @staticmethod
    def of(url: str) -> "Target":
        """Raises ValueError, whose text never quotes the URL, since that may hold a secret."""
        if re.search(r"[@?#]", url):
            raise ValueError(
                "a URL with a password or a query is refused, since it would be saved and shown; "
                f'put the key in {KEY}, or for a password "Basic " and USER:PASSWORD in base64'
            )
        try:
            parts = urlsplit(url)
            port = parts.port or _PORTS[parts.scheme]
        except (ValueError, KeyError):
            raise ValueError(_EXPECTED) from None
        if not (parts.scheme in _PORTS and parts.hostname and re.fullmatch(r"[!-~]+", url)):
            raise ValueError(_EXPECTED)
        is_openpi, path = parts.scheme.startswith("ws"), parts.path
        if not is_openpi:
            path = path.rstrip("/")
            if not _MODEL_PATH.fullmatch(path):
                path = path.removesuffix("/infer")
            if not _MODEL_PATH.fullmatch(path):
                raise ValueError(f"it names no model; {_EXPECTED}")
        whole = f"{parts.scheme}://{parts.netloc}{path}"
        uses_tls = parts.scheme in ("wss", "https")
        return Target(whole, parts.netloc, parts.hostname, port, path, is_openpi, uses_tls)

    @property
    def protocol(self) -> str:
        return "openpi" if self.is_openpi else "oip"

    @property
    def health_path(self) -> str:
        """Of a server of the Open Inference Protocol."""
        return _MODEL_PATH.sub(r"\1/health/ready", self.path)


def url(text: str) -> str:
    return Target.of(text).url
