"""A tensor of raw records, viewed as one tensor for each field."""

import math

import torch

from bench.errors import BadInput, RunFailed
from bench.wire.casting import cast, to_array
from bench.wire.layout import Layout

_MOST_VIEWS = 4096
_WIDENED = {(torch.float16, torch.float32), (torch.bfloat16, torch.float32)}


class RecordTensor:
    """One block of bytes, so that any state or reply crosses to a GPU in a single copy."""

    def __init__(self, layout: Layout, raw: torch.Tensor) -> None:
        self.raw = raw.view(-1, layout.nbytes)
        self._fields = []
        for field, start in zip(layout.fields, layout.offsets):
            dtype = getattr(torch, field.dtype)
            end = start + math.prod(field.shape) * dtype.itemsize
            self._fields.append(self.raw[:, start:end].view(dtype).view(-1, *field.shape))
        self._views: dict[tuple[int, int], tuple[torch.Tensor, torch.Size]] = {}
        self._targets: dict[int, list[tuple[torch.Tensor, torch.Size, torch.dtype]]] = {}

    @staticmethod
    def allocate(layout: Layout, capacity: int, device: torch.device) -> "RecordTensor":
        return RecordTensor(
            layout, torch.zeros(capacity, layout.nbytes, dtype=torch.uint8, device=device)
        )

    def read(self, count: int, first: int = 0) -> list[torch.Tensor]:
        """A contiguous tensor for each field, as a model expects. A lone field needs no copy."""
        if len(self._fields) > 1:
            return [field[first : first + count].contiguous() for field in self._fields]
        view, shape = self._views.get((first, count), (None, None))
        if view is None or view.shape != shape:  # a model may reshape its input in place
            if len(self._views) == _MOST_VIEWS:
                self._views.clear()
            view = self._fields[0][first : first + count]
            self._views[first, count] = view, view.shape
        return [view]

    def write(self, count: int, tensors: list[torch.Tensor]) -> None:
        targets = self._targets.get(count)
        if targets is None:
            rows = [field[:count] for field in self._fields]
            targets = self._targets[count] = [(each, each.shape, each.dtype) for each in rows]
        for (target, shape, dtype), tensor in zip(targets, tensors):
            # copy_ would broadcast, and hand one observer's answer to another.
            if tensor.shape != shape:
                raise RunFailed(
                    f"the model returned shape {tuple(tensor.shape)} for a batch of {count}, "
                    f"but {tuple(shape)} was expected"
                    + ("; does it call squeeze() without a dimension?" if count == 1 else "")
                )
            if tensor.dtype is not dtype and (tensor.dtype, dtype) not in _WIDENED:
                _check_values_fit(tensor, dtype)
            target.copy_(tensor)


def _check_values_fit(tensor: torch.Tensor, dtype: torch.dtype) -> None:
    """Refuse an output that the dry run's dtype cannot hold: copy_ would cut 2.75 to 2."""
    name = "the model's output"
    try:
        cast(to_array(tensor, name), str(dtype).removeprefix("torch."), name)
    except BadInput as error:
        raise RunFailed(
            f"{error}. That was its dtype at start-up, and now it is {tensor.dtype}; make the "
            "model return one dtype for all states"
        ) from None


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).numpy().data
