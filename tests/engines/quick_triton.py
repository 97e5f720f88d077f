"""Importing this spares Triton's interpreter work that changes no result: about half its time.

Run as a program, it is `vllm`. The server's other processes then import it too.
"""

import dataclasses
import functools
import inspect

import triton.language as tl
from triton.runtime import interpreter

# The checks for overflow end in an assertion that only a debug build makes.
_builder = interpreter.interpreter_builder
_builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)

# It searches these for builtins at each call of one kernel function by another.
_BUILTINS = {
    holder: [name for name, _ in inspect.getmembers(holder, tl.core.is_builtin)]
    for holder in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base)
}


def _patch_builtin(holder, builder, scope):
    for name in _BUILTINS[holder]:
        if tl.core.is_builtin(member := getattr(holder, name)):
            interpreter._patch_attr(holder, name, member, builder, scope)


# It builds a table of all types for each operation.
_scalar_dtype = functools.cache(interpreter._get_np_dtype)


def _np_dtype(kind):
    return _scalar_dtype(tl.uint64 if kind.scalar.is_ptr() else kind.scalar)


interpreter._patch_builtin, interpreter._get_np_dtype = _patch_builtin, _np_dtype

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
