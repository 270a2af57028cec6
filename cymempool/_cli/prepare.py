"""`cymempool prepare`: compile the bridges now, so that programs need no compiler."""

import argparse
import importlib

from cymempool._cli.errors import FAILED, UsageError, say
from cymempool._cli.terminal import print_text
from cymempool.integrations._bridge.build import BuildError, prepare
from cymempool.integrations._install import _can_share, _is_installed

_LIBRARIES = ("torch", "rmm")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "libraries", nargs="*", metavar="LIBRARY", help="torch or rmm (default: those that are installed)"
    )


def run(args: argparse.Namespace) -> int:
    for name in args.libraries:
        if name not in _LIBRARIES:
            raise UsageError(f"{name!r} has no bridge to prepare; only {' and '.join(_LIBRARIES)} have one")
        if not _needs_bridge(name):
            raise UsageError(f"cannot prepare {name}: it is not installed, or was built without CUDA")
    names = list(dict.fromkeys(args.libraries)) or [name for name in _LIBRARIES if _needs_bridge(name)]
    if not names:
        print_text("Nothing to prepare: neither RMM nor a PyTorch with CUDA is installed.")
    return max(map(_prepare, names), default=0)


def _needs_bridge(name: str) -> bool:
    return _is_installed(name) and _can_share(name, None)


def _prepare(name: str) -> int:
    try:
        library = importlib.import_module(name)
    except Exception as error:
        say(f"cannot prepare {name}, as importing it fails: {type(error).__name__}: {error}")
        return FAILED
    build = importlib.import_module(f"cymempool.integrations._{name}.build")
    try:
        recipe = build.recipe_for(build.target_of(library))
        path = prepare(recipe)
    except BuildError as error:
        say(f"cannot prepare {name}: {error}. {error.advice}.")
        return FAILED
    print_text(f"{recipe.title} {recipe.version}: {path}")
    return 0
