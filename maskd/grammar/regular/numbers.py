"""The JSON text of the numbers within bounds, or with a given divisor."""

import math
import sys
from collections.abc import Callable, Iterator
from decimal import Context, Decimal
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from maskd._memo import MANY, SOME, remember
from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns, strings
from maskd.grammar.regular.algebra import Re, TooComplex

# On each side of a point.
MAX_DIGITS = 32

# Without one: enough for 1,024 bits, and few enough for a double.
_MAX_INTEGER_DIGITS, _MAX_DOUBLE_DIGITS = 312, 304
_USUAL_DIGITS, _BLOCK = 10, 8
_DIVIDED_DIGITS, _MAX_NAMED_DIGITS = 20, 80
# Divisibility must survive a reader that parses into a double.
_DOUBLE_DIGITS = 15
_MAX_MODULUS = 1100
_MAX_NESTED_DIGITS = 24
_MAX_ORDINARY_DECADE = 200
# The decades in which every number is a finite double, and not zero.
_MIN_EXPONENT, _MAX_EXPONENT = -323, 307
# Outside these, a serializer writes an exponent.
_PLAIN_DECADES = range(-4, 16)
_LARGEST = Fraction(repr(sys.float_info.max))

_DIGIT, _NONZERO = patterns.whole("[0-9]"), patterns.whole("[1-9]")
_DIGITS = a.repeat(_DIGIT)
_MINUS, _POINT, _ZERO = map(a.literal, "-.0")
# With MAX_DIGITS digits before it, a larger one could overflow a double.
_FINITE_EXPONENT = patterns.whole(r"([eE](-\d{1,3}|\+?([01]?\d?\d|2[0-6]\d)))?")
# The rest of a double's range, as serializers write it.
_TOP = repr(sys.float_info.max)[2:18]
_UP_TO_TOP = [
    rf"{_TOP[:n]}([0-{int(digit) - 1}]\d{{0,{15 - n}}}|{digit})" for n, digit in enumerate(_TOP)
]
_LAST_DECADE = patterns.whole(rf"1(\.({'|'.join(_UP_TO_TOP)}))?[eE]\+?308")
_FIRST_DECADE = patterns.whole("5[eE]-324")
_HUGE = a.alt(patterns.whole(r"[1-9](\.\d{1,16})?[eE]\+?(2[7-9]\d|30[0-7])"), _LAST_DECADE)
_ANY_FRACTION = a.optional(a.cat(_POINT, _DIGITS))
# As many significant digits as it takes to name any double.
_DISTINCT_DIGITS = 17


class Bound(NamedTuple):
    value: Fraction
    strict: bool
    # The bound was written as a double, so a validator compares with that and not with `value`.
    is_double: bool = False


def exact(number: float) -> Fraction:
    """The decimal that a schema's author wrote, not the double nearest to it."""
    return Fraction(number) if isinstance(number, int) else Fraction(repr(number))


@remember(MANY)
def language(
    low: Bound | None,
    high: Bound | None,
    integer: bool,
    divisor: Fraction | None,
    non_divisors: frozenset[Fraction],
) -> Re:
    """Raises TooComplex if a divisor needs too many states."""
    # A whole number is a multiple of 3/4 if it is one of 3.
    step = Fraction(divisor.numerator) if divisor and divisor.numerator > 1 else None
    whole_bounds = _for_integers(low, max), _for_integers(high, min)
    wholes = _wholes(*whole_bounds, integer, step, non_divisors)
    if integer:
        return wholes
    whole_digits = _digits_for(low, high, MAX_DIGITS)
    places = max([MAX_DIGITS, *[_places(b.value) + 1 for b in (low, high) if b and low and high]])
    fraction = _fraction(places)
    if not (low or high or divisor or non_divisors):
        usual = a.cat(_signed(whole_digits), a.optional(fraction), _FINITE_EXPONENT)
        huge = a.cat(a.optional(_MINUS), _HUGE)
        return a.alt(usual, huge, _long(None, None, MAX_DIGITS, _MAX_DOUBLE_DIGITS, a.EMPTY))
    is_stretched = max(places, whole_digits) > _MAX_ORDINARY_DECADE
    # With so many digits, a text could overflow a double.
    ends = [
        Bound(sign * _LARGEST, False, True) if whole_digits > _MAX_EXPONENT else None
        for sign in (-1, 1)
    ]
    least = _inward(low or ends[0], math.inf, is_stretched)
    most = _inward(high or ends[1], -math.inf, is_stretched)
    if divisor or non_divisors:
        return a.alt(wholes, _within(_divided(divisor, non_divisors), least, most, MAX_DIGITS))
    decimals = _within(a.cat(_signed(whole_digits), fraction), least, most, whole_digits)
    return a.alt(wholes, decimals, _scientific(low, high, fraction))


