"""Several models and agents behind one server, and weights that are refused."""

import gc
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import bench
from tests.launching import until
from tests.server.clients import SLOW, STAMPED, ask, state, weights

both = pytest.mark.parametrize("shared", ["shm", "tcp"], indirect=True)


@both
def test_each_model_has_its_own_states_weights_and_version(shared):
    infer, net = shared.client(), torch.nn.Linear(2, 1)
    shared.add("old", STAMPED)
    shared.add("linear", net)  # with the first model's example
    shared.add("text", lambda texts: np.array(list(map(len, texts))), example="a few words")
    assert [shared.update(weights(n), "old") for n in (1, 2)] == [1, 2]
    old = infer.using("old")
    assert ask(old, count=1) == [2] and ask(infer, count=1) == [0]
    assert old.using("linear")([1, 2]) == pytest.approx(net(torch.tensor([1.0, 2])).item())
    assert pickle.loads(pickle.dumps(infer.using("text")))("four") == 4
    assert infer.using("old") is old and old.using("default") is infer
    stats = shared.stats()
    assert {name: own["version"] for name, own in stats["models"].items()} == {
        **{"default": 0, "old": 2, "linear": 0, "text": 0}
    }
    assert stats["models"]["old"].keys() == stats.keys() - {"models"}
    infer.close()  # also those that it got through `old`
    until(lambda: not shared.stats()["clients"], 10)
    ask(infer, count=1), ask(old, count=1)
    gc.disable()  # dropping the first client must be enough
    try:
        del infer, old
        until(lambda: not shared.stats()["clients"], 10)
    finally:
        gc.enable()


@both
def test_a_removed_model_answers_what_waits_and_its_name_can_be_used_again(shared):
    shared.add("old", STAMPED)
    infer, idle = shared.client("old"), shared.client("old")
    ask(idle, count=1)
    pending = infer.submit(state(5, SLOW))
    shared.remove("old")
    assert pending.result()[0] == 5
    for call in (
        lambda: infer(state(1)),
        lambda: shared.client("old"),
        lambda: shared.remove("old"),
    ):
        with pytest.raises(bench.BadInput, match=r"no model 'old'; it has 'default'$"):
            call()
    shared.add("old", lambda states: states.sum(1))
    assert infer(state(2, 3)) == idle(state(2, 3)) == 5
    shared.remove("old")
    shared.add("old", lambda states: states.sum(1), example=np.zeros(3))
    assert infer([1, 2, 3]) == 6
    with pytest.raises(bench.BadInput, match=r"replaced by one that takes .* float64\[3\]"):
        idle(state(1))


def test_a_client_does_not_keep_the_memory_of_removed_models(shared):
    infer, counts = shared.client(), []
    for number in range(4):
        shared.add(f"net {number}", lambda states: states)
        infer.using(f"net {number}")(state(1))
        shared.remove(f"net {number}")
        counts.append(
            (psutil.Process().num_fds(), Path("/proc/self/maps").read_text().count("actorbench"))
        )
    assert counts[1] == counts[3]


@both
def test_a_model_that_cannot_be_added_harms_nobody(shared):
    def broken(states):
        raise KeyError("my own bug")

    infer = shared.client()
    for name, model, settings, kind, cause in (
        ("default", STAMPED, {}, bench.BadInput, "has a model 'default'"),
        ("new", broken, {}, bench.RunFailed, r"(?s)raised KeyError.*my own bug"),
        ("new", lambda: sys.exit(2), {}, bench.RunFailed, "raised SystemExit"),
        ("new", STAMPED, {"precision": "tf32"}, bench.BadInput, "all of a server's models"),
        ("new", "absent.py:make", {}, bench.BadInput, "no file"),
        ("new", STAMPED, {"transport": "tcp"}, bench.BadInput, "all of a server's models"),
        (7, STAMPED, {}, bench.BadInput, "name is a str"),
    ):
        with pytest.raises(kind, match=cause):
            shared.add(name, model, **settings)
        assert ask(infer, count=1) == [0] and list(shared.stats()["models"]) == ["default"]


class Root(torch.nn.Linear):
    def forward(self, states):
        if self.bias > 100:
            raise ValueError("far too large")
        return self.bias.sqrt().expand(len(states))


