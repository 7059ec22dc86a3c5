"""Time the loading and the start-up checks of a scenario's model, in a process that is new.

python tools/check_cost.py SCENARIO
"""

import json
import sys
import time

import torch

from bench.models.load import load_model
from bench.models.vetting import vetted
from bench.plan.engine import engine_spec
from bench.plan.sweep import make_plan


def main() -> None:
    plan, cpu = make_plan({"config": sys.argv[1]}), torch.device("cpu")
    spec = engine_spec(plan.points[0], model_args=plan.options.model_args)
    torch.set_num_threads(spec.server.threads)
    began = time.perf_counter()
    model = load_model(spec, cpu)
    vetted(model, spec, cpu, lambda: None)
    print(json.dumps({"seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    main()
