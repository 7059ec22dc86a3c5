"""The command line, made from the table of settings."""

import argparse
import difflib
from typing import NoReturn

from bench.cli import advise, check, compare, forward, report, run, tune
from bench.cli.command import AddFlag, Command
from bench.errors import BadInput
from bench.plan import values
from bench.plan.settings import SETTINGS
from bench.version import VERSION

COMMANDS = {
    each.COMMAND.name: each.COMMAND for each in (run, report, forward, advise, tune, compare, check)
}
DEFAULT = run.COMMAND


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see --help")


def parse(argv: list[str]) -> tuple[Command, argparse.Namespace]:
    """The namespace's `settings` holds the text of each setting that was given."""
    command, words = DEFAULT, argv
    if argv and not argv[0].startswith("-"):
        if argv[0] not in COMMANDS:
            raise BadInput(f"unknown command {argv[0]!r}; {_hint(argv[0], list(COMMANDS))}")
        command, words = COMMANDS[argv[0]], argv[1:]
    parser = build(command)
    args, unknown = parser.parse_known_args([_underscored(word) for word in words])
    if unknown:
        word, known = unknown[0].partition("=")[0], list(parser._option_string_actions)
        raise BadInput(f"{command.name} does not take {word}; {_hint(word, known)}")
    args.settings = {name: text for name, text in vars(args).items() if name in SETTINGS}
    return command, args


def build(command: Command) -> argparse.ArgumentParser:
    usage, description = f"{command.name}{command.operands}", command.summary
    if command is DEFAULT:
        listed = "\n".join(f"  {each.name:<9}{each.summary}" for each in COMMANDS.values())
        usage = "[COMMAND]"
        description = (
            f"Measure batched inference for RL and self-play.\n\ncommands:\n{listed}\n\n"
            "Commas make a sweep, and several swept flags give their product."
        )
    parser = _Parser(
        prog="actorbench",
        usage=f"actorbench {usage} [flags]",
        description=description,
        epilog="\n".join(["examples:", *(f"  actorbench {line}" for line in command.examples)]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    main = parser.add_argument_group("what most people need" if command.common else "flags")
    forms = parser.add_argument_group("output").add_mutually_exclusive_group()
    forms.add_argument(
        "--json", action="store_true", help="print the result as JSON instead of tables"
    )
    for name in command.common:
        _add_setting(main.add_argument, command, name)
    command.add_flags(main.add_argument, forms.add_argument)
    groups: dict[str, AddFlag] = {}
    for name in command.settings:
        title = SETTINGS[name].group
        if title not in groups:
            groups[title] = (
                parser.add_argument_group(title) if command.common else main
            ).add_argument
        if name not in command.common:
            _add_setting(groups[title], command, name)
    about = parser.add_argument_group("about")
    about.add_argument("-h", "--help", action="help", help="show this")
    about.add_argument("--version", action="version", version=f"actorbench {VERSION}")
    return parser


def _add_setting(add: AddFlag, command: Command, name: str) -> None:
    setting = SETTINGS[name]
    text = f"{setting.help} (default: {command.defaults.get(name, setting.shown)})"
    is_switch = setting.parse is values.boolean
    add(
        f"--{name}",
        help=argparse.SUPPRESS if name in command.unused else text,
        default=argparse.SUPPRESS,
        metavar="BOOL" if is_switch else "X",
        nargs="?" if is_switch else None,
        const="True" if is_switch else None,
    )


def _underscored(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"--{flag[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


def _hint(word: str, known: list[str]) -> str:
    near = difflib.get_close_matches(word[:100], known, n=1)
    return f"did you mean {near[0]}?" if near else "see --help"
