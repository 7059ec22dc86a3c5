"""Progress on stderr: a bar on a terminal, and otherwise one plain line for each group."""

import sys
from collections.abc import Generator

from bench.plan.sweep import Plan
from bench.store.folder import PROFILE_PASS


def announced(plan: Plan, groups: list[tuple[int, int]]) -> Generator[tuple[int, int], None, None]:
    """Names each (point, repeat) as it starts."""
    if not sys.stderr.isatty():
        for group in groups:
            print(_title(plan, *group), file=sys.stderr, flush=True)
            yield group
        return
    from tqdm import tqdm

    form = "{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining} {desc}"
    with tqdm(total=len(groups), bar_format=form, leave=False, smoothing=0) as bar:
        for group in groups:
            bar.set_description_str(_title(plan, *group))
            yield group
            bar.update()


def _title(plan: Plan, index: int, repeat: int) -> str:
    title = f"point {index + 1}/{len(plan.points)} {plan.label(index)}".strip()
    if repeat == PROFILE_PASS:
        return f"{title}, profile pass"
    repeats = plan.options.repeats
    return f"{title}, repeat {repeat + 1}/{repeats}" if repeats > 1 else title
