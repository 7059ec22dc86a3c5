"""The start-up check finds a reply that depends on more than its own state, and nothing else."""

import collections
import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch import distributions, nn

from bench.plan.sweep import make_plan
from tests.serving_in_process import Served

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning"
)
STATE = np.zeros(4, np.float32)
ON_THE_BATCH, ON_EARLIER_CALLS = "changes with the other states", "depends on earlier calls"


class Head(nn.Module):
    """A small network, whose scores go through `finish`."""

    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 6))
        self.finish = finish

    def forward(self, x):
        return self.finish(self.body(x))


def sampled(scores):
    return distributions.Categorical(logits=scores).sample()


def noisy(scores):
    return scores + 0.1 * torch.randn_like(scores)


def unseedable(scores):
    noise = np.frombuffer(os.urandom(scores.numel()), np.uint8) / 2550
    return scores + torch.tensor(noise, dtype=scores.dtype).view_as(scores)


def with_own_generator():
    generator = torch.Generator()
    return lambda scores: scores + torch.randn(scores.shape, generator=generator)


def with_numpy_s_generator():
    rng = np.random.default_rng()
    return lambda scores: scores + torch.tensor(rng.normal(size=scores.shape)).float()


def epsilon_greedy(scores):
    rows = [random.randrange(6) if random.random() < 0.3 else int(row.argmax()) for row in scores]
    return torch.tensor(rows)


def with_a_queue(length):
    queue = collections.deque()

    def next_action(scores):
        if not queue or len(queue[0]) != len(scores):
            queue.clear()
            queue.extend([scores + step for step in range(length)])
        return queue.popleft()

    return next_action


def smoothed():
    last = {}

    def finish(scores):
        last[len(scores)] = 0.5 * scores + 0.5 * last.get(len(scores), 0)
        return last[len(scores)]

    return finish


def recurrent():
    cell, memory = nn.GRUCell(6, 6), {}

    def finish(scores):
        memory[len(scores)] = cell(scores, memory.get(len(scores)))
        return memory[len(scores)]

    return finish


def stacking():
    frames = np.zeros((4, 100, 6))

    def finish(scores):
        frames[:-1], frames[-1, : len(scores)] = frames[1:], scores.numpy()
        return scores + 0.01 * torch.tensor(frames.sum(0)[: len(scores)])

    return finish


def remembering():
    """It keeps its scores for a logger, and pads them in a buffer, but reads no old ones."""
    kept, padded = {}, torch.zeros(100, 8)

    def finish(scores):
        kept["scores"], padded[: len(scores), :6] = scores.clone(), scores
        return padded[: len(scores)].argmax(1)

    return finish


def with_noise_drawn_ahead():
    noise = [torch.zeros(6)]

    def finish(scores):
        used, noise[0] = noise[0], torch.randn(6)
        return scores + used

    return finish


def counting():
    calls = itertools.count()
    return lambda scores: scores + next(calls)


def then(first, second):
    return lambda scores: second(first(scores))


def centred(scores):
    return scores - scores.mean(0)


SOUND = {
    "scores": lambda: nn.Identity(),
    "argmax": lambda: lambda scores: scores.argmax(1),
    "categorical": lambda: sampled,
    "normal": lambda: noisy,
    "dropout": lambda: lambda scores: nn.functional.dropout(scores, 0.5, True),
    # These draw by rejection, so one row's numbers move with the rows before it.
    "beta": lambda: lambda scores: distributions.Beta(scores.exp(), 1.5).sample(),
    "dirichlet": lambda: lambda scores: distributions.Dirichlet(scores.exp()).sample(),
    "epsilon in Python": lambda: epsilon_greedy,
    "own generator": with_own_generator,
    "NumPy's generator": with_numpy_s_generator,
    "batch norm": lambda: nn.BatchNorm1d(6),
    "kept, but not read": remembering,
    "noise drawn ahead": with_noise_drawn_ahead,
    "NaN": lambda: lambda scores: scores.log(),
}
UNSOUND = {
    "mean": (lambda: centred, ON_THE_BATCH),
    "softmax": (lambda: lambda scores: scores.softmax(0), ON_THE_BATCH),
    "maximum": (lambda: lambda scores: scores / scores.abs().max(), ON_THE_BATCH),
    "size": (lambda: lambda scores: scores / len(scores), ON_THE_BATCH),
    "first row": (lambda: lambda scores: scores[:1].expand_as(scores), ON_THE_BATCH),
    "no statistics": (lambda: nn.BatchNorm1d(6, track_running_stats=False), ON_THE_BATCH),
    "mean, argmax": (lambda: lambda scores: centred(scores).argmax(1), ON_THE_BATCH),
    "mean, noise": (lambda: then(centred, noisy), ON_THE_BATCH),
    "mean, own generator": (lambda: then(centred, with_own_generator()), ON_THE_BATCH),
    "mean, unseedable": (lambda: then(centred, unseedable), ON_THE_BATCH),
    "short queue": (lambda: with_a_queue(2), ON_EARLIER_CALLS),
    "long queue": (lambda: with_a_queue(100), ON_EARLIER_CALLS),
    "queue of samples": (lambda: then(noisy, with_a_queue(8)), ON_EARLIER_CALLS),
    "smoothing": (smoothed, ON_EARLIER_CALLS),
    "recurrent, argmax": (lambda: then(recurrent(), lambda x: x.argmax(1)), ON_EARLIER_CALLS),
    "recurrent, sample": (lambda: then(recurrent(), sampled), ON_EARLIER_CALLS),
    "frame stack, sample": (lambda: then(stacking(), sampled), ON_EARLIER_CALLS),
    "counter": (counting, ON_EARLIER_CALLS),
}


