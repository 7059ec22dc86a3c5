"""Whether a simulated device's curve was measured for the model that ran."""

import re
from collections.abc import Iterable

from bench.analysis.result import Resolved
from bench.store.curve import Curve


def mismatches(curves: Iterable[Curve], ran: Resolved) -> tuple[str, ...]:
    """A warning for each curve that is known to be another model's."""
    warnings = []
    for curve in curves:
        compared = [
            ("states of", _shapes(curve.state), _shapes(ran.state)),
            ("replies of", _shapes(curve.reply), _shapes(ran.reply)),
            ("parameters:", _count(curve.parameters), _count(ran.parameters)),
        ]
        differences = [
            f"{what} {theirs} against {ours}"
            for what, theirs, ours in compared
            if theirs and ours and theirs != ours
        ]
        if differences:
            warnings.append(
                f"The curve of {curve.name} is another model's ({'; '.join(differences)} here), so "
                "these figures do not describe this model on that device."
            )
    return tuple(dict.fromkeys(warnings))


def _shapes(layout: str | None) -> str:
    """Without names and dtypes, which change little of a model's cost."""
    found = re.findall(r"\[[\d, ]*\]", layout or "")
    return ", ".join("[" + ", ".join(re.findall(r"\d+", shape)) + "]" for shape in found)


def _count(parameters: int | None) -> str:
    return "" if parameters is None else f"{parameters:,}"
