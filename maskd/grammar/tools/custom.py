"""The grammar of a custom tool's input, over the characters of the input itself."""

from collections.abc import Callable

from maskd.grammar import cfg, parts
from maskd.grammar.readers import collapse, files, source, unfold
from maskd.grammar.regular.algebra import Re
from maskd.grammar.spec import Refused, Spec


def read(
    syntax: str, text: str, read_foreign: Callable[[str], cfg.Rule], is_coarse: bool
) -> Re | cfg.Rule:
    """A regular language where that is plain to see, since its masks are cheap. Raises Refused."""
    if syntax == "regex":
        return parts.read_regex(text, is_coarse)
    try:
        root = files.read(Spec("lark", text), None).root
    except source.Foreign as foreign:
        try:
            if not source.drop_dead_ends(root := read_foreign(text)):
                raise Refused("bad lark: it matches no text")
        except Refused as refusal:
            raise Refused(f"{refusal} ({foreign})") from None
        collapse.collapse(root, ())
    if language := collapse.language_of(root):
        return language
    # A format may have to escape any character.
    unfold.into_characters(root)
    return root
