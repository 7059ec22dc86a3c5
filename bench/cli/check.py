"""`check`: test actorbench itself on this device."""

import argparse
import platform
import re

import msgspec

from bench.check.runner import CHECKS, Outcome, run_in_own_process
from bench.cli.command import AddFlag, Command, say
from bench.errors import BadInput
from bench.host import machine
from bench.version import VERSION


def _add_flags(add: AddFlag) -> None:
    add("--device", default="auto", metavar="X", help="auto, cpu, cuda or cuda:N (default: auto)")
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(CHECKS)} (default: all)")


def _act(args: argparse.Namespace) -> int:
    names = [name for word in args.names for name in word.split(",")] or list(CHECKS)
    if unknown := [name for name in names if name not in CHECKS]:
        raise BadInput(f"there is no check {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    description = _describe(args.device)
    device, outcomes = description.split()[0], []
    say([] if args.json else [f"Checking {description}, each part in a process of its own.\n"])
    for name in dict.fromkeys(names):
        outcomes.append(run_in_own_process(name, device))
        say([] if args.json else [_line(outcomes[-1])])
    if args.json:
        host = msgspec.structs.asdict(machine.describe())
        del host["host"]
        content = {"version": VERSION, "device": description, "machine": host}
        say([msgspec.json.format(msgspec.json.encode(content | {"checks": outcomes})).decode()])
    else:
        say(["", *_block(description, outcomes), "", _verdict(device, outcomes)])
    return int(any(each.status == "failed" for each in outcomes))


def _describe(device: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise BadInput(f"--device {device}: check takes one of auto, cpu, cuda and cuda:N")
    found = run_in_own_process("device", device)
    if found.status != "ok":
        raise BadInput(f"--device {device}: {found.text}")
    return found.text


def _line(outcome: Outcome) -> str:
    status = "FAILED" if outcome.status == "failed" else outcome.status
    text = "see below" if _has_figures(outcome) else outcome.text
    return f"{status:<9}{outcome.name:<10}{outcome.seconds:3.0f} s  {text}"


def _has_figures(outcome: Outcome) -> bool:
    return outcome.name == "figures" and outcome.status == "ok"


def _block(description: str, outcomes: list[Outcome]) -> list[str]:
    """A description to paste into a bug report, without the host's name."""
    host = machine.describe()
    lines = [
        f"actorbench {VERSION} on {description}",
        f"{host.cores:g} cores of {host.cpu}, {host.system}, Python {platform.python_version()}",
    ]
    checks = [each for each in outcomes if not _has_figures(each)]
    if passed := [each.name for each in checks if each.status == "ok"]:
        lines.append(f"passed: {', '.join(passed)}")
    lines += [f"{each.status}: {each.name}: {each.text}" for each in checks if each.status != "ok"]
    lines += [line for each in filter(_has_figures, outcomes) for line in each.text.splitlines()]
    return ["```text", *lines, "```"]


def _verdict(device: str, outcomes: list[Outcome]) -> str:
    if failed := [each.name for each in outcomes if each.status == "failed"]:
        return (
            f"Do not rely on what failed here: {', '.join(failed)}. Please report the block above. "
            f"To try again: actorbench check --device {device} {' '.join(failed)}"
        )
    passed = sum(each.status == "ok" and not _has_figures(each) for each in outcomes)
    text = f"{passed} check(s) passed on {device}, and none failed."
    return f"{text} That says nothing about a GPU." if device == "cpu" else text


CHECK = Command(
    name="check",
    summary="test actorbench against plain torch: can I trust it on this GPU?",
    examples=["check", "check --device cuda:1 answers stamps"],
    act=_act,
    add_flags=_add_flags,
    operands=" [NAME ...]",
    measures=False,
    settings=(),
)
