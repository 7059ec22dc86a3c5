"""The process of one check, which writes its outcome to a file."""

import importlib
import signal
from pathlib import Path

import msgspec
import torch

from bench.check.runner import CHECKS, Failed, Outcome, Skipped, require
from bench.errors import BenchError, in_one_line
from bench.host import process


def main(name: str, device: str, result: str) -> None:
    process.end_with_parent(signal.SIGKILL)
    Path(result).write_bytes(msgspec.json.encode(outcome_of(name, device)))


def outcome_of(name: str, device: str) -> Outcome:
    """For the name "device", the text is that device's own name, and then a description."""
    try:
        if name == "device":
            return Outcome(name=name, status="ok", text=_describe(device))
        if device.startswith("cuda"):
            torch.cuda.set_device(device)
        torch.manual_seed(0)
        check = getattr(importlib.import_module(f"bench.check.{CHECKS[name]}"), name)
        return Outcome(name=name, status="ok", text=check(device))
    except Skipped as reason:
        return Outcome(name=name, status="skipped", text=str(reason))
    except (Failed, BenchError) as error:
        return Outcome(name=name, status="failed", text=" ".join(str(error).split()))
    except Exception as error:
        return Outcome(name=name, status="failed", text=in_one_line(error))


def _describe(device: str) -> str:
    gpus = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    if device == "cpu" or (device == "auto" and not gpus):
        return f"cpu with torch {torch.__version__}"
    index = int(device.partition(":")[2] or 0)
    require(index < gpus, f"torch {torch.__version__} finds {gpus or 'no'} GPU(s)")
    return f"cuda:{index} ({torch.cuda.get_device_name(index)}) with torch {torch.__version__}"
