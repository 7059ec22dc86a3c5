"""From a server's arguments to its engine, and from a point to the code that starts its server."""

import contextlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import bench
from bench.errors import BadInput
from bench.plan.server import Objects, plan_added_model, plan_server, server_lines
from bench.plan.sweep import make_plan

NAMED, MODULE = Objects(), Objects("Net", has_example=True)


def planned(objects=NAMED, has_address=False, **settings):
    return plan_server(settings, objects, has_address)


@pytest.fixture
def config():
    Path("a, b").mkdir()
    Path("a, b/net.py").touch()
    Path("a, b/best.yaml").write_text(
        "model: net.py:make\nmodel_args: {size: 3}\nworld_size: 6\nin_flight: 4\nmax_wait_ms: 0.5\n"
        "transport: [local, rpc]\ndevice: sim:rtx3090\nenv: CartPole-v1\n"
        "worker: absent.py:play\nthink_ms: [1, 80000]\nrate: 5\nrepeats: 3\n"
    )
    return Path("a, b/best.yaml")


def test_a_config_gives_the_server_s_settings_and_its_load_is_ignored(config):
    plan = planned(config=config, episodes=[1, 2])
    spec, server = plan.engine, plan.engine.server
    assert (spec.clients, server.max_wait_ms, spec.model_args) == (256, 0.5, {"size": 3})
    assert (server.transport, spec.device, spec.model.model) == ("shm", "auto", "a, b/net.py:make")
    assert [text.split()[3] for text in plan.warnings] == ["transport", "device"]
    assert (spec.games, spec.fewest_states, spec.batch_limit) == (1, 1, 16)


@pytest.mark.parametrize(
    ("more", "grows_to"), [("", 256), ("overlap: true", 0), ("max_batch: 1", 0)]
)
def test_a_config_s_few_observers_do_not_keep_more_clients_from_sharing_a_batch(more, grows_to):
    Path("best.yaml").write_text(f"observers: 2\n{more}")
    assert planned(config="best.yaml").engine.grows_to == grows_to


def test_only_a_seed_that_is_an_argument_fixes_the_sampling():
    Path("best.yaml").write_text("seed: 3\n")
    saved, given = planned(config="best.yaml").engine, planned(seed=3).engine
    assert (saved.model.seed, saved.sampling_seed, given.sampling_seed) == (3, None, 3)


def test_arguments_beat_the_config(config):
    plan = planned(MODULE, True, config=config, observers=2, device="cpu")
    spec = plan.engine
    assert (spec.clients, spec.server.transport, plan.warnings) == (8, "tcp", ())
    assert (spec.model.model, spec.model.env, spec.model_args) == ("<Net>", None, None)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"transport": "rpc"}, "shm or tcp"),
        ({"transport": "shm", "has_address": True}, "cannot leave its host"),
        ({"device": "sim:rtx3090"}, "only zeros"),
        ({"agents": 3, "device": "cuda:0+cuda:1"}, "names 2 devices"),
        ({"observers": [2, 4]}, "whole number"),
        ({"obsrevers": 2}, "did you mean observers"),
        ({"config": "pytorch_rpc"}, "sweeps world_size over 4,10,18"),
        ({"model": "absent.py:make"}, "no file absent.py"),
        ({"objects": Objects(has_example=True)}, "example= is for your own model"),
        ({"objects": Objects("Net")}, "pass example= with the Net"),
        ({"objects": MODULE, "model_args": {"size": 3}}, "function that makes a model"),
        ({"states_per_request": 4, "max_batch": 2}, "never split"),
    ],
)
def test_what_a_server_cannot_do_is_refused(settings, cause):
    with pytest.raises(BadInput, match=cause):
        planned(**settings)


def started_by(lines, monkeypatch):
    plans = []

    def server(**settings):
        plans.append(planned(**settings))
        return contextlib.nullcontext(SimpleNamespace(client=object))

    monkeypatch.setattr(bench, "Server", server)
    exec(lines)
    return plans[0]


@pytest.mark.parametrize(
    "flags",
    [
        {"transport": "tcp", "max_wait_ms": "0", "in_flight": "16", "out_features": "7"},
        {"transport": "shm", "overlap": "True", "width": "3", "timeout_s": "5", "think_ms": "2"},
        {"transport": "shm", "model": 'it\'s "é".py:make', "model_args": '{"a": [true, null]}'},
    ],
)
def test_the_lines_start_that_point_s_server(flags, monkeypatch):
    Path('it\'s "é".py').touch()
    measured = make_plan(flags)
    served = started_by(server_lines(measured.points[0], measured.options), monkeypatch)
    point, options, spec = measured.points[0], measured.options, served.engine
    assert vars(spec.model).items() | vars(spec.server).items() <= vars(point).items()
    assert (spec.model_args, served.timeout_s) == (options.model_args, options.timeout_s)
    assert spec.clients == point.observers * point.in_flight
    assert (spec.most_states, spec.batch_limit) == (point.states_per_request, point.batch_limit())


def test_the_lines_leave_out_what_only_the_benchmark_has(config, monkeypatch):
    plan = make_plan({"agents": "2", "observers": "5", "device": "sim:rtx3090", "rate": "9"})
    lines = server_lines(plan.points[0], plan.options)
    assert "Server(observers=5, agents=2, in_flight=64, max_wait_ms=10.0)" in lines
    assert started_by(lines, monkeypatch).engine.clients == 5 * 64
    assert 'address="0.0.0.0"' in server_lines(plan.points[0], plan.options, is_one_host=False)
    lines = server_lines(plan.points[0], plan.options, config=str(config))
    assert 'Server(config="a, b/best.yaml")' in lines
    assert started_by(lines, monkeypatch).engine.batch_limit == 16


def test_a_server_waits_automatically_and_has_an_agent_for_each_device():
    spec = planned(device="cuda:0+cuda:1").engine
    assert (spec.server.max_wait_ms, spec.server.agents, spec.clients) == ("auto", 2, 256)


def test_an_added_model_has_the_server_s_settings_but_not_its_arguments(config):
    server = planned(config=config, model_method="act", precision="bf16", seed=4)
    spec = plan_added_model(server, {"states_per_request": 2}, MODULE)
    assert (spec.model.model_method, spec.model.precision, spec.sampling_seed) == ("act", "bf16", 4)
    assert (spec.model_args, spec.model.env, spec.batch_limit) == (None, None, 32)
    plain = plan_added_model(server, {}, replace(MODULE, may_have=lambda method: False))
    assert plain.model.model_method is None
    with pytest.raises(BadInput, match="overlap holds for all of a server's models"):
        plan_added_model(server, {"overlap": True}, MODULE)
