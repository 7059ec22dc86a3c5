"""Progress on stderr: a bar on a terminal, and otherwise one plain line for each group."""

import sys
from typing import Any

from bench.host.streams import printable, printable_line, say_on_stderr
from bench.plan.sweep import Plan
from bench.store.folder import PROFILE_PASS, GroupId


class Progress:
    def __init__(self) -> None:
        self._bar: Any = None

    def expect(self, groups: int) -> None:
        """Say how many groups are to come."""
        if sys.stderr.isatty():
            from tqdm import tqdm

            form = "{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining} {desc}"
            self._bar = tqdm(total=groups, bar_format=form, leave=False, smoothing=0)

    def starting(self, plan: Plan, group: GroupId, title: str = "") -> None:
        line = f"{title} {plan.label(group.point)}".strip() if title else _title(plan, group)
        line = printable_line(line)
        if self._bar is None:
            self.say(line)
        else:
            self._bar.set_description_str(line)

    def detail(self, text: str) -> None:
        """A line on the group that has just finished. A bar has no room for it."""
        if self._bar is None:
            self.say(f"  {text}")

    def finished(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def say(self, line: str) -> None:
        if self._bar is None:
            say_on_stderr(line)
        else:
            self._bar.write(printable(line), file=sys.stderr)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _title(plan: Plan, group: GroupId) -> str:
    title = f"point {group.point + 1}/{len(plan.points)} {plan.label(group.point)}".strip()
    if group.repeat == PROFILE_PASS:
        return f"{title}, profile pass"
    repeats = max(plan.options.repeats, group.repeat + 1)
    return f"{title}, repeat {group.repeat + 1}/{repeats}" if repeats > 1 else title