@both
def test_weights_that_spoil_the_example_s_answer_are_refused(shared, serve):
    def with_bias(bias):
        return {"weight": np.zeros((1, 2)), "bias": [bias]}

    net = Root(2, 1)
    net.bias.data.fill_(1)
    infer = serve(net)
    others = [shared.client(infer.name) for _ in range(2)]
    assert shared.update(with_bias(4), infer.name) == 1
    for bias, cause in ((-1, "example has NaN"), (101, "far too large"), (np.nan, "holds NaN")):
        with pytest.raises(bench.BadInput, match=cause):
            shared.update(with_bias(bias), infer.name)
        assert [(each(state(0)), each.version) for each in others] == [(2, 1)] * 2
    assert shared.update(with_bias(9), infer.name) == 2


class Scales:
    """It changes some weights in place and replaces others, as a user's own class may."""

    def __init__(self):
        self.scale, self.params = np.ones(2), {"shift": [0.0]}

    def __call__(self, states):
        return states * self.scale + self.params["shift"][0]

    def load_state_dict(self, weights):
        assert type(weights["scale"]) is np.ndarray
        self.scale[:] = weights["scale"]
        self.params["shift"] = weights["layers"]


@both
def test_a_callable_gets_the_nesting_of_an_update_or_keeps_its_own(shared, serve):
    infer = serve(Scales())
    spoilt = [{"scale": np.full(2, 7)}, {"scale": np.full(2, 7), "layers": [np.array(np.inf)]}]
    spoilt.append({"scale": np.ones(2), "layers": [0.0], "unused": np.float32("nan")})
    for version, expected in enumerate((1, 5)):
        for wrong in spoilt:
            with pytest.raises(bench.BadInput, match="old weights go on serving"):
                shared.update(wrong, infer.name)
            assert infer(state(1))[0] == expected and infer.version == version
        shared.update({"scale": torch.full([2], 2.0), "layers": [np.array(3.0)]}, infer.name)


def test_a_refused_update_is_undone_if_updates_merge_and_one_without_effect_is_named(capfd):
    class Merges:
        def __init__(self):
            self.weights = {"scale": 1.0, "shift": 0.0}

        def __call__(self, states):
            return states * self.weights["scale"] + self.weights["shift"]

        def load_state_dict(self, weights):
            self.weights = self.weights | weights

    with bench.Server(Merges(), example=1.0) as server:
        server.update({"scale": 2.0})
        with pytest.raises(bench.BadInput, match="NaN or infinity"):
            server.update({"shift": np.inf})
        assert server.client()(3.0) == 6
        server.add("frozen", Merges())
        for value in range(3):
            server.update({"never read": value}, "frozen"), server.update({"scale": value})
    (line,) = capfd.readouterr().err.splitlines()
    assert "left the answer of the model 'frozen' exactly as it was" in line


@pytest.mark.parametrize("shared", ["tcp"], indirect=True)
def test_clients_are_spread_over_the_agents_and_an_update_reaches_all(shared, serve):
    class Pid(torch.nn.Linear):
        def forward(self, states):
            return torch.tensor([psutil.Process().pid, self.bias.item()]).expand(len(states), 2)

    name = serve(Pid(2, 1)).name
    until(lambda: not shared.stats()["clients"], 10)
    clients = [shared.client(name) for _ in range(6)]
    pids = [infer(state(0))[0] for infer in clients]
    assert len(set(pids)) == 2
    shared.update({"weight": np.zeros((1, 2)), "bias": [8]}, name)
    assert {(infer(state(0))[1], infer.version) for infer in clients} == {(8, 1)}


@both
def test_with_no_observers_given_256_clients_are_served(shared):
    clients = [shared.client() for _ in range(256)]
    pending = [infer.submit(state(x)) for x, infer in enumerate(clients)]
    assert [each.result()[0] for each in pending] == list(range(256))


def test_jax_is_told_to_leave_the_gpu_s_memory_to_others(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)

    def takes_all(states):
        return np.full(len(states), os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") != "false")

    with bench.Server(takes_all, example=np.zeros(1, np.float32)) as server:
        assert not server.client()(np.zeros(1, np.float32))
