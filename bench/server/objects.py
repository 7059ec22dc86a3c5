"""A model and an example that the user has as objects, on their way to the agent."""

import contextlib
import inspect
import io
import os
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle

from bench.errors import BadInput, in_one_line
from bench.host.shared_file import SharedFile, contents_of
from bench.models.source import Given
from bench.plan import rules
from bench.plan.server import Objects
from bench.server.sb3_models import factory_of, is_sb3_model
from bench.wire.layout import Layout

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Packed:
    file: SharedFile  # a pickle of `Given`
    is_by_torch: bool
    picks_its_device: bool = False


def is_named(model: object) -> bool:
    return model is None or isinstance(model, str | os.PathLike)


def describe(model: Any, example: Any, is_added: bool = False) -> Objects:
    if is_named(model):
        return Objects(has_example=example is not None)
    name = getattr(model, "__name__", type(model).__name__)
    takes_args = _is_factory(model, example, is_added) or is_sb3_model(model)

    def may_have(method: str | None) -> bool:
        return bool(method and (takes_args or hasattr(model, method)))

    return Objects(name, takes_args, example is not None, may_have)


def pack(model: Any, example: Any, reference: str, objects: Objects, usual: Any = None) -> Packed:
    """`reference` is the plan's model, which counts if `model` is no object.

    `usual` is the example for a model that is given none and brings none.
    """
    given = Given(None, None if example is None else _as_arrays(example), usual)
    if is_sb3_model(model):
        return _dump(replace(given, factory=factory_of(model)))
    if is_named(model):
        with contextlib.suppress(BadInput):  # the agent may still be able to import it
            return _dump(replace(given, factory=_of_main_script(reference)))
        return _dump(given)
    if objects.takes_args:
        return _dump(replace(given, factory=model))
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.jit.ScriptModule):  # it refuses to be pickled
        saved = io.BytesIO()
        torch.jit.save(model, saved)
        return _dump(replace(given, factory=_Script(saved.getvalue())))
    is_module = torch and isinstance(model, torch.nn.Module)
    packed = _dump(replace(given, factory=partial(_same, model)))
    return replace(packed, picks_its_device=not is_module)


def unpack(packed: Packed, device: "torch.device") -> Given:
    """What a module had on its owner's GPU comes to `device`. Any other callable picks its own."""
    import torch

    from bench.models.preparing import from_gpus_to

    data = contents_of(packed.file.fd)
    if not packed.is_by_torch:
        return pickle.loads(data)
    where = None if packed.picks_its_device else from_gpus_to(device)
    given: Given = torch.load(io.BytesIO(data), map_location=where, weights_only=False)
    if isinstance(given.factory, _Script):
        return replace(given, factory=partial(given.factory, device))
    return given


def _as_arrays(example: Any) -> Any:
    """A tensor may be on a GPU, or be a view that would take all of a large buffer along."""
    layout = Layout.of(example)
    rules.check_example(layout.data_bytes)
    return layout.decode(layout.encode([example]))[0]


def _is_factory(model: Any, example: Any, is_added: bool) -> bool:
    """A plain function that comes with an example is the model itself.

    An added model needs no example, so there that also holds for a function that needs arguments.
    """
    is_function = inspect.isroutine(model) or isinstance(model, partial)
    if is_function and is_added:
        try:
            inspect.signature(model).bind()
        except (TypeError, ValueError):
            return False
    return inspect.isclass(model) or (is_function and example is None)


def _of_main_script(reference: str) -> Any:
    """Importing the running script in the agent would run all of it again."""
    source, _, name = reference.rpartition(":")
    main = sys.modules["__main__"]
    file = getattr(main, "__file__", None)
    if source == "__main__" or (file and os.path.realpath(source) == os.path.realpath(file)):
        return getattr(main, name, None)
    return None


def _dump(given: Given) -> Packed:
    """cloudpickle also carries the code of a class that a script or a notebook defines."""
    torch, saved = sys.modules.get("torch"), io.BytesIO()
    try:
        with _carrying_unimportable_code():
            if torch:
                torch.save(given, saved, pickle_module=cloudpickle)
            else:
                cloudpickle.dump(given, saved)
    except Exception as error:
        raise BadInput(
            f"the model cannot be copied to the server's process: {in_one_line(error)}; put a "
            'function that makes it in a file, and pass model="FILE.py:NAME"'
        ) from None
    return Packed(SharedFile.in_memory(saved.getvalue()), is_by_torch=bool(torch))


@contextlib.contextmanager
def _carrying_unimportable_code() -> Iterator[None]:
    """Such as a file that was loaded by its path, or the script in a process that `spawn` made."""
    carried = cloudpickle.list_registry_pickle_by_value() | {"__main__"}
    with contextlib.ExitStack() as undo:
        for name, module in sys.modules.copy().items():
            if type(module) is not ModuleType or module.__name__ != name or name in carried:
                continue
            is_source = str(vars(module).get("__file__")).endswith(".py")
            if is_source and not _is_importable(name.partition(".")[0], tuple(sys.path)):
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


@cache
def _is_importable(package: str, path: tuple[str, ...]) -> bool:
    """`path` only keys the cache."""
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


def _same(model: Any) -> Any:
    return model


@dataclass(frozen=True)
class _Script:
    saved: bytes

    def __call__(self, device: "torch.device") -> Any:
        import torch

        return torch.jit.load(io.BytesIO(self.saved), map_location=device)
