"""The command line, made from the table of settings."""

import argparse
import functools
from typing import NoReturn

from bench.cli.check import CHECK
from bench.cli.command import AddFlag, Command
from bench.cli.compare import COMPARE
from bench.cli.measure import ADVISE, FORWARD, RUN, TUNE
from bench.cli.report import REPORT
from bench.cli.serve import SERVE
from bench.errors import BadInput
from bench.plan import values
from bench.plan.settings import SETTINGS, did_you_mean
from bench.version import VERSION

COMMANDS = {each.name: each for each in (RUN, REPORT, FORWARD, ADVISE, TUNE, COMPARE, SERVE, CHECK)}
_JSON_HELP = "print the result as JSON instead of tables"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message}; see --help")


def parse(argv: list[str]) -> tuple[Command, argparse.Namespace]:
    """The namespace's `settings` holds the text of each setting that was given."""
    command, words = RUN, argv
    if argv and not argv[0].startswith("-"):
        if "://" in argv[0]:  # which may hold a password
            raise BadInput("a server's URL follows --target")
        if argv[0] not in COMMANDS:
            raise BadInput(f"unknown command {argv[0]!r}; {did_you_mean(argv[0], COMMANDS)}")
        command, words = COMMANDS[argv[0]], argv[1:]
    parser = build(command)
    args, unknown = parser.parse_known_args([_underscored(word) for word in words])
    if unknown:
        word, known = unknown[0].partition("=")[0], parser._option_string_actions
        word = "a URL without --target" if "://" in word else word  # which may hold a password
        raise BadInput(f"{command.name} does not take {word}; {did_you_mean(word, known)}")
    args.settings = {name: text for name, text in vars(args).items() if name in SETTINGS}
    return command, args


def build(command: Command) -> argparse.ArgumentParser:
    usage, description = f"{command.name}{command.operands}", command.summary
    if command is RUN:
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
    output = parser.add_argument_group("output").add_mutually_exclusive_group()
    for flag, text in {"--json": _JSON_HELP, **command.formats}.items():
        output.add_argument(flag, action="store_true", help=text)
    for name in command.common:
        _add_setting(main.add_argument, command, name)
    command.add_flags(main.add_argument)
    group_titled = functools.cache(parser.add_argument_group)
    for name in command.settings:
        group = group_titled(SETTINGS[name].group) if command.common else main
        if name not in command.common:
            _add_setting(group.add_argument, command, name)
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