@pytest.fixture(autouse=True)
def every_round(monkeypatch):
    """However slow the machine."""
    for name in ("_ROUNDS_S", "_CALLS_S"):
        monkeypatch.setattr(f"bench.models.independence.{name}", float("inf"))


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name):
    assert Served.of(Head(SOUND[name]()).eval(), STATE).remarks == {}


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("name", ["scores", "argmax", "categorical"])
def test_rounding_in_half_precision_passes(name, precision):
    assert Served.of(Head(SOUND[name]()), STATE, precision=precision).remarks == {}


@pytest.mark.parametrize("name", UNSOUND)
def test_an_unsound_model_is_refused_with_the_cause(name):
    make, cause = UNSOUND[name]
    assert cause in Served.of(Head(make()), STATE).remarks["refusal"]
    assert Served.of(Head(make()), STATE, check=False).remarks == {}


def by_player(scores):
    actions, is_first = torch.zeros(len(scores), dtype=torch.int64), scores[:, 0] > scores[:, 1]
    for rows in (is_first, ~is_first):
        actions[rows] = scores[rows].softmax(1).multinomial(1)[:, 0]
    return actions


def in_sorted_order(scores):
    order = scores[:, 0].argsort()
    return noisy(scores[order])[order.argsort()]


@pytest.mark.parametrize("finish", [by_player, in_sorted_order])
def test_a_model_that_rearranges_its_rows_before_it_samples_is_served(finish):
    remarks = Served.of(Head(finish), STATE).remarks
    assert list(remarks) == ["warning"] and "sorts or splits the batch" in remarks["warning"]


@pytest.mark.parametrize(
    ("value", "check", "levels"), [(-1e9, True, []), (1e6, True, ["refusal"]), (1e6, False, [])]
)
def test_float16_must_hold_all_that_is_no_mask(value, check, levels):
    model = Head(nn.Identity())
    model.register_buffer("large", torch.tensor([0, value]))
    assert list(Served.of(model, STATE, precision="fp16", check=check).remarks) == levels


def test_half_precision_hides_no_mean():
    assert ON_THE_BATCH in Served.of(Head(centred), STATE, precision="bf16").remarks["refusal"]


@pytest.mark.parametrize(
    "example", [np.zeros((8, 8, 3), np.uint8), np.arange(5), np.zeros(9, bool)], ids=str
)
def test_a_mean_is_found_in_any_callable_and_kind_of_state(example):
    assert ON_THE_BATCH in Served.of(lambda x: x - x.mean(0), example).remarks["refusal"]


def test_batches_of_one_mend_a_mean_but_no_queue():
    alone = {"max_batch": 1, "states_per_request": 1}
    text = Served.of(Head(centred), STATE).remarks["refusal"]
    assert "set --max_batch 1 and --states_per_request 1." in text
    assert Served.of(Head(centred), STATE, **alone).remarks == {}
    assert ON_EARLIER_CALLS in Served.of(Head(with_a_queue(5)), STATE, **alone).remarks["refusal"]


