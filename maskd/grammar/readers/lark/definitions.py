"""Having the `lark` package read a file, and finding the line of each mistake that it reports."""

import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import lark
from lark import load_grammar

from maskd.grammar.readers.lark.dialect import Plain
from maskd.grammar.readers.source import Mistake

# The files that come with Lark. No other is ever opened.
_LIBRARIES = ("common", "unicode", "python", "lark")
_BRACKETS = {"_RPAR": "(", "_RBRA": "[", "_RBRACE": "{"}
_loader: Any = load_grammar


class Definitions(NamedTuple):
    # Each rule's parameters and its tree, which is None if it is only declared.
    rules: dict[str, tuple[tuple[str, ...], Any]]
    terminals: dict[str, Any]
    ignored: list[str]


class _Builder(load_grammar.GrammarBuilder):
    def __init__(self, plain: Plain) -> None:
        super().__init__()
        self._plain = plain

    def do_import(
        self,
        dotted_path: tuple[str, ...],
        base_path: str | None,
        aliases: dict[str, str],
        base_mangle: Callable[[str], str] | None = None,
    ) -> None:
        name = ".".join(dotted_path)
        if base_path is not None or name not in _LIBRARIES:
            raise Mistake(
                getattr(dotted_path[0], "line", 1),
                f"{name!r} cannot be imported, since no file is opened; paste its rules in. "
                f"Lark's own {', '.join(_LIBRARIES)} can be",
            )
        super().do_import(dotted_path, None, aliases, base_mangle)
        for original, alias in aliases.items():
            if alias not in self._definitions:
                lines = self._plain.lines
                line = min({*lines.get(original, ())} & {*lines.get("%import", ())}, default=1)
                raise Mistake(line, f"{name} has no {original}")


def load(plain: Plain) -> Definitions:
    """Raises Mistake."""
    builder = _Builder(plain)
    try:
        builder.load_grammar(plain.text, "the grammar")
        grammar = builder.build()
    except lark.UnexpectedInput as error:
        raise _unexpected(error, "", plain) from None
    except lark.GrammarError as error:
        if isinstance(error.__context__, lark.UnexpectedInput):
            raise _unexpected(error.__context__, str(error), plain) from None
        raise _located(str(error), plain) from None
    # Lark asserts that a terminal within another is not just declared.
    except AssertionError:
        line = plain.line_of("%declare")
        raise Mistake(line, "a declared terminal has no text, so no terminal can hold it") from None
    return Definitions(
        {str(name): (params, tree) for name, params, tree, _ in grammar.rule_defs},
        {str(name): tree for name, (tree, _) in grammar.term_defs},
        grammar.ignore,
    )


def regex_of(tree: Any, line: int) -> str:
    """The regex of a terminal, a literal or a range, in Lark's order. Raises Mistake."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = _loader.PrepareLiterals().transform(_loader.nr_deepcopy_tree(_wrapped(tree)))
            return str(_loader.TerminalTreeToPattern().transform(tree).to_regexp())
    except lark.exceptions.VisitError as error:
        is_range = isinstance(error.orig_exc, AssertionError)
        reason = "a range needs one character at each end" if is_range else str(error.orig_exc)
        raise Mistake(line, reason) from None
    except (lark.GrammarError, ValueError) as error:
        raise Mistake(line, str(error)) from None


def _wrapped(tree: Any) -> Any:
    return lark.Tree("value", [tree])


def _unexpected(error: lark.UnexpectedInput, hint: str, plain: Plain) -> Mistake:
    token = getattr(error, "token", None)
    found = str(token if token is not None else getattr(error, "char", "")).strip()
    reason = f"unexpected {plain.written.get(found, found)[:40]!r}"
    if not found:
        unclosed = [_BRACKETS[name] for name in getattr(error, "expected", ()) if name in _BRACKETS]
        reason = f"{unclosed[0]} is not closed" if unclosed else "it ends too early"
    if ", at line" in hint:
        reason = f"{hint.partition(', at line')[0]}: {reason}"
    return Mistake(max(error.line, 1), reason)


def _located(message: str, plain: Plain) -> Mistake:
    """Lark's message has no line, but it quotes the name that is at fault."""
    words = re.findall(r"""['"`](\w+)['"`]|: (\w+)$|(?:Parameter|for|at) (\w+)""", message)
    names = ["".join(groups) for groups in words] + re.findall(r"\w+", message)[::-1]
    name = next((name for name in names if name in plain.lines), "")
    if "more than once" in message:
        line = (plain.definitions.get(name) or plain.lines.get(name) or [1])[-1]
    elif owner := re.search(r"(?:inside terminals|Wrong number).*?(\w+)\)$", message):
        line = plain.line_of(owner[1])
    else:
        line = plain.line_of(name)
    message = re.sub(r"NonTerminal\(.*?'(\w+)'\)+(?= in)", r"\1", message)
    return Mistake(line, re.sub(r"\w+", lambda w: plain.written.get(w[0], w[0]), message))
