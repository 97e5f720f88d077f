"""Finding the Python type that `module:Class` names."""

import functools
import importlib
import itertools
import os
import re
import sys
import types
from pathlib import Path
from typing import Any

from maskd.cli.errors import CommandError

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):([^\W\d][\w.]*)")


def is_reference(name: str) -> bool:
    return bool(_REFERENCE.fullmatch(name)) and not os.path.exists(name)


def load(reference: str) -> Any:
    """Imports the module, from the current folder too. It may be given as a .py file."""
    module, _, name = reference.rpartition(":")
    file = Path(module).resolve() if module.endswith(".py") else None
    if file and not file.is_file():
        raise CommandError(f"cannot read {module}: there is no such file")
    sys.path.insert(0, folder := str(file.parent) if file else os.getcwd())
    try:
        loaded = _run(file) if file else importlib.import_module(module)
        return functools.reduce(getattr, name.split("."), loaded)
    # The module is the user's own code.
    except (Exception, SystemExit) as error:
        raise CommandError(f"cannot load {reference}: {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(folder)


def _run(file: Path) -> types.ModuleType:
    """An import could find another module of its name, or the bytecode from before an edit."""
    names = (file.stem + "_" * count for count in itertools.count())
    module = types.ModuleType(next(name for name in names if name not in sys.modules))
    module.__file__, sys.modules[module.__name__] = str(file), module
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module
