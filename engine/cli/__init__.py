"""The `dgcytof` command: parses arguments, calls the Python API, and maps errors to exit statuses."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from dgcytof import api
from dgcytof.cli.arguments import Invocation, parse_arguments
from dgcytof.cli.terminal import format_settings_table, log_to_terminal, print_escaped
from dgcytof.core.errors import DgcytofError
from dgcytof.core.garbage_collection import configure_garbage_collector

logger = logging.getLogger(__name__)

EXIT_FAILURE = 1
EXIT_INTERRUPTED = 128 + signal.SIGINT
EXIT_BROKEN_PIPE = 141  # As a shell reports SIGPIPE, which Windows lacks.


def run() -> NoReturn:
    """The console entry point: `main`, with process-wide signal and garbage collector settings."""
    # A batch queue stops a job with SIGTERM. Handling it like Ctrl-C leaves a resumable run.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.unraisablehook = _redeliver_interrupt
    configure_garbage_collector()
    status = main(sys.argv[1:])
    if status == EXIT_BROKEN_PIPE:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def _redeliver_interrupt(unraisable: sys.UnraisableHookArgs) -> None:
    """Python ignores a KeyboardInterrupt raised in a finaliser or callback, which Dask and Numba use."""
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        timer = threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM))
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(unraisable)


def main(argv: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    invocation = parse_arguments(argv)
    with log_to_terminal(quiet=invocation.quiet):
        try:
            return 0 if _run_command(invocation) else EXIT_FAILURE
        except KeyboardInterrupt:
            is_resumable = invocation.command in ("annotate", "cluster", "tune")
            logger.error("Stopped.%s", " Run the same command to resume." if is_resumable else "")
            return EXIT_INTERRUPTED
        except BrokenPipeError:
            return EXIT_BROKEN_PIPE
        except DgcytofError as error:
            logger.error("%s", error)
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            logger.error("%s%s. Fix that, then run the same command again.", prefix, error.strerror or error)
        except MemoryError:
            logger.error("Out of memory. Free some, or lower workers= or chunk_size=.")
        return EXIT_FAILURE


def _run_command(invocation: Invocation) -> bool:
    """Return whether the command succeeded."""
    if invocation.command == "settings":
        print_escaped(format_settings_table(invocation.overrides, invocation.arguments["config"]))
        return True
    result: Any
    if invocation.multirun:
        result = api.sweep(invocation.command, overrides=invocation.overrides, **invocation.arguments)
    else:
        result = getattr(api, invocation.command)(overrides=invocation.overrides, **invocation.arguments)
        if invocation.command in ("annotate", "cluster"):
            return not result.failed
        if invocation.command in ("train", "promote"):
            return True
    print_escaped(str(result))
    return bool(result.ok)
