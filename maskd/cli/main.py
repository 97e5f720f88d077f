"""The entry point. Subcommands import what is heavy only when they run."""

import argparse
from collections.abc import Sequence
from importlib import metadata

from maskd.cli import bench, check, eval, generate, health, serve, status
from maskd.cli.console import tell
from maskd.cli.errors import CommandError, with_flags

# What daemon-only.txt leaves out of an installation.
_LEFT_OUT = ("huggingface_hub", "openai", "torch", "transformers")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="maskd", description="Token masks and forced spans for LLM inference engines."
    )
    parser.add_argument("--version", action="version", version=metadata.version("maskd"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    # Not at the top: child processes import this module, and gRPC must stay out of them.
    from maskd_client import doctor

    for module in (serve, generate, check, eval, status, health, doctor, bench):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run, failure_status=1)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    from maskd_client import MaskdError

    args = make_parser().parse_args(argv)
    try:
        return int(args.run(args) or 0)
    except (CommandError, MaskdError) as error:
        tell(f"maskd {args.command}: {with_flags(error)}")
        return int(args.failure_status)
    except ModuleNotFoundError as error:
        if error.name not in _LEFT_OUT:
            raise
        tell(
            f"maskd {args.command}: this needs {error.name}, and only the daemon is installed "
            "here; install all of maskd with `pip install .` in a clone"
        )
        return int(args.failure_status)
    except KeyboardInterrupt:
        return 130
