"""The four parts of a point: their order, what an engine sees, and what a new setting needs."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import msgspec
import pytest

from bench.plan.engine import EngineSpec, engine_spec
from bench.plan.settings import Point
from bench.plan.sweep import make_plan
from bench.store.curve import Curve
from tests.launching import ROOT

RELEASED_ORDER = """world_size observers agents transport batch max_batch max_wait_ms overlap model
model_method eval_mode check state_size state_dtype nlayers out_features width device precision
compile cuda_graphs threads think_ms think think_from in_flight states_per_request rate arrivals env
worker episodes steps duration_s warmup_s seed"""

# Prints everything that treats the setting `extra` as its own.
WHO_USES_IT = """
from pathlib import Path
from bench.cli import flags
from bench.experiment.forward import FORWARD_USES
from bench.plan.changes import flags_of, forward_command
from bench.plan.config import point_to_yaml
from bench.plan.engine import engine_spec
from bench.plan.server import Objects, plan_server, server_lines
from bench.plan.sweep import make_plan

plan = make_plan(flags.parse(["--extra", "7"])[1].settings)
point, options = plan.points[0], plan.options
found = {
    "flags": "--extra 7" in flags_of(point, options),
    "yaml": "extra: 7" in point_to_yaml(point, options, Path()),
    "agent": "extra=7" in repr(engine_spec(point)),
    "server": "extra=7" in repr(plan_server({"extra": 7}, Objects(), False)),
    "server_code": "extra=7" in server_lines(point, options),
    "forward": "extra" in FORWARD_USES,
    "forward_command": "--extra 7" in forward_command(point, options),
}
print(*(name for name, uses_it in found.items() if uses_it))
"""


def test_a_point_is_saved_in_the_released_order():
    released = RELEASED_ORDER.split()
    for saved in (asdict(Point()), json.loads(msgspec.json.encode(Point()))):
        assert [name for name in saved if name in released] == released


@pytest.mark.parametrize(
    ("before", "group", "users"),
    [
        ("nlayers", "MODEL", "flags yaml agent server server_code forward forward_command"),
        ("overlap", "BATCHING", "flags yaml agent server server_code"),
        ("arrivals", "LOAD", "flags yaml"),
        ("warmup_s", "LENGTH", "flags yaml"),
    ],
)
def test_a_new_setting_needs_only_its_row(before, group, users):
    shutil.copytree(ROOT / "bench", "bench")
    table, anchor = Path("bench/plan/settings.py"), f"\n    {before}: "
    row = f'\n    extra: int = _is(1, v.whole(1, 9), {group}, "a new setting")'
    table.write_text(table.read_text().replace(anchor, row + anchor))
    assert subprocess.check_output([sys.executable, "-c", WHO_USES_IT], text=True).strip() == users


def test_an_engine_gets_its_share_of_the_load():
    flags = {"agents": "2", "observers": "5", "in_flight": "3", "states_per_request": "4"}
    point = make_plan(flags | {"device": "cpu+cuda:1", "seed": "2"}).points[0]
    spec = engine_spec(point, 1)
    assert (spec.device, spec.sampling_seed) == ("cuda:1", 2001)
    assert (spec.clients, spec.games, spec.total_slots) == (2, 3, 15)
    assert (spec.fewest_states, spec.most_states, spec.batch_limit) == (4, 4, 24)


def test_an_engine_knows_neither_thinking_nor_the_run_s_length():
    assert engine_spec(Point(think_ms=3, duration_s=2, warmup_s=0)) == engine_spec(Point())


def test_an_engine_s_spec_survives_json():
    curve = Curve("made up", [1, 8], [10.0, 20.0])
    spec = engine_spec(Point(precision="bf16", overlap=True), 0, {"size": [3]}, curve, "id")
    assert msgspec.json.decode(msgspec.json.encode(spec), type=EngineSpec) == spec
