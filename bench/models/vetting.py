"""`--check`: test whether a model can be batched and shared, and say what to do if it cannot."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch

from bench.devices.checking import TOLERANCES
from bench.errors import in_one_line
from bench.models.independence import Dependence, find_dependence
from bench.models.load import LoadedModel
from bench.models.probing import Probe
from bench.models.source import Remark
from bench.plan.engine import EngineSpec

_FP32_TOLERANCE = 1e-3  # the same kernels run twice, so they agree better than different ones
_UNCHECKED = "actorbench cannot check that the model's reply depends only on its own state"
_OPT_OUT = "If the model is right as it is, set --check False."


def vetted(
    model: LoadedModel, spec: EngineSpec, where: torch.device, on_each: Callable[[], None]
) -> LoadedModel:
    """The model with what the check has found."""
    settings, capacity = spec.model, spec.batch_limit
    if model.fixed_batch_remedy and capacity > 1:
        text = "The file has a fixed batch size of 1, so it ran once for each state of a batch; "
        model = model.with_remark(Remark("warning", f"{text}{model.fixed_batch_remedy}."))
    if not (settings.check and settings.has_own_model):
        return model
    where = torch.device("cpu") if model.module is None else where
    probe = Probe(model, where, on_each)
    tolerance = _FP32_TOLERANCE if settings.precision == "fp32" else TOLERANCES[settings.precision]
    try:
        with torch.inference_mode(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would be about made-up states
            found = find_dependence(probe, tolerance, may_be_extreme=where.type == "cpu")
    except Exception as error:
        text = f"{_UNCHECKED}, since it fails on made-up states: {in_one_line(error)}. {_OPT_OUT}"
        return model.with_remark(Remark("warning", text))
    if found is Dependence.ON_THE_BATCH and not model.is_quantized:
        model = replace(model, largest_batch=1)
    # With `local`, a worker that plays one game has a copy of the model to itself.
    if capacity == 1 and not spec.server.served:
        return model
    if found is Dependence.ON_THE_BATCH and capacity > 1:
        return model.with_remark(_on_the_batch(model, spec))
    if found is Dependence.MAYBE_ON_THE_BATCH and capacity > 1:
        text = (
            f"{_UNCHECKED}: with the same random numbers, its sample changes with the other states "
            "in its batch. That is fine if it sorts or splits the batch before it samples, and "
            f"wrong if a mean or softmax includes dimension 0. {_OPT_OUT}"
        )
        return model.with_remark(Remark("warning", text))
    if found in _OTHER_REMARKS:
        return model.with_remark(_OTHER_REMARKS[found])
    return model


def one_state_flags(spec: EngineSpec) -> str:
    """The settings with which no batch has more than one state."""
    flags = ["--max_batch 1" if spec.server.served else "--in_flight 1"]
    return " and ".join([*flags, *["--states_per_request 1"] * (spec.most_states > 1)])


_OTHER_REMARKS = {
    Dependence.ON_EARLIER_CALLS: Remark(
        "refusal",
        "The model's reply depends on earlier calls, so one worker would get what was meant for "
        "another. It keeps something between calls, such as a queue of actions, a recurrent state, "
        "running statistics or a schedule. Return the whole chunk of actions and queue it in the "
        "worker, make a recurrent state an input and an output, and change statistics and "
        f"schedules only by an update. {_OPT_OUT}",
    ),
    Dependence.UNREPEATABLE: Remark(
        "warning",
        f"{_UNCHECKED}: it answers the same state differently, even with every generator of torch, "
        "NumPy and Python seeded alike. That is fine if it samples in another way, as JAX does, "
        f"and wrong if it keeps something between calls. {_OPT_OUT}",
    ),
    Dependence.UNTESTED: Remark(
        "warning",
        f"{_UNCHECKED}, since it cannot safely make states that differ from the example. Give an "
        f"example whose values vary. {_OPT_OUT}",
    ),
}


def _on_the_batch(model: LoadedModel, spec: EngineSpec) -> Remark:
    cause = "The model's reply to a state changes with the other states in its batch."
    if model.is_quantized:
        return Remark(
            "warning",
            f"{cause} Dynamic quantization does that, as it scales by the range of the whole batch."
            f" For the replies of single calls, set {one_state_flags(spec)}. {_OPT_OUT}",
        )
    return Remark(
        "refusal",
        f"{cause} Compute each row on its own: look for a mean, softmax or maximum that includes "
        f"dimension 0. {_eval_remedy(spec)} If its reply to a batch of one is the right one, set "
        f"{one_state_flags(spec)}. {_OPT_OUT}",
    )


def _eval_remedy(spec: EngineSpec) -> str:
    if spec.model.model.lower().endswith((".pt2", ".onnx", ".pt", ".pth")):
        return "If it has BatchNorm or a normaliser, call eval() and then export it again."
    return "BatchNorm or a normaliser must be in eval mode, and use stored statistics."