def _digits_for(low: Bound | None, high: Bound | None, usual: int) -> int:
    """A bound that only huge numbers meet stretches the limit on digits."""
    needed = max(low.value if low else 0, -high.value if high else 0, 0)
    return max(usual, len(str(int(needed))) + 1)


def _positive(digits: int) -> Re:
    return a.cat(_NONZERO, a.repeat(_DIGIT, 0, digits - 1))


def _signed(digits: int) -> Re:
    return a.cat(a.optional(_MINUS), a.alt(_ZERO, _positive(digits)))


def _fraction(places: int) -> Re:
    return a.cat(_POINT, a.repeat(_DIGIT, 1, places))


def _wholes(
    low: Bound | None,
    high: Bound | None,
    integer: bool,
    divisor: Fraction | None,
    non_divisors: frozenset[Fraction],
) -> Re:
    """Those with no point and no exponent. Raises TooComplex."""
    named = [len(str(abs(int(bound.value)))) for bound in (low, high) if bound]
    # Under a divisor, each digit takes a state for each remainder.
    usual = _DIVIDED_DIGITS if divisor or non_divisors else _USUAL_DIGITS
    digits = max([usual, *[n + 1 for n in named if n < _MAX_NAMED_DIGITS]])
    if non_divisors and not integer:
        digits = _DOUBLE_DIGITS
    short = a.alt(_ZERO, a.cat(a.optional(_MINUS), _positive(digits)))
    short = _within(a.both(short, *_rules(divisor, non_divisors, digits)), low, high, digits)
    limit = _MAX_INTEGER_DIGITS if integer else _MAX_DOUBLE_DIGITS
    if non_divisors:
        return short
    return a.alt(short, _long(low, high, digits, limit, _last_digits(int(divisor or 1))))


def _long(low: Bound | None, high: Bound | None, fewest: int, limit: int, last: Re) -> Re:
    """Whole numbers of over `fewest` digits that end in `last`."""
    options = []
    for sign, near, far in ((1, low, high), (-1, high, low)):
        if far and sign * far.value < 10**fewest:
            continue
        near = near if near and sign * near.value >= 10**fewest else None
        most = _digits_for(low, high, limit)
        if far and (limit == _MAX_INTEGER_DIGITS or sign * far.value < 10**limit):
            most = len(str(abs(int(far.value))))
        else:
            far = None
        inner = _run(fewest - last.shortest, most - 1 - last.shortest)
        texts = a.cat(_MINUS if sign < 0 else a.EMPTY, _NONZERO, inner, last)
        lower, upper = (near, far)[::sign]
        options.append(_within(texts, lower, upper, most))
    return a.alt(*options)


