"""The worker's kernels, on the CPU. Triton's interpreter is too slow for a benchmark's clock."""

# mypy: ignore-errors

import operator
import types
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic, overload


class Compiled:
    """A Triton kernel's own source, compiled by numba. The kernel must use only scalars."""

    def __init__(self, kernel: Any) -> None:
        self.launches, self._program = 0, np.zeros(1, np.int64)
        names = dict(kernel.fn.__globals__)
        for name, value in kernel.fn.__globals__.items():
            if type(value).__name__ == "constexpr":
                names[name] = value.value
            elif type(value) is type(kernel):
                names[name] = numba.njit(types.FunctionType(value.fn.__code__, names, name))
        names["tl"] = _language(self._program.ctypes.data)
        body = names[kernel.fn.__name__]

        @numba.njit
        def run(count, program, arguments):
            for program[0] in range(count):
                body(*_as_pointers(arguments))

        self._run = run

    def __getitem__(self, grid):
        def launch(*arguments, **_):
            self.launches += 1
            given = (a.numpy() if isinstance(a, torch.Tensor) else a for a in arguments)
            self._run(grid[0], self._program, tuple(given))

        return launch


@numba.njit
def look_up(history, slots, lengths, wanted, fillers, shortest, longest, drafts):
    """What vLLM's `ngram` kernels compute: the tokens after the latest of the longest matches."""
    for row, slot in enumerate(slots):
        tokens, length = history[slot], lengths[slot]
        best, start, last = shortest - 1, length, tokens[length - 1]
        for end in range(length - 1 if wanted[row] else 0, 0, -1):
            if tokens[end - 1] == last:
                matched = 1
                while matched < min(longest, end):
                    if tokens[end - 1 - matched] != tokens[length - 1 - matched]:
                        break
                    matched += 1
                if matched > best:
                    best, start = matched, end
                    if best == longest:
                        break
        for position in range(drafts.shape[1]):
            at = start + position
            drafts[row, position] = tokens[at] if at < length else fillers[slot]


def _language(program_address):
    def store(pointer, value):
        pointer[0] = value

    language = types.ModuleType("tl")
    language.int32, language.int64 = np.int32, np.int64
    language.load, language.store = numba.njit(lambda pointer: pointer[0]), numba.njit(store)
    language.cast = numba.njit(lambda value, kind: kind(value))
    language.where = numba.njit(lambda condition, a, b: a if condition else b)
    language.minimum = numba.njit(lambda a, b: min(a, b))
    language.program_id = numba.njit(lambda axis: _at(program_address)[0])
    return language


@intrinsic
def _at(context, address):
    pointer = numba.types.CPointer(numba.int64)
    return pointer(address), lambda c, builder, _, given: builder.inttoptr(
        given[0], c.get_value_type(pointer)
    )


@intrinsic
def _offset(context, pointer, count):
    return pointer(pointer, numba.int64), lambda c, builder, _, given: builder.gep(
        given[0], [given[1]]
    )


@overload(operator.add)
def _add(pointer, count):
    if isinstance(pointer, numba.types.CPointer):
        return lambda pointer, count: _offset(pointer, count)
    return None


@intrinsic
def _as_pointers(context, arguments):
    """The tuple, with each array replaced by a pointer to its first element."""
    is_array = [isinstance(kind, numba.types.Array) for kind in arguments]
    kinds = zip(arguments, is_array, strict=True)
    result = numba.types.Tuple([numba.types.CPointer(k.dtype) if a else k for k, a in kinds])

    def generate(c, builder, _, given):
        values = [builder.extract_value(given[0], index) for index in range(len(arguments))]
        for index, kind in enumerate(arguments):
            if is_array[index]:
                values[index] = c.make_array(kind)(c, builder, values[index]).data
        return c.make_tuple(builder, result, values)

    return result(arguments), generate
