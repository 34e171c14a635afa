"""The command line's grammar.

argparse parses the paths, because Hydra's grammar cannot express every file name. The rest are overrides.
"""

from __future__ import annotations

import argparse
import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from dgcytof.cli.commands import COMMANDS, Command
from dgcytof.conf.compose import DEFAULTS, compose
from dgcytof.core.errors import SettingsError
from dgcytof.core.version import __version__

_SETTING = re.compile(r"[+~]*([A-Za-z_][\w.@-]*)=(.*)|~[\w.]+", re.ASCII | re.DOTALL)
_DATA_FILE = re.compile(r"[/\\]|\.(fcs|lmd|parquet|csv|tsv|h5ad|wsp|xml)$", re.IGNORECASE)


@dataclass(frozen=True)
class Invocation:
    """A parsed command line. `arguments` are the keyword arguments of the API function."""

    command: str
    arguments: dict[str, Any]
    overrides: list[str]
    multirun: bool
    quiet: bool


def parse_arguments(argv: Sequence[str]) -> Invocation:
    """Exit with status 2 on a usage error, and with 0 after printing help."""
    if not argv or argv[0] not in COMMANDS:
        _exit_without_command(argv)
    name, command = argv[0], COMMANDS[argv[0]]
    parser = _build_command_parser(name, command)
    _reject_misspelled_options(parser, command, argv[1:])
    arguments = vars(parser.parse_intermixed_args(argv[1:]))
    paths: list[Path] = []
    overrides: list[str] = []
    for option in command.options:
        if option.takes_list and (values := arguments[option.flag[2:]]):
            overrides += [value for value in values if _is_setting(value, needs_path=False)]
            values[:] = [value for value in values if value not in overrides]
    for token in arguments.pop("tokens"):
        if _is_setting(token, needs_path=command.paths is not None and not paths):
            overrides.append(token)
        else:
            paths.append(Path(token))
    path_argument = command.paths
    if path_argument and not paths:
        parser.error(f"the following arguments are required: {path_argument.metavar}")
    if extra := (paths if not path_argument else [] if path_argument.is_repeatable else paths[1:]):
        parser.error(f"unexpected argument {extra[0]}; settings are written key=value")
    if path_argument:
        arguments[path_argument.keyword] = paths if path_argument.is_repeatable else paths[0]
    multirun, quiet = arguments.pop("multirun", False), arguments.pop("quiet", False)
    return Invocation(name, arguments, overrides, multirun, quiet)


def _reject_misspelled_options(
    parser: argparse.ArgumentParser, command: Command, tokens: Sequence[str]
) -> None:
    """Reject `--seed 1` for `seed=1`, and `samples=sheet.csv` for `--samples sheet.csv`."""
    flags = {option.flag for option in command.options} | {"--config"}
    for previous_token, token in pairwise(["", *tokens]):
        key, equals, _ = token.partition("=")
        if key.startswith("--") and (setting := key[2:].replace("-", "_")) in (*DEFAULTS, "method"):
            example = "true" if isinstance(DEFAULTS.get(setting), bool) else "VALUE"
            parser.error(f"{setting} is a setting, which is written {setting}={example}")
        flag = "--" + key.replace("_", "-")
        if equals and flag in flags and previous_token not in flags and not os.path.exists(token):
            parser.error(f"{key} is not a setting, and is written {flag} VALUE")


def _is_setting(token: str, *, needs_path: bool) -> bool:
    """Distinguish `seed=1` from `dose=5.fcs` and `batch=1/a.fcs`."""
    match = _SETTING.fullmatch(token)
    if not match:
        return False
    if not os.path.exists(token):
        return match[1] == "scheduler" or not _DATA_FILE.search(token)
    if needs_path or (match[1] not in DEFAULTS and match[1] != "method"):
        return False
    try:
        compose([token])  # A sweep's directories are named like this, and may be in the working directory.
    except SettingsError:
        return False
    return True


def _build_command_parser(name: str, command: Command) -> argparse.ArgumentParser:
    paths = command.paths
    usage = [paths.metavar + "..." * paths.is_repeatable] if paths else []
    for option in command.options:
        text = f"{option.flag} {option.metavar}" + "..." * option.takes_list
        usage.append(text if option.required else f"[{text}]")
    common = "\n  ".join(("common settings (`dgcytof settings` lists all):", *command.settings))
    parser = argparse.ArgumentParser(
        prog=f"dgcytof {name}",
        usage=" ".join(("%(prog)s", *usage, "[key=value ...]")),
        description=f"{command.summary[0].upper()}{command.summary[1:]}.",
        epilog=(f"{common}\n\n" if command.settings else "")
        + f"example:\n  dgcytof {name} {command.example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "tokens",
        nargs="*",
        metavar=paths.metavar if paths else None,
        help=paths.help if paths else argparse.SUPPRESS,
    )
    for option in command.options:
        parser.add_argument(
            option.flag,
            action="extend" if option.takes_list else "append" if option.is_repeatable else "store",
            nargs="+" if option.takes_list else None,
            metavar=option.metavar,
            help=option.help + (" (default: %(default)s)" if option.default else ""),
            required=option.required,
            default=option.default,
        )
    parser.add_argument("--config", metavar="YAML", help="a file of settings; key=value takes precedence")
    if name != "settings":
        parser.add_argument(
            "-m",
            "--multirun",
            action="store_true",
            help="run a job for each value of key=a,b, and compare them",
        )
        parser.add_argument("-q", "--quiet", action="store_true", help="suppress the log and progress bars")
    return parser


def _exit_without_command(argv: Sequence[str]) -> None:
    listing = "\n".join(f"  {name:10} {command.summary}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="dgcytof",
        usage="%(prog)s COMMAND [ARGUMENT ...] [key=value ...]",
        description="Learn a lab's gates, label a mass cytometry cohort, and find the populations that "
        f"nobody gated.\n\ncommands:\n{listing}",
        epilog="Start with `dgcytof demo`. `dgcytof COMMAND --help` explains a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"dgcytof {__version__}")
    parser.parse_known_args(argv[:1])
    if not argv:
        parser.exit(2, parser.format_help())
    nearest = difflib.get_close_matches(argv[0], COMMANDS, n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"Begin with one of {', '.join(COMMANDS)}."
    parser.error(f"{argv[0]} is not a command. {advice}")
