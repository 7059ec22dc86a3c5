"""Real steps of any torch model: forward, backward and Adam, on made-up states and loss.

The loss is the mean output of the model's last layers, so a model that returns only a sampled
action can be trained too. Its sign alternates and the learning rate is tiny. So each step changes
the weights, and yet the served policy stays what it was, however long the run lasts.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs

from bench.engine.device_setup import select
from bench.engine.staging import WeightFacts, stage
from bench.errors import BadInput, blaming_memory_on, in_one_line, is_out_of_memory
from bench.host.shared_file import SharedFile
from bench.models import preparing
from bench.models.dry_run import draw_inputs
from bench.models.load import REDUCED, load_model
from bench.plan import limits
from bench.plan.engine import EngineSpec
from bench.plan.settings import ServerSettings

_LEARNING_RATE = 1e-6
_DISTINCT_STATES = 256


def cannot_train(cause: str) -> BadInput:
    return BadInput(
        f"the learner cannot train this model, since {cause}. Give the cost of your own training "
        "step for each state instead, with --train_ms"
    )


class Trainer:
    """It trains in float32, whatever precision is served."""

    def __init__(self, spec: EngineSpec, device: str, served: WeightFacts, batch: int) -> None:
        if served.fixed_because or served.takes_any_nesting:
            raise cannot_train(served.fixed_because or "it is no torch module")
        precision = "fp32" if spec.model.precision in REDUCED else spec.model.precision
        spec = structs.replace(
            spec,
            model=replace(spec.model, precision=precision, compile="none"),
            server=ServerSettings(device=device, threads=spec.server.threads),
        )
        self.device, self._entries = select(spec), served.entries
        self._model = load_model(spec, self.device)
        assert self._model.module is not None and self._model.weighted is not None
        self._module, self._weighted = self._model.module, self._model.weighted
        if batch * self._model.signature.state.nbytes > limits.SLOT_BYTES:
            raise BadInput(
                f"{batch:,} states pass the limit of {limits.SLOT_BYTES >> 30} GiB; lower "
                "--train_batch, or give a step's cost for each state with --train_ms"
            )
        # Running statistics of made-up states would change the served policy.
        buffers = dict(self._weighted.named_buffers(remove_duplicate=False))
        self._buffers = {name: buffers[name].clone() for name in self._entries if name in buffers}
        preparing.set_mode(self._module, True)
        self._states = draw_inputs(self._model.signature, _DISTINCT_STATES, self.device)
        self._outputs: list[tuple[torch.nn.Module, torch.Tensor]] = []
        self._uses_reply, self._sign = False, 1
        try:
            self._optimizer = torch.optim.Adam(self._choose_loss(), _LEARNING_RATE)
            self.step(batch)  # the first allocates and plans
        except Exception as error:
            if isinstance(error, BadInput) or is_out_of_memory(error):
                raise
            raise cannot_train(f"a step fails with {in_one_line(error)}") from None
        self.weights()

    def step(self, states: int) -> None:
        with blaming_memory_on(f"training on {states:,} states", "lower --train_batch"):
            replies = self._forward(states)
            outputs = [output for _, output in self._outputs] + replies * self._uses_reply
            self._optimizer.zero_grad()
            (torch.stack([each.mean() for each in outputs]).sum() * self._sign).backward()
            self._optimizer.step()
        self._sign = -self._sign
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def weights(self) -> SharedFile:
        file = SharedFile.in_memory()
        try:
            stage(self._weighted.state_dict() | self._buffers, self._entries, file.fd)
        except BadInput as error:
            raise cannot_train(str(error).partition(";")[0]) from None
        return file

    def _forward(self, states: int) -> list[torch.Tensor]:
        """Returns the parts of the reply that have a gradient."""
        self._outputs.clear()
        rows = (torch.arange(states) % _DISTINCT_STATES).to(self.device)
        return list(_with_gradient(self._model.call([field[rows] for field in self._states])))

    def _choose_loss(self) -> list[torch.nn.Parameter]:
        """Hook the fewest last layers through which all weights get a gradient, and return those.

        TorchScript and exported models have no layers to hook, and there the reply must do.
        """
        hooks = {
            layer: layer.register_forward_hook(self._keep_output)
            for layer in self._module.modules()
            if list(layer.parameters(recurse=False))
            and not isinstance(layer, torch.jit.ScriptModule)
        }
        replies = self._forward(2)
        unreached = {each for each in self._module.parameters() if each.requires_grad}

        def reaches_more(output: torch.Tensor) -> bool:
            weights = list(unreached)
            found = torch.autograd.grad(output.sum(), weights, retain_graph=True, allow_unused=True)
            unreached.difference_update(w for w, grad in zip(weights, found) if grad is not None)
            return len(unreached) < len(weights)

        for layer, output in reversed(self._outputs):
            if not unreached.isdisjoint(layer.parameters()) and reaches_more(output):
                hooks.pop(layer, None)
        for hook in hooks.values():
            hook.remove()
        for reply in replies:
            self._uses_reply |= bool(unreached) and reaches_more(reply)
        trained = [w for w in self._module.parameters() if w.requires_grad and w not in unreached]
        if not trained:
            raise cannot_train("none of its weights gets a gradient")
        return trained

    def _keep_output(self, layer: torch.nn.Module, inputs: object, output: object) -> None:
        self._outputs += [(layer, tensor) for tensor in _with_gradient(output)][:1]


def _with_gradient(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, torch.Tensor) and output.requires_grad:
        yield output
    elif isinstance(output, list | tuple | dict):
        for item in output.values() if isinstance(output, dict) else output:
            yield from _with_gradient(item)