def _run(fewest: int, most: int) -> Re:
    """So many digits. They are counted in blocks, since xgrammar pays for each place."""
    blocks, spare = divmod(most - fewest + 1, _BLOCK)
    if blocks < _BLOCK:
        return a.repeat(_DIGIT, fewest, most)
    block = a.repeat(_DIGIT, _BLOCK, _BLOCK)
    # Masks are quicker outside a block, so a number of usual length is in none.
    lead = min(fewest, 2 * _BLOCK)
    first, odd = divmod(fewest - lead, _BLOCK)
    return a.cat(
        a.repeat(_DIGIT, lead, lead),
        a.repeat(block, first, first + blocks - 1),
        a.repeat(_DIGIT, odd, odd + spare + _BLOCK - 1),
    )


def _last_digits(divisor: int) -> Re:
    """The endings of its multiples, if it is made of twos and fives and they are few."""
    for width in range(_DOUBLE_DIGITS):
        if 10**width % divisor == 0 and 10**width // divisor <= _MAX_MODULUS:
            return strings.one_of(str(10**width + n)[1:] for n in range(0, 10**width, divisor))
    return a.NOTHING


def _divided(divisor: Fraction | None, non_divisors: frozenset[Fraction]) -> Re:
    """Those with a point. Raises TooComplex."""
    if divisor and not non_divisors and divisor == Fraction(1, 10 ** _places(divisor)):
        # Rounding to a double adds no place.
        fraction = _fraction(_places(divisor)) if divisor < 1 else a.cat(_POINT, _ZERO)
        return a.cat(_signed(_DIVIDED_DIGITS), fraction)
    places = max(1, _places(divisor)) if divisor else _DOUBLE_DIGITS
    splits = [(_DOUBLE_DIGITS - n, n) for n in range(1, min(places, _DOUBLE_DIGITS - 1) + 1)]
    texts = a.alt(*[a.cat(_signed(before), _fraction(after)) for before, after in splits])
    return a.both(texts, *_rules(divisor, non_divisors, _DOUBLE_DIGITS - 1))


def _rules(divisor: Fraction | None, non_divisors: frozenset[Fraction], digits: int) -> list[Re]:
    rules = [a.other_than(_multiples(step, digits)) for step in sorted(non_divisors)]
    return [*rules, _multiples(divisor, digits)] if divisor else rules


@cache
def comparable() -> Re:
    """The texts that a list of distinct numbers takes. Few of them stand for the same double."""
    most = _DISTINCT_DIGITS
    decimals = [rf"[1-9]\d{{{n - 1}}}\.\d{{1,{most - n}}}" for n in range(1, most)]
    small = rf"0\.0*(0|[1-9]\d{{0,{most - 1}}})"
    scientific = rf"[1-9](\.\d{{1,{most - 1}}})?[eE](-[0-2]?|\+?[0-3]?)\d?\d"
    whole = f"[0-9]{{1,{_MAX_DOUBLE_DIGITS}}}"
    return patterns.whole(f"-?({'|'.join([whole, small, *decimals, scientific])})")


def decimals_of(double: float) -> list[Decimal]:
    """Those of `comparable` numbers that are read as this double."""
    context, found = Context(prec=_DISTINCT_DIGITS), {Decimal(repr(double))}
    # Too small a double has too many, and is comparable only as a listed value.
    if abs(double) > sys.float_info.min:
        for onward in (context.next_minus, context.next_plus):
            near = context.create_decimal_from_float(double)
            while float(near) == double:
                found.add(near)
                near = onward(near)
    return [number.normalize(context) for number in found]


def _for_integers(bound: Bound | None, tighter: Callable[..., Fraction]) -> Bound | None:
    """A large double is not the decimal that names it, and a validator may compare with either."""
    if bound is None or not bound.is_double or abs(bound.value) < 2**53:
        return bound
    return bound._replace(value=tighter(bound.value, Fraction(float(bound.value))))


def _inward(bound: Bound | None, towards: float, is_stretched: bool) -> Bound | None:
    """Without an exponent, only a text of very many digits comes near an extreme bound."""
    if bound is None:
        return None
    is_ordinary = 10.0**-_MAX_ORDINARY_DECADE < abs(bound.value) < 10.0**_MAX_ORDINARY_DECADE
    return _for_doubles(bound, towards) if is_ordinary or is_stretched else bound


