"""Finding the Python type that `module:Class` names."""

import functools
import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from maskd.cli.errors import CommandError

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):([^\W\d][\w.]*)")


def is_reference(name: str) -> bool:
    return bool(_REFERENCE.fullmatch(name)) and not os.path.exists(name)


def load(reference: str) -> Any:
    """Imports the module, from the current folder too. It may be given as a .py file."""
    module, _, name = reference.rpartition(":")
    folder = os.getcwd()
    if module.endswith(".py"):
        if not (file := Path(module).resolve()).is_file():
            raise CommandError(f"cannot read {module}: there is no such file")
        folder, module = str(file.parent), file.stem
    sys.path.insert(0, folder)
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    # The module is the user's own code.
    except (Exception, SystemExit) as error:
        raise CommandError(f"cannot load {reference}: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(folder)
