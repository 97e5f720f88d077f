"""Prints all that programs may rely on, one item to a line. `make surface` records it."""

import argparse
import dataclasses
import importlib
import inspect
import sys
import tomllib
from pathlib import Path
from unittest import mock

import yaml

import maskd_client as mc
from maskd.cli.main import make_parser
from maskd_client._wire.proto import maskd_pb2
from maskd_client.engines._serving.options import Options

ROOT = Path(__file__).parent.parent
MODULES = ["maskd", "maskd_client", "maskd_client.engines.transformers"]
MODULES += ["maskd_client.engines.llama_cpp", "maskd_client.engines.mlx_lm"]
# Other calls make these, so their constructors are private.
MADE = (mc.Client, mc.DeviceMasks, mc.Grammar, mc.Sequence, mc.Step)


def arguments(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return signature.replace(parameters=bare, return_annotation=signature.empty)


def python():
    # Only its own environment has it.
    sys.modules.setdefault("llama_cpp", mock.MagicMock())
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from members(name, value)
            else:
                yield f"{name}{arguments(value) if inspect.isfunction(value) else ''}"


def members(name, kind):
    if issubclass(kind, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in kind.__bases__)}"
    else:
        yield name if kind in MADE else f"{name}{arguments(kind)}"
    for member in sorted({*vars(kind), *inspect.get_annotations(kind)}):
        if not member.startswith("_"):
            value = vars(kind).get(member)
            yield f"{name}.{member}{arguments(value) if inspect.isfunction(value) else ''}"


def flags():
    [commands] = [a for a in make_parser()._actions if isinstance(a, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        for action in parser._actions[1:]:
            choices = f" {'|'.join(action.choices)}" if action.choices else ""
            yield f"maskd {command} {' '.join(action.option_strings) or action.metavar}{choices}"


def variables():
    for field in dataclasses.fields(Options):
        yield f"MASKD_{field.name.upper()}={field.default}"
    for field in inspect.signature(mc.Credentials).parameters:
        yield f"MASKD_{field.upper()}"


def protocol():
    for message in maskd_pb2.DESCRIPTOR.message_types_by_name.values():
        yield from (f"{field.full_name} = {field.number}" for field in message.fields)
    for enum in maskd_pb2.DESCRIPTOR.enum_types_by_name.values():
        yield from (f"{enum.full_name}.{value.name} = {value.number}" for value in enum.values)
    for service in maskd_pb2.DESCRIPTOR.services_by_name.values():
        yield from (method.full_name for method in service.methods)


def packaging():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    yield from (f"maskd[{extra}]" for extra in project["optional-dependencies"])
    values = yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text())
    yield from (f"chart value {name}" for name in values)


def surface():
    return [*python(), *flags(), *variables(), *protocol(), *packaging()]


if __name__ == "__main__":
    print("\n".join(surface()))
