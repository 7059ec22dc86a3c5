"""Real processes against arithmetic: targets of known cost, and robots.

    python tools/known_answers.py

Run it on a quiet machine. Exits 1 if a figure is too far from its known answer.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from other_servers import PEERS, serving, serving_ours
from speed import results
from tabulate import tabulate

ROBOT = f"{PEERS}:make_robot"
# A case, its figure, the known answer, the tolerance, and the first finding.
Row = tuple[str, float, float, float, str]


def targets() -> Iterator[Row]:
    """The model takes 71.8 ms for one state, and 136.6 ms for eight."""
    for title, server, per_s in (
        ("one at a time", serving("openpi"), 1 / 0.0718),
        ("batches of 8", serving_ours(ROBOT), 8 / 0.1366),
    ):
        with server as port:
            load = f"--model {ROBOT} --observers 1 --in_flight 1,16,32 --warmup_s 3"
            result = results(5, f"--target ws://127.0.0.1:{port} {load}")[-1]
        yield f"requests/s, {title}", result["requests_per_s"], per_s, 0.05 * per_s, _first(result)


def robots(folder: Path) -> Iterator[Row]:
    """A reply of 110 ms takes 6 ticks, so a robot starves for 5 - refill ticks of each chunk."""
    (folder / "110.yaml").write_text("name: 110 ms\nforward_us: {1: 110000}\n")
    load = "--transport shm --control_hz 50 --chunk 20"
    for result in results(
        20, f"{load} --observers 1 --device sim:{folder}/110.yaml --refill 0,2,5"
    ):
        starved, share = 5 - result["refill"], result["control"]["starved_share"]
        answer = starved / (20 - result["refill"] + starved)
        yield f"starved share, --refill {result['refill']}", share, answer, 0.02, _first(result)
    (result,) = results(10, f"{load} --observers 2 --in_flight 250")
    control = result["control"]
    yield "starved share, 500 robots", control["worst_starved_share"], 0, 0.001, _first(result)
    yield "p95 of their timers' delay, in ticks", control["late_s"]["p95"] * 50, 0, 0.5, ""


def _first(result: dict) -> str:
    return str(result["findings"][0]["code"])


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        rows = [*targets(), *robots(Path(folder))]
    print(tabulate(rows, ["case", "measured", "answer", "tolerance", "finding"], floatfmt=".3f"))
    return int(any(abs(found - answer) > most for _, found, answer, most, _ in rows))


if __name__ == "__main__":
    sys.exit(main())