@pytest.mark.parametrize("is_training", [False, True])
def test_batch_norm_in_an_exported_program(is_training):
    net, sizes = Head(nn.BatchNorm1d(6)).train(is_training), ({0: torch.export.Dim("n", min=2)},)
    torch.export.save(torch.export.export(net, (torch.ones(3, 4),), dynamic_shapes=sizes), "n.pt2")
    remarks = Served("n.pt2").remarks
    assert list(remarks) == ["refusal"] * is_training
    assert not is_training or "call eval() and then export it again" in remarks["refusal"]


def test_a_model_that_cannot_be_checked_is_served_with_a_warning():
    def only_the_example(x):
        assert not x.any(), "no such board"
        return x

    (warning,) = Served.of(Head(unseedable), STATE).opened.model.remarks
    assert warning.level == "warning" and "answers the same state differently" in warning.text
    remarks = Served.of(only_the_example, np.zeros(3, int)).remarks
    assert list(remarks) == ["warning"] and "no such board" in remarks["warning"]


def test_a_model_that_refuses_only_far_off_states_is_still_checked():
    def of_shares(x):
        assert ((x >= 0) & (x <= 1)).all()
        return x - x.mean(0)

    assert ON_THE_BATCH in Served.of(of_shares, STATE).remarks["refusal"]


def test_dynamic_quantization_is_served_with_a_warning():
    net = torch.ao.quantization.quantize_dynamic(Head(nn.Identity()))
    remarks = Served.of(net, STATE).remarks
    assert list(remarks) == ["warning"] and "Dynamic quantization" in remarks["warning"]


def test_statistics_that_drift_too_slowly_to_show_are_found():
    class Drifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(6))

        def forward(self, scores):
            return scores - self.mean.add_(1e-8 * scores.mean(0))

    assert ON_EARLIER_CALLS in Served.of(Head(Drifting()), STATE).remarks["refusal"]


@pytest.mark.parametrize("length", [2, 3, 5, 8, 16, 50, 100])
def test_a_queue_of_unrelated_actions_is_refused_at_any_length(length):
    chunks, queue = nn.Linear(6, length * 2), []

    def next_action(scores):
        if not queue or len(queue[0]) != len(scores):
            queue[:] = chunks(scores).view(-1, length, 2).unbind(1)
        return queue.pop(0)

    assert ON_EARLIER_CALLS in Served.of(Head(next_action), STATE).remarks["refusal"]


@pytest.mark.parametrize("epsilon", [0.005, 0.02, 0.2])
def test_rare_exploration_is_never_taken_for_a_pattern(epsilon):
    draws = iter(np.random.default_rng(0).random(100_000).tolist())  # no generator to be found

    def explore(scores):
        return scores + torch.tensor([[next(draws) < epsilon] for _ in scores])

    assert not any("refusal" in Served.of(Head(explore), STATE).remarks for _ in range(10))


@pytest.mark.parametrize("name", ["atari_lstm", "deep_cfr"])
def test_our_examples_pass(name):
    plan = make_plan({"config": name})
    assert plan.points[0].has_own_model
    assert Served(plan.points[0].model, plan.options.model_args).remarks == {}


class Explorer(nn.Module):
    def forward(self, scores):
        return sampled(scores) if self.training else scores.argmax(1)


class OwnDropout(nn.Module):
    def forward(self, scores):
        return nn.functional.dropout(scores, 0.5, self.training)


def test_exploration_that_eval_mode_would_end_gets_a_remedy_that_keeps_it():
    def actions(served):
        return {int(served.infer(STATE)) for _ in range(100)}

    stopped = Served.of(Head(Explorer()), STATE)
    assert "--eval_mode False" in stopped.remarks["warning"] and len(actions(stopped)) == 1
    kept = Served.of(Head(Explorer()), STATE, eval_mode=False)
    assert kept.remarks == {} and len(actions(kept)) == 6
    assert Served.of(Head(Explorer()).eval(), STATE).remarks == {}


@pytest.mark.parametrize("layer", [nn.Dropout, OwnDropout, nn.RReLU, lambda: nn.BatchNorm1d(6)])
def test_regularisers_are_turned_off_without_a_word(layer):
    served, state = Served.of(Head(layer()), STATE), np.ones(4, np.float32)
    assert served.remarks == {}
    due = Head(layer()).eval()(torch.tensor(state)[None])[0]
    assert served.infer(state) == pytest.approx(due.detach().numpy(), abs=1e-6)