def _for_doubles(bound: Bound, towards: float) -> Bound:
    """A bound such that what meets it still meets the original once rounded to a double."""
    double = float(max(-_LARGEST, min(bound.value, _LARGEST)))
    short = (exact(double) - bound.value) * (1 if towards > 0 else -1) < 0
    if bound.strict or short or (abs(double) >= 2**53 and not bound.is_double):
        double = math.nextafter(double, towards)
    if math.isinf(double):
        # No double meets it, and no text with a point or an exponent goes past the largest.
        return Bound(_LARGEST * (100 if double > 0 else -100), False)
    return Bound(exact(double), False)


def _within(texts: Re, low: Bound | None, high: Bound | None, digits: int) -> Re:
    rules = [texts]
    if low and low.value > -(10**digits):
        rules.append(_greater(low.value, or_equal=not low.strict))
    if high and high.value < 10**digits:
        rules.append(a.other_than(_greater(high.value, or_equal=high.strict)))
    result = a.both(*rules)
    return a.NOTHING if a.is_empty(result) else result


def _greater(value: Fraction, or_equal: bool) -> Re:
    """Among decimal texts. It may hold malformed ones too, which the caller excludes."""
    if value > 0 or (value == 0 and not or_equal):
        return _larger(value, or_equal)
    smaller = a.other_than(_larger(-value, not or_equal))
    return a.alt(a.cat(_DIGIT, a.ANYTHING), a.cat(_MINUS, smaller))


