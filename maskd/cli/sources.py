"""The model that `maskd generate --model` names: one to load here, or a server."""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from maskd import private_daemon
from maskd._api import runner
from maskd._api.models import is_url
from maskd._api.outputs import Output
from maskd._api.settings import Settings
from maskd.cli import models, specs


@dataclasses.dataclass
class Source:
    args: argparse.Namespace
    endpoint: Any = None

    @property
    def is_remote(self) -> bool:
        return self.endpoint is not None

    @contextlib.contextmanager
    def model(self, output: Output, settings: Settings) -> Iterator[runner.Model]:
        args = self.args
        with contextlib.ExitStack() as stack:
            if self.is_remote:
                from maskd._api.server import serving

                def target() -> str:
                    return args.target or stack.enter_context(private_daemon())

                yield stack.enter_context(serving(self.endpoint, output, settings, target))
                return
            client, model, tokenizer = stack.enter_context(models.connected(args))
            from maskd._api.local import LocalModel

            grammar = specs.compile_for_generation(client, output.spec, args)
            yield LocalModel(client, model, tokenizer, grammar, output, settings)


@contextlib.contextmanager
def source_for(args: argparse.Namespace) -> Iterator[Source]:
    if not is_url(args.model):
        yield Source(args)
        return
    from maskd._api.server import reach

    with reach(args.model, args.served_model) as endpoint:
        yield Source(args, endpoint)
