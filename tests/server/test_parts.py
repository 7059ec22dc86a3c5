"""A server's weights, objects and figures, all in the test's own process."""

import importlib.util
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.devices.protocol import Model, run_batch
from bench.engine import device_setup
from bench.engine.activity import SetUp
from bench.engine.frozen_weights import check_updates_arrive
from bench.engine.log import BatchLog
from bench.engine.staging import stage
from bench.engine.stats import Recent, as_stats
from bench.engine.weights import weights_of
from bench.errors import BadInput, RunFailed
from bench.host.shared_file import SharedFile
from bench.models.source import Given
from bench.plan.server import Objects, plan_server
from bench.server import objects
from bench.store import tables
from tests.users_served import Assorted

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
EXAMPLE = np.random.default_rng(0).random((2, 4, 4), np.float32)
CPU, S = torch.device("cpu"), 10**9


class Agent:
    """A model on its way from the owner to a device."""

    def __init__(self, model, example=EXAMPLE, **settings):
        if objects.is_named(model):
            settings["model"] = model
        described = objects.describe(model, example)
        self.spec = plan_server(settings, described, False).engine
        given = objects.unpack(objects.pack(model, example, self.spec.model.model, described), CPU)
        self.set_up = SetUp(Path("scratch"))
        self.opened = device_setup.open_device(self.spec, time.perf_counter_ns, self.set_up, given)
        self.device, self.weights = self.opened.device, weights_of(self.opened.model)

    def update(self, state_dict):
        file = SharedFile.in_memory()
        stage(state_dict, self.weights.facts.entries, file.fd)
        self.weights.prepare(file.fd, []).load()

    @torch.inference_mode()
    def answer(self, state=EXAMPLE):
        pair, signature = self.device.buffers[0], self.device.signature
        pair.states[: signature.state.nbytes] = signature.state.encode([state])
        run_batch(self.device, 1)
        return signature.reply.decode(pair.replies)[0]


def expected(net):
    return net.eval()(torch.from_numpy(EXAMPLE)[None])[0].detach().numpy()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-6), ("fp16", 0.01), ("bf16", 0.05)])
def test_an_update_arrives_at_any_precision(precision, error):
    first, second = Assorted(), Assorted()
    agent = Agent(first, precision=precision)
    assert first.training and first.scale.dtype == torch.float32  # the owner's own is untouched
    assert agent.answer() == pytest.approx(expected(first), abs=error)
    agent.update(second.state_dict())
    assert agent.answer() == pytest.approx(expected(second), abs=error)
    assert abs(expected(first) - expected(second)).max() > 0.1


def test_weights_may_be_of_any_float_type_or_layout():
    net = Assorted().bfloat16()
    agent, weights = Agent(Assorted()), net.state_dict(keep_vars=True)
    weights["convolution.weight"] = net.convolution.weight.to(memory_format=torch.channels_last)
    weights["shift"] = net.shift.double().numpy()
    agent.update(weights)
    assert agent.answer() == pytest.approx(expected(net.float()), abs=1e-6)


@pytest.mark.parametrize("kind", ["script", "factory", "pt2", "pt"])
def test_every_kind_of_torch_model_takes_its_own_state_dict(kind):
    net, new = Assorted().eval(), Assorted()
    if kind == "pt2":
        shapes = {"states": {0: torch.export.Dim.DYNAMIC}}
        program = torch.export.export(
            net, (), {"states": torch.rand(2, 2, 4, 4)}, dynamic_shapes=shapes
        )
        torch.export.save(program, "net.pt2")
        agent, state = Agent("net.pt2", None), {"states": EXAMPLE}
    elif kind == "pt":
        torch.save(net, "net.pt")
        agent, state = Agent("net.pt"), EXAMPLE
    elif kind == "script":
        if not hasattr(torch.jit, "script"):
            pytest.skip("this torch has no TorchScript")
        agent, state = Agent(torch.jit.script(net)), EXAMPLE
    else:
        agent, state = Agent(lambda: (Assorted(), EXAMPLE), None), EXAMPLE
    agent.update(new.state_dict())
    assert agent.answer(state) == pytest.approx(expected(new), abs=1e-6)


