"""`--watch`: load a state dict whenever its file has changed."""

import os
import pickle
import time
import warnings
import zipfile

import torch

from bench.errors import BadInput, in_one_line
from bench.models.files.sb3_policy import EXPLORATION_RATE
from bench.serve.backend import Backend

Stamp = tuple[int, ...]
_WRITING_S = 3  # for which a file that is there at the start may still be half written


class Watcher:
    def __init__(self, backend: Backend, path: str) -> None:
        facts = backend.weight_facts()
        if facts.fixed_because:
            raise BadInput(f"--watch cannot update this model, since {facts.fixed_because}")
        if left := [name for name in facts.extras if name != EXPLORATION_RATE]:
            raise BadInput(
                f"--watch would leave the model's normaliser ({left[0]}) behind, since a state "
                "dict lacks it; restart the server for new weights, or use bench.Server's update"
            )
        if os.path.isdir(path) or not os.path.isdir(os.path.dirname(path) or "."):
            raise BadInput(f"--watch {path} must name a file, in a folder that exists")
        self._backend, self._path = backend, path
        self._seen: Stamp | None = None
        self._tried: Stamp | None = None

    def start(self) -> str:
        """Returns what to say. After a restart, the model's own weights must not stand in."""
        until_s = time.monotonic() + _WRITING_S
        while stamp := self._stamp():
            self._seen = self._tried = stamp
            try:
                if line := self._load(stamp):
                    return line
            except BadInput as error:
                if time.monotonic() > until_s:
                    raise BadInput(f"--watch {self._path}: {_cause(error)}") from None
            time.sleep(_WRITING_S / 10)
        return f"warning: {self._path} is not there yet, so the model's own weights are served"

    def look(self) -> str | None:
        """Load the file if it is new, and as it was at the last look. Returns what to say."""
        stamp, seen = self._stamp(), self._seen
        self._seen = stamp
        if stamp is None or stamp != seen or stamp == self._tried:
            return None
        self._tried = stamp
        try:
            return self._load(stamp)
        except BadInput as error:
            return f"warning: the old weights go on serving, and not {self._path}: {_cause(error)}"

    def _load(self, stamp: Stamp) -> str | None:
        """None if the file changed while it was read."""
        weights = self._read()
        if self._stamp() != stamp:
            return None
        return f"loaded {self._path} as version {self._backend.update(weights)}"

    def _stamp(self) -> Stamp | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _read(self) -> object:
        try:
            _check_sums(self._path)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                weights = torch.load(self._path, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise BadInput(
                "it holds more than tensors, or is damaged; save it with "
                "torch.save(net.state_dict(), FILE)"
            ) from None
        except Exception as error:
            raise BadInput(f"it is half written or damaged ({in_one_line(error)})") from None
        if not isinstance(weights, dict):
            raise BadInput(f"it holds a {type(weights).__name__}, and no state dict")
        return weights


def _check_sums(path: str) -> None:
    """torch.load does not, and a copy may have its full length before it has all of its data."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.CRC:  # torch can be told to leave them out
                    archive.read(entry)


def _cause(error: BadInput) -> str:
    return str(error).replace(" The old weights go on serving", "").rstrip(".")