def _larger(value: Fraction, or_equal: bool) -> Re:
    """Unsigned texts."""
    places = _places(value)
    digits = str(int(value * 10**places)).rjust(places + 1, "0")
    whole, fraction = digits[: len(digits) - places], digits[len(digits) - places :]

    def beats(text: str, rest: Callable[[int], Re], tie: Re, among: range | None = None) -> Re:
        among = among or range(len(text))
        if len(among) > _MAX_NESTED_DIGITS:
            # By halves, since whatever reads an expression recurses into it.
            early, late = among[: len(among) // 2], among[len(among) // 2 :]
            equal = a.literal(text[early.start : early.stop])
            later = a.cat(equal, beats(text, rest, tie, late))
            return a.alt(beats(text, rest, a.NOTHING, early), later)
        for index in reversed(among):
            above = a.chars(a.merge([(ord(text[index]) + 1, ord("9") + 1)]))
            tie = a.alt(a.cat(above, rest(index)), a.cat(a.literal(text[index]), tie))
        return tie

    def same_width(index: int) -> Re:
        left = len(whole) - index - 1
        return a.cat(a.repeat(_DIGIT, left, left), _ANY_FRACTION)

    after = _DIGITS if or_equal else patterns.whole("0*[1-9][0-9]*")
    tail = a.cat(_POINT, beats(fraction, lambda _: _DIGITS, after))
    if or_equal and not fraction:
        tail = a.optional(tail)
    longer = a.cat(a.repeat(_DIGIT, len(whole) + 1), _ANY_FRACTION)
    return a.alt(longer, beats(whole, same_width, tail))


def _scientific(low: Bound | None, high: Bound | None, fraction: Re) -> Re:
    """As in 1.5e-07. A decade that holds a bound is left to plain texts, if they are usual."""
    limits = [low and _for_doubles(low, math.inf), high and _for_doubles(high, -math.inf)]
    mantissa = a.cat(_NONZERO, a.optional(fraction))
    options = []
    for sign in (1, -1):
        least, most = [None if b is None else sign * b.value for b in limits][::sign]
        if most is not None and most <= 0:
            continue
        least = least if least is not None and least > 0 else None
        first = _MIN_EXPONENT if least is None else max(_MIN_EXPONENT, _decade(least) + 1)
        last = _MAX_EXPONENT if most is None else min(_MAX_EXPONENT, _decade(most) - 1)
        ways = [a.cat(mantissa, _powers(first, last)), *_at_bounds(mantissa, least, most)]
        ways += [_FIRST_DECADE] * (least is None)
        ways += [_LAST_DECADE] * (most is None and first <= _MAX_EXPONENT + 1)
        options.append(a.cat(_MINUS if sign < 0 else a.EMPTY, a.alt(*ways)))
    return a.alt(*options)


def _at_bounds(mantissa: Re, least: Fraction | None, most: Fraction | None) -> Iterator[Re]:
    for power in sorted({_decade(value) for value in (least, most) if value}):
        if power not in _PLAIN_DECADES and _MIN_EXPONENT - 1 <= power <= _MAX_EXPONENT + 1:
            unit = Fraction(10) ** power
            low = Bound(least / unit, False) if least and least > unit else None
            high = Bound(min(most or _LARGEST, _LARGEST) / unit, False)
            yield a.cat(_within(mantissa, low, high, 1), _powers(power, power))


def _powers(first: int, last: int) -> Re:
    exponents = a.alt(
        a.cat(_MINUS, _exponents(max(1, -last), -first)),
        a.cat(patterns.whole(r"\+?"), _exponents(max(1, first), last)),
    )
    return a.cat(patterns.whole("[eE]"), exponents)


def _exponents(low: int, high: int) -> Re:
    if low > high:
        return a.NOTHING
    bounds = Bound(Fraction(low), False), Bound(Fraction(high), False)
    return a.cat(patterns.whole("0?"), _within(patterns.whole("[1-9][0-9]{0,2}"), *bounds, 3))


def _decade(value: Fraction) -> int:
    """The power of ten at or below the value."""
    guess = len(str(value.numerator)) - len(str(value.denominator))
    return guess if Fraction(10) ** guess <= value else guess - 1


def _places(value: Fraction) -> int:
    places = 0
    while 10**places % value.denominator:
        places += 1
    return places


def _multiples(step: Fraction, whole_digits: int) -> Re:
    """One remainder is tracked per prime power, which keeps the states few."""
    places = _places(step)
    left, moduli = int(step * 10**places), []
    for prime in range(2, _MAX_MODULUS):
        modulus = 1
        while left % prime == 0:
            left, modulus = left // prime, modulus * prime
        moduli += [modulus] * (modulus > 1)
    if left > 1 or max(moduli, default=1) > _MAX_MODULUS or places >= _DOUBLE_DIGITS:
        raise TooComplex
    unsigned = [_divisible(modulus, places, whole_digits) for modulus in moduli or [1]]
    return a.both(*[a.cat(a.optional(_MINUS), part) for part in unsigned])


@remember(SOME)
def _divisible(modulus: int, places: int, whole_digits: int) -> Re:
    """Unsigned texts that are whole multiples of `modulus` when scaled by 10 ** places."""
    zeros = a.repeat(_ZERO)

    def digit_then(remainder: int, following: Callable[[int], Re]) -> Re:
        groups: dict[Re, str] = {}
        for digit in range(10):
            state = following((remainder * 10 + digit) % modulus)
            groups[state] = groups.get(state, "") + str(digit)
        return a.alt(*[a.cat(a.chars(a.ranges_of(d)), state) for state, d in groups.items()])

    @cache
    def fraction(remainder: int, left: int) -> Re:
        if not left:
            return a.NOTHING if remainder else zeros
        ends = a.NOTHING if remainder * 10**left % modulus else a.EMPTY
        return a.alt(ends, digit_then(remainder, lambda r: fraction(r, left - 1)))

    @cache
    def whole(remainder: int, left: int) -> Re:
        ends = a.NOTHING if remainder * 10**places % modulus else a.EMPTY
        more = digit_then(remainder, lambda r: whole(r, left - 1)) if left else a.NOTHING
        return a.alt(ends, a.cat(_POINT, fraction(remainder, places)), more)

    return whole(0, whole_digits)