def test_a_class_that_the_agent_could_not_import_travels_with_its_code(monkeypatch):
    Path("net.py").write_text("import torch\nclass Net(torch.nn.Tanh): ...")
    spec = importlib.util.spec_from_file_location("loaded_by_path", "net.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    with monkeypatch.context() as owner:
        owner.setitem(sys.modules, spec.name, module)
        packed = objects.pack(module.Net(), EXAMPLE, "", Objects())
    assert objects.unpack(packed, CPU).factory()(torch.zeros(1)) == 0


def test_a_failure_to_make_shared_memory_is_not_blamed_on_the_model(monkeypatch):
    monkeypatch.setattr("bench.host.shared_file._MFD_CLOEXEC", -1)  # which the kernel refuses
    with pytest.raises(RunFailed, match=r"^cannot make a file in shared memory: Invalid argument"):
        objects.pack(torch.nn.Linear(2, 1), None, "mlp", Objects())


def test_a_stable_baselines3_file_takes_its_policy_s_weights():
    library = pytest.importorskip("stable_baselines3")
    saved, new = (library.PPO("MlpPolicy", "Pendulum-v1", seed=seed) for seed in (0, 1))
    saved.save("policy.zip")
    agent, state = Agent("policy.zip", None), np.ones(3, np.float32)
    agent.update(new.policy.state_dict())
    assert agent.answer(state) == pytest.approx(new.predict(state, deterministic=True)[0], abs=1e-6)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda weights: {f"module.{k}": v for k, v in weights.items()}, "add a prefix"),
        (lambda weights: weights | {"more": 1}, "the model has no 'more'$"),
        (lambda weights: weights | {"scale": torch.ones(1)}, r"shape \(1,\), but .* has \(\)"),
        (lambda weights: weights | {"scale": "text"}, "'scale' is <U4, .* float32 cannot hold"),
        (lambda weights: weights | {"scale": np.float64(1e300)}, "float32 cannot hold"),
        (lambda weights: weights | {"norm.num_batches_tracked": 0.5}, "int64 cannot hold"),
        (
            lambda weights: weights | {"tied.weight": weights["tied.weight"] + 1},
            "'hidden.weight' and 'tied.weight' differ",
        ),
        (lambda weights: weights | {"shift": [0, np.nan]}, "'shift' holds NaN"),
        (lambda weights: Assorted(), r"takes net.state_dict\(\)"),
    ],
)
def test_weights_that_do_not_fit_are_named(spoil, cause):
    with pytest.raises(BadInput, match=cause):
        Agent(Assorted()).update(spoil(Assorted().state_dict()))


def test_weights_must_fit_the_precision_that_they_run_in():
    weights = Assorted().state_dict() | {"scale": torch.tensor(1e6)}
    Agent(Assorted(), precision="bf16").update(weights)
    with pytest.raises(BadInput, match=r"'scale' has the value 1000000\.0, which float16 cannot"):
        Agent(Assorted(), precision="fp16").update(weights)


@pytest.mark.parametrize("keeps_a_copy", [False, True])
def test_compiled_code_with_its_own_copy_of_a_weight_is_refused(keeps_a_copy, monkeypatch):
    def compiled(eager, *args):
        own = {"hidden.bias": eager.module.hidden.bias.clone()} if keeps_a_copy else {}
        call = torch.func.functional_call
        return Model(lambda inputs: [call(eager.module, own, *inputs)], eager.signature)

    monkeypatch.setattr(device_setup, "compiled", compiled)
    net = Assorted()
    net.hidden.bias.data *= 20
    agent = Agent(net, compile="aot")
    with torch.inference_mode():
        if keeps_a_copy:
            with pytest.raises(BadInput, match=r"--compile aot, updates .* would not reach"):
                check_updates_arrive(agent.opened, agent.spec, agent.set_up)
        else:
            check_updates_arrive(agent.opened, agent.spec, agent.set_up)
            assert agent.answer() == pytest.approx(expected(net), abs=1e-6)


