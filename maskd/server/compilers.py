"""Compiler processes: a grammar's first compile runs where it can be killed."""

import asyncio

from maskd.backends.base import Compiled, Vocab
from maskd.grammar.spec import Refused, Spec
from maskd.server.child import Child, ChildLost
from maskd.server.settings import Settings
from maskd.worker import main


class Compilers:
    def __init__(self, vocab: Vocab, settings: Settings) -> None:
        self._vocab = vocab
        self._timeout = settings.compile_timeout
        self._slots = asyncio.Semaphore(settings.compilers)
        self._idle: list[Child] = []
        self._closed = False

    async def warm_up(self) -> None:
        self._idle.append(await self._take())

    async def compile(self, spec: Spec) -> Compiled:
        """Raises Refused, or ChildLost if no compiler could be started."""
        async with self._slots:
            child = await self._take()
            try:
                result = await asyncio.wait_for(child.links[0].ask(spec), self._timeout)
            except BaseException as error:
                child.kill()
                if isinstance(error, TimeoutError):
                    raise Refused(
                        f"compiling took over {self._timeout:g} s (--compile-timeout)"
                    ) from None
                if isinstance(error, ChildLost):
                    raise Refused("the compiler crashed on this grammar") from None
                raise
            self._idle.append(child)
            if self._closed:
                self.close()
        if isinstance(result, Refused):
            raise result
        assert isinstance(result, Compiled)
        return result

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().kill()

    async def _take(self) -> Child:
        while self._idle:
            child = self._idle.pop()
            if not child.links[0].lost:
                return child
        return await Child.start(main.run_compiler, 1, self._vocab)
