"""The command line, made from the table of settings."""

import argparse
import difflib
from collections.abc import Callable
from typing import Any, NoReturn

from bench.errors import BadInput
from bench.plan import values
from bench.plan.alternatives import DEFAULTS
from bench.plan.settings import SETTINGS
from bench.version import VERSION

COMMANDS = {
    "run": "measure a point or a sweep (the default)",
    "report": "rebuild all outputs from a run folder, or from recordings of your own program",
    "forward": "time the model alone across batch sizes: is batching worth anything?",
    "advise": "measure with and without a server: should I build one?",
    "compare": "judge two runs: did it get slower?",
}
MEASURING = ("run", "forward", "advise")
_EXAMPLES = {
    "run": [
        "--world_size 4,10 --batch True,False",
        "--transport rpc,tcp,shm,local --model net.py:make --repeats 5",
        "--config deep_cfr --device sim:rtx3090",
    ],
    "report": ["report reports/20260101-120000 --csv", "report host1/tl host2/tl --skip 5"],
    "forward": ["forward --model tower --state_size 17-9-9 --width 64 --observers 16"],
    "advise": ["advise --model net.py:make --observers 16 --think_ms 0.2"],
    "compare": ["compare reports/before reports/after --tolerance 5% --markdown"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see --help")


def parse(argv: list[str]) -> argparse.Namespace:
    """`settings` holds the text of each setting that was given."""
    command, words = "run", argv
    if argv and not argv[0].startswith("-"):
        command, words = argv[0], argv[1:]
        if command not in COMMANDS:
            raise BadInput(f"unknown command {command!r}; {_hint(command, list(COMMANDS))}")
    parser = build(command)
    args, unknown = parser.parse_known_args([_underscored(word) for word in words])
    if unknown:
        word, known = unknown[0].partition("=")[0], list(parser._option_string_actions)
        raise BadInput(f"{command} does not take {word}; {_hint(word, known)}")
    args.command = command
    args.settings = {name: text for name, text in vars(args).items() if name in SETTINGS}
    return args


def build(command: str) -> argparse.ArgumentParser:
    description = COMMANDS[command]
    if command == "run":
        listed = "\n".join(f"  {name:<9}{job}" for name, job in COMMANDS.items())
        description = (
            f"Measure batched inference for RL and self-play.\n\ncommands:\n{listed}\n\n"
            "Commas make a sweep, and several swept flags give their product."
        )
    operands = {"run": "", "report": " DIR...", "compare": " OLD NEW"}.get(command, "")
    parser = _Parser(
        prog="actorbench",
        usage=f"actorbench {'[COMMAND]' if command == 'run' else command}{operands} [flags]",
        description=description,
        epilog="\n".join(["examples:", *(f"  actorbench {line}" for line in _EXAMPLES[command])]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"actorbench {VERSION}")
    _add_own_flags(parser, command)
    names = {"report": ["trace_requests"], "compare": ["run_dir"]}.get(command)
    groups: dict[str, Any] = {}
    for name in SETTINGS if names is None else [*names, "output_file_path"]:
        setting = SETTINGS[name]
        if setting.group not in groups:
            groups[setting.group] = parser.add_argument_group(setting.group)
        is_switch = setting.parse is values.boolean
        groups[setting.group].add_argument(
            f"--{name}",
            help=f"{setting.help} (default: {_default(command, name)})",
            default=argparse.SUPPRESS,
            metavar="BOOL" if is_switch else "X",
            **({"nargs": "?", "const": "True"} if is_switch else {}),
        )
    return parser


def _add_own_flags(parser: argparse.ArgumentParser, command: str) -> None:
    add, forms = parser.add_argument, parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print report.json instead of tables")
    if command == "run":
        add("--resume", metavar="DIR", help="measure what an unfinished run folder lacks")
    elif command == "report":
        add("folders", nargs="+", metavar="DIR", help="the outputs go into the first")
        forms.add_argument("--csv", action="store_true", help="print one row for each point")
        forms.add_argument("--events", action="store_true", help="print every recorded event")
        text = "leave out each recorded process's first N iterations (default: 0)"
        add("--skip", type=_typed(values.whole(0, 10**9)), default=0, metavar="N", help=text)
    elif command == "forward":
        sizes = "1,4,16,64,256,1024"
        text = f"the sizes to time (default: {sizes})"
        add("--batch_sizes", type=_typed(values.sizes), default=sizes, metavar="N,N", help=text)
    elif command == "compare":
        for side in ("old", "new"):
            add(side, metavar=side.upper(), help="a run folder, or its report.json")
        text = "the loss that counts as a regression (default: 10%%)"
        add("--tolerance", type=_typed(values.share), default="10%", metavar="X", help=text)
        forms.add_argument("--markdown", action="store_true", help="print it for a pull request")


def _default(command: str, name: str) -> str:
    if name == "output_file_path" and command != "run":
        return "none"
    return DEFAULTS.get(name, SETTINGS[name].shown) if command == "advise" else SETTINGS[name].shown


def _typed(parse_value: Callable[[str], Any]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            return parse_value(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return read


def _underscored(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"--{flag[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


def _hint(word: str, known: list[str]) -> str:
    near = difflib.get_close_matches(word[:100], known, n=1)
    return f"did you mean {near[0]}?" if near else "see --help"
