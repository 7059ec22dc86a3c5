"""Give the mock's kernels their results, by running each CUDA operator again on the CPU.

Torch's own CUDA code for the operator runs first, with its checks, allocations and waits. Device
memory is host memory here, so the CPU can then compute in place. In a capture, that computation
joins the graph. An operator that only CUDA has, such as a fused LSTM cell, gives garbage.
"""

import ctypes
import threading
import warnings

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

_HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_RUN_NO_KERNEL = ("empty", "resize", "set_", "_local_scalar_dense", "record_stream", "is_")
_kept_alive, _thread = [], threading.local()


def install():
    torch.backends.cudnn.enabled = False
    _profile_the_cpu_alone()
    _kept_alive.append(library := torch.library.Library("aten", "IMPL"))
    on_both = set.intersection(
        *(set(torch._C._dispatch_get_registrations_for_dispatch_key(k)) for k in ("CPU", "CUDA"))
    )
    for qualified in sorted(on_both | {"aten::copy_"}):
        space, _, name = qualified.partition("::")
        if space != "aten" or name.startswith(_RUN_NO_KERNEL):
            continue
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        if not operator.is_view:
            with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
                library.impl(name, _computing(operator), "CUDA", with_keyset=True)


def _profile_the_cpu_alone():
    """CUPTI, through which the profiler sees a GPU, crashes without NVIDIA's driver."""
    profile, cpu = torch.profiler.profile, torch.profiler.ProfilerActivity.CPU
    torch.profiler.profile = lambda **arguments: profile(**arguments | {"activities": [cpu]})


def _computing(operator):
    original = torch.library.get_kernel(operator, "CUDA")
    takes_tensor = [str(each.type) == "Tensor" for each in operator._schema.arguments]

    def kernel(keys, *args, **kwargs):
        # The 2 of `x * 2` arrives as a number, but is due as a tensor.
        boxed = [
            torch.tensor(x) if is_due and isinstance(x, int | float) else x
            for x, is_due in zip(args, takes_tensor)
        ]
        # An operator that works in place may call others, whose work must not be done twice.
        is_inner = getattr(_thread, "is_in_place", False)
        _thread.is_in_place = is_inner or operator._schema.is_mutable
        try:
            results = original.call_boxed(keys, *boxed, **kwargs)
        finally:
            _thread.is_in_place = is_inner
        if not is_inner:
            _enqueue(operator, args, kwargs, results)
        return results

    return kernel


def _enqueue(operator, args, kwargs, results):
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    tensors = [x for x in pytree.tree_leaves((results, args)) if isinstance(x, torch.Tensor)]
    device = next(tensor.device for tensor in tensors if tensor.is_cuda)
    generator = kwargs.pop("generator", None) or torch.cuda.default_generators[device.index]
    args, kwargs, results = pytree.tree_map_only(torch.Tensor, _on_cpu, (args, kwargs, results))
    node = len(_kept_alive)

    def compute(_=None):
        with _disable_current_modes(), torch.inference_mode():
            if is_random:
                found = _seeded((generator.initial_seed(), generator.get_offset(), node), call)
            else:
                found = call()
            for result, value in zip(pytree.tree_leaves(results), pytree.tree_leaves(found)):
                if isinstance(result, torch.Tensor) and result.shape == value.shape:
                    result.copy_(value)

    def call():
        return operator(*args, **kwargs)

    if not torch.cuda.is_current_stream_capturing():
        node = 0
        compute()
        return
    _kept_alive.append(function := _HostFunction(compute))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    ctypes.CDLL(None).cudaLaunchHostFunc(stream, function, None)


def _seeded(position, call):
    """The numbers follow the GPU's generator, and leave the CPU's where it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash(position) % 2**32)
        return call()


def _on_cpu(tensor):
    """The same memory. As in a real graph, that does not keep it allocated."""
    if not tensor.is_cuda:
        return tensor
    storage, cpu = tensor.untyped_storage(), torch.device("cpu")
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    with _disable_current_modes():
        view = torch.empty(0, dtype=tensor.dtype)
        return view.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())
