"""Writing a long counted string in chunks.

The lexer keeps states for each count that it reaches, some 2 KB a character. The
parser counts chunks for nothing. But the lexer is greedy, and would pass the end of a chunk if
another terminal could go on there, so only a terminal that stands alone is cut.
"""

from maskd.grammar import cfg
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import strings
from maskd.grammar.regular.algebra import Op, Re

# Masks are slow within a token's length of a chunk's end, so chunks are long.
SIZE = 2048
_MIN_CHUNKS = 4


def cut(root: cfg.Rule) -> dict[cfg.Symbol, cfg.Rule]:
    """For a whole grammar, the rules that stand in for its long terminals."""
    symbols = {s for rule in cfg.reachable(root) for body in rule.productions for s in body}
    found: dict[cfg.Symbol, cfg.Rule] = {}
    for symbol in symbols:
        if isinstance(symbol, cfg.Text) and symbol.is_alone and _is_long(symbol.language):
            _, counted, _ = a.sequence(strings.quoted(symbol.language))
            found[symbol] = _in_chunks(counted, '"')
        elif isinstance(symbol, Re) and len(symbols) == 1 and _is_long(symbol):
            found[symbol] = _in_chunks(symbol, "")
    return found


def _is_long(language: Re) -> bool:
    if language.op != Op.REPEAT or language.parts[0].op != Op.CHARS:
        return False
    low, high = language.data
    return bool((high or low) >= _MIN_CHUNKS * SIZE)


def _in_chunks(counted: Re, quote: str) -> cfg.Rule:
    [character], (low, high) = counted.parts, counted.data
    chunk, options = cfg.Rule([(a.repeat(character, SIZE, SIZE),)]), list[cfg.Production]()

    def add(fewest: int, most: int | None, shortest: int, longest: int) -> None:
        """Allows this many whole chunks, and then this many characters."""
        if most is None or fewest <= most:
            start: cfg.Production = (quote,) if quote else ()
            start += (cfg.Repeat(chunk, fewest, most),) if most != 0 else ()
            # A terminal is never empty.
            least = shortest if quote else max(1, shortest)
            options.extend([start] if least > shortest else [])
            if (
                end := a.cat(a.repeat(character, least, longest), a.literal(quote))
            ) is not a.NOTHING:
                options.append((*start, end))

    first, shortest = divmod(low, SIZE)
    last, longest = (None, 0) if high is None else divmod(high, SIZE)
    add(first, first, shortest, longest if last == first else SIZE - 1)
    add(first + 1, None if last is None else last - 1, 0, SIZE - 1)
    if last is not None and last > first:
        add(last, last, 0, longest)
    return cfg.Rule(options)
