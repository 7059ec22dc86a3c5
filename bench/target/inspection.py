"""Before the load: wait for a target, learn what it takes and gives, and check its answers."""

import contextlib
import ipaddress
import time
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus

import numpy as np
import torch
from msgspec import structs

from bench.devices.checking import TOLERANCES, disagreement, eager_answer
from bench.engine.activity import SetUp
from bench.engine.device_setup import select
from bench.environments import stepping, wiring
from bench.errors import BadInput, RunFailed, WrongAnswers
from bench.models import building
from bench.models.load import LoadedModel, load_model
from bench.plan import rules, user_code
from bench.plan.engine import EngineSpec
from bench.plan.target import KEY, Target
from bench.store.headers import Checked, TargetHeader
from bench.target import shapes
from bench.target.connections import Connections, authorization, quoted
from bench.target.contract import Contract, Input
from bench.target.messages import Answer, Messages, records_of
from bench.target.streams import Failed, Reply, bad_status, http_message
from bench.wire import oip
from bench.wire.layout import Layout, Signature

_LONGEST_FIRST_REPLY = 64 << 20
_ABSENT_S, _RETRY_S = 10, 0.25
_TRIES = 3  # of a request, so that a server that fails now and then can still be measured
_CHECKED_STATES = 16
_NOT_READY = (HTTPStatus.BAD_REQUEST, HTTPStatus.SERVICE_UNAVAILABLE)  # Triton says the first
_NOT_OF_THE_STATE = (404, 429, 502, 503, 504)  # statuses that another state would get too
_WANTS_A_KEY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def inspect(target: Target, spec: EngineSpec, timeout_s: float, set_up: SetUp) -> Contract:
    """`spec` has the user's model, example and environment. Every error is one line."""
    spec = structs.replace(spec, model=user_code.anchored(spec.model))
    model = load_model(spec, select(spec)) if spec.model.has_own_model else None
    set_up.begin(f"waiting for {target.url}", 3 * timeout_s)
    with contextlib.closing(_connect(target, timeout_s)) as connections:
        inspection = _Inspection(target, connections, timeout_s, set_up)
        try:
            return inspection.contract(spec, model)
        except Failed as failure:
            raise _explained(target, failure, inspection.sent) from None
        except BadInput as error:
            raise BadInput(f"{target.url}: {quoted(error)}") from None


def _connect(target: Target, timeout_s: float) -> Connections:
    wait_s = min(_ABSENT_S, timeout_s)
    until_s = time.monotonic() + wait_s
    while True:
        try:
            return Connections(target, timeout_s, _LONGEST_FIRST_REPLY)
        except ConnectionRefusedError:
            if time.monotonic() >= until_s:
                raise RunFailed(
                    f"nothing listened at {target.url} within {wait_s:g} s; start the server, and "
                    "run this again once it is up"
                ) from None
            time.sleep(_RETRY_S)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RunFailed(f"cannot reach {target.url}: {cause}") from None


def _explained(target: Target, failure: Failed, sent: Layout | None) -> RunFailed:
    if failure.status in _WANTS_A_KEY:
        what = f"refuses the key in {KEY}" if authorization(target) else f"wants a key; set {KEY}"
        return RunFailed(f"{target.url} {what} ({quoted(failure)})")
    if failure.status // 100 == 3:
        return RunFailed(
            f"{target.url} redirects (status {failure.status}), which is never followed; name "
            "the server's own address"
        )
    text = f"{target.url} gave no answer: {quoted(failure).rstrip('.')}"
    if failure.kind == "timeout":
        text += "; if it is still starting or compiling, raise that"
        if target.is_openpi:
            text += ". An openpi server must also send its metadata first, as the stock one does"
    elif sent and failure.kind in ("error", "status") and failure.status not in _NOT_OF_THE_STATE:
        text += f". It was sent {sent.describe()}; for other states, give --example FILE.py:NAME"
    return RunFailed(text)


