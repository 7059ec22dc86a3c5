"""Refuse graphs or compiled code that would go on serving the first weights after an update."""

import copy

import torch

from bench.devices.checking import TOLERANCES, Frozen, check_answers
from bench.engine.activity import SetUp
from bench.engine.device_setup import OpenDevice
from bench.errors import BadInput, RunFailed
from bench.plan.engine import EngineSpec

_CHANGE = 0.25  # the most by which the check changes a weight, as a share of it


@torch.inference_mode()
def check_updates_arrive(opened: OpenDevice, spec: EngineSpec, set_up: SetUp) -> None:
    """Change the weights for a moment, and check that the device's answers follow."""
    flags = ["--cuda_graphs True"] if spec.server.cuda_graphs else []
    if spec.model.compile != "none":
        flags.append(f"--compile {spec.model.compile}")
    module, what = opened.model.weighted, " and ".join(flags)
    if not flags or module is None:
        return
    refusal = f"with {what}, updates of the weights would not reach the served model"
    if spec.model.compile != "none" and torch._inductor.config.freezing:
        raise BadInput(f"{refusal}, since inductor is set to freeze them; turn its `freezing` off")
    set_up.begin("checking that updates arrive")
    saved = module.state_dict()
    for name, tensor in saved.items():
        saved[name] = tensor.to("cpu", copy=True)
    changed, generator = copy.copy(saved), torch.Generator().manual_seed(0)
    for name, _ in module.named_parameters(remove_duplicate=False):
        if name in saved and saved[name].is_floating_point():
            noise = torch.rand(saved[name].shape, generator=generator)
            changed[name] = saved[name] * (1 + _CHANGE * (2 * noise - 1))
    module.load_state_dict(changed)
    device, tolerance = opened.device, TOLERANCES[spec.model.precision]
    try:
        where, capacity = torch.device(device.name), opened.batch_limit
        check_answers(device, opened.model, where, capacity, tolerance, what, set_up.advance)
    except Frozen:
        raise
    except RunFailed as error:
        raise BadInput(f"{refusal}; serve it without that. After one, {error}") from None
    module.load_state_dict(saved)
