"""Chrome trace events as text, in the forms that Perfetto imports without loss."""

import json
from collections.abc import Iterator, Sequence
from typing import Any


def lanes(starts: Sequence[float], ends: Sequence[float]) -> list[int]:
    """A lane for each slice, so that within a lane they nest: Perfetto drops those that cross."""
    chosen = [0] * len(starts)
    stacks: list[list[float]] = []
    for index in sorted(range(len(starts)), key=lambda i: (starts[i], -ends[i])):
        for lane, stack in enumerate(stacks):  # noqa: B007
            while stack and stack[-1] <= starts[index]:
                stack.pop()
            if not stack or ends[index] <= stack[-1]:
                break
        else:
            lane = len(stacks)
            stacks.append([])
        stacks[lane].append(ends[index])
        chosen[index] = lane
    return chosen


# Perfetto shows escapes literally, and hangs on NaN.
_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class TraceWriter:
    """Takes nanoseconds from a group's start, which `shift_ns` places on the run's timeline."""

    def __init__(self) -> None:
        self.shift_ns = 0.0
        self._pids: dict[str, int] = {}
        self._tracks: dict[tuple[str, str], str] = {}
        self.names: list[str] = []  # the events that name processes and tracks
        self._arrows = 0

    def track(self, process: str, title: str) -> str:
        """The pid and tid of a track. Perfetto sorts tracks in the order of their first use."""
        if (process, title) not in self._tracks:
            ids = f'"pid":{self.pid(process)},"tid":{10_000 + len(self._tracks)}'
            self._tracks[process, title] = ids
            self._name("thread_name", ids, title)
        return self._tracks[process, title]

    def slice(self, track: str, name: str, start: float, end: float, args: Any = None) -> str:
        more = f',"args":{_json(args)}' if args else ""
        length = f'"dur":{max(end - start, 0) / 1e3:.3f}'
        return f'{{"ph":"X","name":{_json(name)},{track},{self._at(start)},{length}{more}}}'

    def mark(self, track: str, name: str, at: float, args: Any = None) -> str:
        more = f',"args":{_json(args)}' if args else ""
        return f'{{"ph":"i","s":"t","name":{_json(name)},{track},{self._at(at)}{more}}}'

    def counter(self, process: str, name: str, at: float, value: float) -> str:
        ids = f'"pid":{self.pid(process)},{self._at(at)}'
        return f'{{"ph":"C","name":{_json(name)},{ids},"args":{{"":{value:.6g}}}}}'

    def arrow(self, *stops: tuple[str, float]) -> Iterator[str]:
        """Through the slices that enclose each (track, time), which must be in order."""
        self._arrows += 1
        phases = ['"s"', *['"t"'] * (len(stops) - 2), '"f","bp":"e"']
        for phase, (track, at) in zip(phases, stops):
            flow = f'"cat":"request","name":"request","id":{self._arrows}'
            yield f'{{"ph":{phase},{flow},{track},{self._at(at)}}}'

    def _at(self, ns: float) -> str:
        return f'"ts":{(ns + self.shift_ns) / 1e3:.3f}'

    def pid(self, process: str) -> int:
        """100 + the order of first use, which is mostly the rank: Perfetto keeps 0 for itself."""
        if process not in self._pids:
            self._pids[process] = 100 + len(self._pids)
            self._name("process_name", f'"pid":{self._pids[process]}', process)
        return self._pids[process]

    def _name(self, kind: str, ids: str, name: str) -> None:
        self.names.append(f'{{"ph":"M","name":"{kind}",{ids},"args":{{"name":{_json(name)}}}}}')
