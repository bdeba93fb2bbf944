"""Turn a package of command modules into a command line.

Each public module of the package is one command. Its docstring is the help, and it defines
`add_arguments(parser)` and `run(args)`, which returns the exit status or None. Every module is
imported for `--help`, so each keeps its heavy imports inside `run`.
"""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from edge_agent import __version__
from edge_agent.errors import UserError

_EXTRAS = dict.fromkeys(["torch", "onnx", "huggingface_hub", "matplotlib", "pycocotools"], "lab")
_EXTRAS["ray"] = "ray"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see `{self.prog} --help`\n")


def dispatch(program: str, package: ModuleType, argv: Sequence[str] | None) -> int:
    """Run the module of `package` that `argv` names, and return the exit status."""
    # NumPy's products here are small, and its idle threads would spin on the engine's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    parser = _Parser(prog=program, description=package.__doc__)
    parser.add_argument("--version", action="version", version=f"{program} {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(package.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"{package.__name__}.{found.name}")
            text = str(module.__doc__)
            name = found.name.replace("_", "-")
            command = commands.add_parser(name, help=text.splitlines()[0], description=text)
            module.add_arguments(command)
            command.set_defaults(_run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(args._run(args) or 0)
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Stop Python's own flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        fix = f"`make setup`, or `pip install '.[{_EXTRAS[error.name]}]'` in a clone"
        problem = f"this needs {error.name}; run {fix}"
    except (UserError, OSError) as error:
        problem = str(error)
    print(f"{program}: {problem}", file=sys.stderr)
    return 1