def log_of(*rows, model=0, failed=0, waited=0):
    """Each row is when a batch closes and its states. It has one request, and takes 0.25 s."""
    batches = np.zeros(len(rows), tables.dtype_of(tables.BATCHES))
    served = np.zeros(len(rows), tables.dtype_of(tables.SERVED))
    for batch, request, (closed, states) in zip(batches, served, rows):
        batch["closed"], batch["forward_end"], batch["states"] = closed, S // 4, states
        request["read"], request["replied"] = closed - waited, closed + S // 4
    batches["requests"], batches["model"], batches["failed"] = 1, model, failed
    batches["waited"], batches["reason"] = waited, tables.CLOSE_REASONS.index("deadline")
    return {"batches": batches, "served": served}


def test_stats_describe_the_last_five_seconds():
    def rates(now_ns):
        stats = as_stats([recent.figures(now_ns)])
        return [stats[key] for key in ("states_per_s", "mean_batch", "device_share")]

    recent = Recent(model=0)
    recent.add(log_of(), 50 * S)
    assert rates(50 * S) == [0, 0, 0] and as_stats([recent.figures(50 * S)])["p50_s"] is None
    recent.add(log_of((100 * S, 2), (100.5 * S, 4)), 101 * S)
    assert rates(101 * S) == [6, 3, 0.5]
    for second in range(101, 1000):
        recent.add(log_of((second * S, 99), model=1), second * S)
        recent.add(log_of((second * S, 99), failed=1), second * S)
        recent.add(log_of((second * S, 8)), (second + 1) * S)
    assert rates(1000 * S) == [8, 8, 0.25] and len(recent._earlier) == 6
    stats = as_stats([recent.figures(1000 * S, clients=2, version=4)] * 2)  # as for two agents
    assert stats == {
        **{"states_per_s": 16, "mean_batch": 8, "device_share": 0.25, "errors": 2 * 899},
        **{"p50_s": pytest.approx(0.25, rel=0.01), "p95_s": pytest.approx(0.25, rel=0.01)},
        "close_reasons": {"all_in": 0, "full": 0, "deadline": 10},
        **{"waiting": 0, "clients": 4, "version": 4},
    }


@pytest.mark.parametrize(("waited_s", "expected"), [(0.2, None), (0.3, (0.3, 0.55))])
def test_waiting_is_noticed_once_it_is_most_of_the_latency(waited_s, expected):
    recent = Recent()
    recent.add(log_of(*((S + n * S // 4, 1) for n in range(12)), waited=waited_s * S), 5 * S)
    assert recent.figures(5 * S).mostly_waits() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "trouble", "limit"),
    [
        ({}, None, 256),
        ({"states_per_request": 100}, None, 4096),
        ({}, "slow", 32),
        ({}, "memory", 16),
        ({}, "error", 32),
        ({"max_batch": 100}, None, 100),
        ({"observers": 3}, None, 3),
    ],
)
def test_with_no_size_given_batches_may_be_as_large_as_is_quick(settings, trouble, limit):
    clock = [0]

    def model(states):
        if len(states) > 40 and trouble in ("memory", "error"):
            raise MemoryError if trouble == "memory" else ValueError
        clock[0] += len(states) * 3_000_000 * (trouble == "slow")
        return states

    spec = plan_server(settings, Objects("model", has_example=True), False).engine
    given = Given(lambda: model, EXAMPLE)
    opened = device_setup.open_device(spec, lambda: clock[0], SetUp(Path("scratch")), given)
    assert opened.batch_limit == limit


def test_taking_the_log_leaves_only_the_batch_that_is_under_way():
    log = BatchLog()
    log.add_requests(np.arange(9).tobytes())
    log.add_replied([70, 80])
    log.batches.add(*(2 if name == "requests" else 0 for name in tables.BATCHES))
    assert log.take()["served"].tolist() == [(0, 1, 2, 70), (3, 4, 5, 80)]
    assert not len(log.take()["batches"])
    log.add_replied([90])
    log.batches.add(*(name == "requests" for name in tables.BATCHES))
    assert log.take()["served"].tolist() == [(6, 7, 8, 90)]
