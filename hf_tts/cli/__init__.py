"""The `hf-tts` command. Its modules import torch only once the arguments have been read, so that help is quick."""

import argparse
import io
import re
import sys
from collections.abc import Sequence

from hf_tts import __version__
from hf_tts.cli import curate, evaluate, report, rl, run, sft
from hf_tts.cli.methods import add_user_method_arguments
lazy from hf_tts.views.terminal import format_single_line

_COMMANDS = {"run": run, "eval": evaluate, "report": report, "curate": curate, "sft": sft, "rl": rl}


def build_parser(argv: Sequence[str] = ()) -> argparse.ArgumentParser:
    """A method of the user's that `argv` names adds its own flags."""
    top = argparse.ArgumentParser(prog="hf-tts", description="Test-time scaling for Hugging Face transformers.")
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = str(module.__doc__).partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        if "--method" in command._option_string_actions and name in argv[:1]:
            add_user_method_arguments(command, argv)
        command.set_defaults(main=module.main, flags=command._option_string_actions)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    argv, args = sys.argv[1:] if argv is None else argv, argparse.Namespace(flags=("--method",))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe's encoding may lack a character that a model wrote
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = build_parser(argv).parse_args(argv)
        return args.main(args) or 0
    except (ValueError, OSError, MemoryError, ModuleNotFoundError) as error:

        def as_flag(name: re.Match[str]) -> str:
            return flag if (flag := f"--{name[1].replace('_', '-')}") in args.flags else name[0]

        print(
            f"hf-tts: error: {format_single_line(re.sub(r'`([a-z_]+)`', as_flag, str(error) or type(error).__name__))}",
            file=sys.stderr,
        )
        return 2
    except KeyboardInterrupt:
        print("\nhf-tts: interrupted", file=sys.stderr)
        return 130
