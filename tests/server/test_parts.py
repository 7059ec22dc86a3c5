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
from bench.engine.log import BatchLog, Recent
from bench.engine.staging import stage
from bench.engine.weights import Weights, check_updates_arrive
from bench.errors import BadInput
from bench.plan.server import plan_server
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
        self.spec = plan_server(settings, objects.describe(model, example), False).engine
        given = objects.unpack(objects.pack(model, example, self.spec.model.model), CPU)
        self.set_up = SetUp(Path("scratch"))
        self.opened = device_setup.open_device(self.spec, time.perf_counter_ns, self.set_up, given)
        self.device, self._file = self.opened.device, open("staged", "w+b")  # noqa: SIM115
        self.weights = Weights(self.opened.model, self._file.fileno())

    def update(self, state_dict):
        stage(state_dict, self.weights.entries, self._file.fileno())
        self.weights.load({})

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
        packed = objects.pack(module.Net(), EXAMPLE, "")
    assert objects.unpack(packed, CPU).factory()(torch.zeros(1)) == 0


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


def batches(*rows):
    table = np.zeros(len(rows), tables.dtype_of(tables.BATCHES))
    for row, (closed, states) in zip(table, rows):
        row["closed"], row["forward_end"], row["states"] = closed, S // 4, states
    return table


def test_stats_describe_the_last_five_seconds():
    recent = Recent()
    recent.add(batches(), 50 * S)
    assert set(recent.figures(50 * S).values()) == {0}
    recent.add(batches((100 * S, 2), (100.5 * S, 4)), 101 * S)
    assert recent.figures(101 * S) == {"states_per_s": 6, "mean_batch": 3, "device_share": 0.5}
    for second in range(101, 1000):
        recent.add(batches((second * S, 8)), (second + 1) * S)
    assert recent.figures(1000 * S) == {"states_per_s": 8, "mean_batch": 8, "device_share": 0.25}
    assert len(recent._earlier) == 6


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