class _Inspection:
    def __init__(
        self, target: Target, connections: Connections, timeout_s: float, set_up: SetUp
    ) -> None:
        self._target, self._connections = target, connections
        self._timeout_s, self._set_up = timeout_s, set_up
        self._reply_bytes = 0
        self.sent: Layout | None = None

    def contract(self, spec: EngineSpec, model: LoadedModel | None) -> Contract:
        target, settings = self._target, spec.model
        declared = [] if target.is_openpi else self._declared_inputs()
        environment = None
        if settings.env and not model:
            environment = stepping.describe(settings.env, settings.seed)
        if model:
            signature = model.signature
        else:
            example = building.named_example(settings)
            if example is None:
                example = shapes.example_from(declared)
            if example is None and environment:
                example = environment[0].for_own_model()[0]
            state = Layout.of(
                np.zeros(settings.shape, settings.state_dtype) if example is None else example
            )
            rules.check_example(state.data_bytes)
            state = shapes.with_declared_dtypes(state, declared)
            signature = Signature(
                state, state, None if example is None else state.encode([example])
            )
        state = self.sent = signature.state
        rules.check_bytes(state.nbytes, spec.most_states, spec.total_slots)
        inputs = (
            shapes.openpi_inputs(state) if target.is_openpi else shapes.oip_inputs(state, declared)
        )
        has_batch_axis = all(each.shape[:1] == (-1,) for each in inputs)
        if spec.most_states > 1 and not has_batch_axis:
            raise BadInput("its inputs have no batch axis, so --states_per_request must be 1")

        rng = np.random.default_rng(0)
        is_binary, answer = self._first_answer(state, inputs, signature.draw(1, rng))
        notes: list[str] = []
        is_nan = all(a.dtype.kind == "f" and np.isnan(a).all() for a in answer.arrays.values())
        if model:
            outputs = shapes.outputs_for(signature.reply, answer, target.is_openpi)
        else:
            reply, outputs = shapes.reply_from(answer, target.is_openpi, has_batch_axis)
            signature = replace(signature, reply=reply)
            if environment:
                signature, _, notes = wiring.connect(signature, (), *environment)
        messages = Messages(target, state, inputs, is_binary)

        def ask(states: bytes) -> np.ndarray:
            count = len(states) // state.nbytes
            found = records_of(self._answer(messages, states), signature.reply, outputs, count)
            return np.frombuffer(found, signature.reply.dtype)

        ask(signature.draw(spec.most_states, rng))
        checked: Checked = "nothing"
        if model:
            checked = _check(target, model, spec, ask) if settings.check else "shapes"
        header = TargetHeader(
            is_binary=is_binary,
            checked=checked,
            state=state.describe(),
            reply=signature.reply.describe(),
            reply_bytes=self._reply_bytes,
            is_on_loopback=ipaddress.ip_address(self._connections.peer[0]).is_loopback,
            notes=(
                *notes,
                *["The target answers a made-up state with only NaN."] * is_nan,
                *(model.notes if model else ()),
            ),
        )
        return Contract(signature, tuple(inputs), tuple(outputs), header)

    def _declared_inputs(self) -> list[oip.TensorMetadata]:
        """Those of the model's metadata, which a server may leave out."""
        path = self._target.path
        self._until_ready(self._check_is_ready)
        reply = self._get(path)
        with contextlib.suppress(BadInput):
            if reply.status == HTTPStatus.OK:
                return oip.decode_metadata(reply.body).inputs or []
        return []

    def _check_is_ready(self) -> None:
        reply = self._get(f"{self._target.path}/ready")
        is_loading = reply.status == HTTPStatus.SERVICE_UNAVAILABLE
        if reply.status == HTTPStatus.BAD_REQUEST:  # which may also mean that it has no such model
            is_loading = self._get(self._target.health_path).status in _NOT_READY
        if is_loading:
            raise bad_status(HTTPStatus.SERVICE_UNAVAILABLE, oip.error_text(reply.body))

    def _until_ready(self, attempt: Callable[[], object]) -> None:
        until_s, has_said = time.monotonic() + self._timeout_s, False
        while True:
            try:
                attempt()
                return
            except Failed as failure:
                if failure.status != HTTPStatus.SERVICE_UNAVAILABLE:
                    raise
            if time.monotonic() >= until_s:
                raise RunFailed(
                    f"{self._target.url} was not ready within {self._timeout_s:g} s; wait for it, "
                    "or raise --timeout_s"
                )
            if not has_said:
                self._set_up.announce(f"waiting for {self._target.url}, which is not ready yet")
            has_said = True
            time.sleep(_RETRY_S)

    def _get(self, path: str) -> Reply:
        self._set_up.advance()
        message = http_message("GET", path, self._target, authorization(self._target))
        reply = self._connections.ask(message)
        if reply.status in _WANTS_A_KEY or reply.status // 100 == 3:
            raise bad_status(reply.status, oip.error_text(reply.body))
        return reply

    def _first_answer(
        self, state: Layout, inputs: list[Input], states: bytes
    ) -> tuple[bool, Answer]:
        """Also whether the target takes binary tensors. Only trying tells: KServe does not say."""
        binary, answers = Messages(self._target, state, inputs, True), list[Answer]()
        try:
            if not self._target.is_openpi:
                return True, self._answer(binary, states)
            self._until_ready(lambda: answers.append(self._answer(binary, states)))
            return True, answers[0]
        except Failed as failure:
            if self._target.is_openpi or failure.kind == "timeout":
                raise
        return False, self._answer(Messages(self._target, state, inputs, False), states)

    def _answer(self, messages: Messages, states: bytes, tries: int = _TRIES) -> Answer:
        self._set_up.advance()
        try:
            reply = self._connections.ask(messages.request(states))
            answer = messages.answer(reply)
        except Failed as failure:
            self._connections.drop(0)
            if tries == 1 or failure.kind == "timeout" or failure.status in _WANTS_A_KEY:
                raise
            return self._answer(messages, states, tries - 1)
        self._reply_bytes = self._reply_bytes or len(reply.body)
        return answer


@torch.inference_mode()
def _check(
    target: Target, model: LoadedModel, spec: EngineSpec, ask: Callable[[bytes], np.ndarray]
) -> Checked:
    """Raises `WrongAnswers` if the target does other work than the model."""
    where = select(spec) if model.module else torch.device("cpu")
    rng, found, expected = np.random.default_rng(1), [], []
    for count in [*[1] * _CHECKED_STATES, spec.most_states]:
        state, before = model.signature.draw(count, rng), model.generators.positions()
        expected.append(eager_answer(model, state, where))
        again = eager_answer(model, state, where)
        if model.generators.positions() != before or again.tobytes() != expected[-1].tobytes():
            return "samples"
        found.append(ask(state))
    tolerance = TOLERANCES[spec.model.precision]
    reply = model.signature.reply
    if problem := disagreement(np.concatenate(found), np.concatenate(expected), reply, tolerance):
        raise WrongAnswers(
            f"{target.url} answers otherwise than --model: {problem}. Serve the same weights, or "
            "to measure it anyway, set --check False"
        )
    return "answers"
