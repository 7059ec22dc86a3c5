"""The learner with real processes, models and sockets."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.engine.weights import weights_of
from bench.errors import BadInput
from bench.host.shared_file import SharedFile, contents_of
from bench.learner.trainer import Trainer
from bench.models.load import load_model
from bench.plan.engine import engine_spec
from bench.plan.sweep import make_plan
from bench.wire import learner_link
from bench.wire.handshake import Acceptor, Listener
from tests.launching import ROOT

MODELS = ROOT / "tests/learner/users_code.py"
SHORT = ("--observers", 2, "--duration_s", 0.1, "--warmup_s", 0, "--train_batch", 16)


@pytest.mark.parametrize("transport", ["rpc", "tcp", "shm", "local"])
def test_each_turn_is_played_with_that_turn_s_weights(transport, measure):
    own = ("--model", f"{MODELS}:linear", "--worker", f"{MODELS}:notes_replies")
    run = measure(*SHORT, *own, "--train_queue", 0, "--transport", transport)
    learner = run.results()[0]["learner"]
    assert learner["lag"]["max"] == 0 and learner["device"] == "cpu" and learner["steps"] >= 3
    assert learner["update_pause_s"] > 0
    turns = [json.loads(path.read_text()) for path in Path().glob("replies*.json")]
    first, second = (np.reshape(each[:32], (4, 8)) for each in turns)
    assert (first == second).all() and (first == first[:, :1]).all()
    assert (np.diff(first[:, 0]) != 0).all()


@pytest.mark.parametrize(
    "words",
    [
        "--transport shm --agents 2 --overlap True --in_flight 4 --precision bf16",
        "--transport local --overlap True --in_flight 4 --model_copies 2 --clock_skew_s 5",
        "--transport tcp --think parallel --think_ms 1 --in_flight 8 --train_ms 1",
        f"--transport shm --model {MODELS}:plain_function --train_ms 0.5 --profile",
    ],
)
def test_every_version_reaches_every_model(words, measure):
    run = measure(*SHORT, *words.split())
    events = run.group()
    for agent in events.agents:
        versions = events.batches.version[events.batches.agent == agent]
        assert (np.diff(versions) >= 0).all() and versions[-1] >= 3
    assert run.results()[0]["learner"]["lag"]["mean"] >= 0


def test_between_hosts_the_weights_travel_as_bytes():
    listener, data = Listener.on_port("127.0.0.1"), np.random.default_rng(0).bytes(5_000_000)
    weights, acceptor = SharedFile.in_memory(data), Acceptor(listener, 1)

    def play_the_learner():
        while not acceptor.accepted:
            acceptor.accept_next(None)
        (sock,) = acceptor.accepted.values()
        sock.setblocking(True)
        for version in (1, 2):
            learner_link.tell(sock, 7, version)
            sock.recv(learner_link.TO_LEARNER.size)
            learner_link.send_weights(sock, 7, version, weights)

    threading.Thread(target=play_the_learner, daemon=True).start()
    link = learner_link.LearnerLink(listener.address, 0)
    for version in (1, 2):
        fetched = link.fetch()
        assert (contents_of(fetched.fd), link.allowed, link.version) == (data, 7, version)


def trainer_of(model, **flags):
    (point,) = make_plan({"model": model, "state_size": "2-4-4", **flags}).points
    served = load_model(engine_spec(point), torch.device("cpu"))
    weights = weights_of(served)
    return Trainer(engine_spec(point), "cpu", weights.facts, 8), served, weights


@pytest.mark.parametrize(
    "model", ["mlp", "tower", *(f"{MODELS}:{name}" for name in ("two_heads", "scripted", "lstm"))]
)
def test_steps_change_every_weight_a_little_and_no_statistic(model):
    if model.endswith("scripted") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    trainer, served, weights = trainer_of(model, nlayers="1", width="32")
    before = {name: tensor.clone() for name, tensor in served.module.state_dict().items()}
    for _ in range(50):
        trainer.step(8)
    file = trainer.weights()
    weights.load(file.fd)
    for name, tensor in served.module.named_parameters():
        assert 0 < (tensor - before[name]).abs().max() < 1e-4, name
    assert all(tensor.equal(before[name]) for name, tensor in served.module.named_buffers())


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("noop", "none of its weights gets a gradient"),
        (f"{MODELS}:without_gradients", "none of its weights gets a gradient"),
        (f"{MODELS}:plain_function", "it is no torch module"),
        (f"{MODELS}:breaks_backward", "a step fails with RuntimeError"),
    ],
)
def test_a_model_that_cannot_be_trained_names_train_ms(model, cause):
    with pytest.raises(BadInput, match=f"{cause}.*with --train_ms"):
        trainer_of(model)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"train_queue": "0"}, "--train_queue is for a learner"),
        ({"train_ms": "1"}, "--train_ms is for a learner"),
        ({"train_batch": "8", "rate": "100"}, "cannot take --rate"),
        ({"train_batch": "8", "device": "sim:rtx3090"}, "cannot train; .* --train_ms"),
        (
            {"train_batch": "8", "train_ms": "1", "train_device": "cpu"},
            "cannot take --train_device",
        ),
        ({"train_batch": "1000", "train_ms": "100"}, "for each state, so a step .* 100 s"),
        ({"train_batch": "8", "train_device": "sim:x"}, "expected auto, cpu, cuda or cuda:N"),
    ],
)
def test_settings_that_contradict_a_learner_are_refused(flags, words):
    with pytest.raises(BadInput, match=words):
        make_plan(flags)
