from pathlib import Path

import numpy as np
import pytest

from bench.plan import yaml_file
from examples import alphazero
from tests.launching import QUICK, USERS, errors_in, launch_run


@pytest.mark.parametrize("name", yaml_file.shipped_names(yaml_file.SCENARIOS))
def test_each_scenario_runs(name, measure):
    if name == "cartpole":
        pytest.importorskip("gymnasium")
    done = measure("--config", name, *QUICK, "--observers", 2)
    assert done.report()["complete"] and {result["requests"] for result in done.results()} == {40}
    if name == "cartpole":
        assert done.results()[0]["resolved"]["state"] == "float32[4]"
    if name == "alphazero":
        assert len(set(done.group().requests.states)) > 1


def test_the_tree_search_finds_a_win():
    class Uniform:
        max_states = 4

        def many(self, states):
            return [(np.full(7, 1 / 7), 0.0) for _ in states]

    board = np.zeros((6, 7), np.int8)
    board[:3, 5], board[0, :3] = 1, [-1, 0, -1]
    root = alphazero.Node(board)
    alphazero.search(root, Uniform())
    assert max(root.children, key=lambda column: root.children[column].visits) == 5


def test_a_misshapen_state_shows_both_shapes(measuring_command):
    words = ("--worker", f"{USERS}:misshapen_worker", "--observers", 2, "--run_dir", "run")
    (error,) = errors_in(measuring_command(*words, code=2).err)
    assert "(3, 4)" in error and "(10, 20, 10)" in error and not Path("run").exists()


def test_a_worker_s_set_up_and_prints_stay_out_of_the_results():
    done = launch_run(
        "--worker",
        f"{USERS}:slow_starter",
        "--observers",
        2,
        "--duration_s",
        0.2,
        "--warmup_s",
        0.1,
    )
    (result,) = done.results()
    assert result["requests"] > 10 and 0.002 <= result["think_s"]["mean"] < 0.02
    assert "own line" in done.err and "own line" not in done.out


def test_a_worker_cannot_end_the_run_itself(measuring_command):
    done = measuring_command("--worker", f"{USERS}:quitting_worker", "--observers", 1, code=2)
    assert "raised bench.Stop" in errors_in(done.err)[0]
