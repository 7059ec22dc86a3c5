"""`--watch`: load a state dict whenever its file has changed."""

import os
import pickle
import warnings

import torch

from bench.errors import BadInput, in_one_line
from bench.models.files.sb3_policy import EXPLORATION_RATE
from bench.serve.backend import Backend

Stamp = tuple[int, ...]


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
        self._seen: Stamp | None = self._stamp()
        self._tried: Stamp | None = None

    def look(self) -> str | None:
        """Load the file if it is new, and as it was at the last look. Returns what to say."""
        stamp, seen = self._stamp(), self._seen
        self._seen = stamp
        if stamp is None or stamp != seen or stamp == self._tried:
            return None
        self._tried = stamp
        try:
            weights = self._read()
            if self._stamp() != stamp:
                return None
            return f"loaded {self._path} as version {self._backend.update(weights)}"
        except BadInput as error:
            text = str(error).replace(" The old weights go on serving", "").rstrip(".")
            return f"warning: the old weights go on serving, and not {self._path}: {text}"

    def _stamp(self) -> Stamp | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _read(self) -> object:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return torch.load(self._path, "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise BadInput(
                "it holds more than tensors, or is damaged; save it with "
                "torch.save(net.state_dict(), FILE)"
            ) from None
        except Exception as error:
            raise BadInput(f"it is half written or damaged ({in_one_line(error)})") from None
