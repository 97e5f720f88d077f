"""The JSON text of the numbers within bounds, or with a given divisor."""

import math
import sys
from collections.abc import Callable, Iterator
from decimal import Context, Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import NamedTuple

from maskd.grammar.regular import algebra as a
from maskd.grammar.regular import patterns
from maskd.grammar.regular.algebra import Re, TooComplex

MAX_DIGITS = 32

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

_DIGIT = patterns.whole("[0-9]")
_DIGITS = a.repeat(_DIGIT)
_MINUS, _POINT = a.literal("-"), a.literal(".")
# With MAX_DIGITS digits before it, a larger one could overflow a double.
_FINITE_EXPONENT = patterns.whole(r"([eE](-\d{1,3}|\+?([01]?\d?\d|2[0-6]\d)))?")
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


@lru_cache(maxsize=512)
def language(
    low: Bound | None,
    high: Bound | None,
    integer: bool,
    divisor: Fraction | None,
    non_divisors: frozenset[Fraction],
) -> Re:
    """Raises TooComplex if a divisor needs too many states."""
    # A bound that only huge or tiny numbers meet stretches the limit on digits.
    needed = max(low.value if low else 0, -high.value if high else 0, 0)
    whole_digits = max(MAX_DIGITS, len(str(int(needed))) + 1)
    places = max([MAX_DIGITS, *[_places(b.value) + 1 for b in (low, high) if b and low and high]])
    divisors = [*non_divisors, *filter(None, [divisor])]
    if divisors:
        places = max(1, *map(_places, divisors), 6 if non_divisors else 0)
        whole_digits = 20 if integer else max(1, _DOUBLE_DIGITS - places)
    rules = [a.other_than(_multiples(step, whole_digits)) for step in sorted(non_divisors)]
    if divisor:
        rules.append(_multiples(divisor, whole_digits))

    positive = patterns.whole(f"[1-9][0-9]{{0,{whole_digits - 1}}}")
    whole = a.alt(a.literal("0"), a.cat(a.optional(_MINUS), positive))
    whole_bounds = _for_integers(low, max), _for_integers(high, min)
    if integer:
        return _within(a.both(whole, *rules), *whole_bounds, whole_digits)
    whole = a.cat(a.optional(_MINUS), a.alt(a.literal("0"), positive))
    fraction = a.cat(_POINT, a.repeat(_DIGIT, 1, places))
    if not (low or high or divisors):
        return a.cat(whole, a.optional(fraction), _FINITE_EXPONENT)
    decimals = a.both(a.cat(whole, fraction), *rules)
    is_stretched = max(places, whole_digits) > _MAX_ORDINARY_DECADE
    # With so many digits, a text could overflow a double.
    ends = [
        Bound(sign * _LARGEST, False, True) if whole_digits > _MAX_EXPONENT else None
        for sign in (-1, 1)
    ]
    least = _inward(low or ends[0], math.inf, is_stretched)
    most = _inward(high or ends[1], -math.inf, is_stretched)
    return a.alt(
        _within(a.both(whole, *rules), *whole_bounds, whole_digits),
        _within(decimals, least, most, whole_digits),
        a.NOTHING if divisors else _scientific(low, high, fraction),
    )


@cache
def comparable() -> Re:
    """The texts that a list of distinct numbers takes. Few of them stand for the same double."""
    most = _DISTINCT_DIGITS
    decimals = [rf"[1-9]\d{{{n - 1}}}\.\d{{1,{most - n}}}" for n in range(1, most)]
    small = rf"0\.0*(0|[1-9]\d{{0,{most - 1}}})"
    scientific = rf"[1-9](\.\d{{1,{most - 1}}})?[eE](-[0-2]?|\+?[0-3]?)\d?\d"
    whole = f"[0-9]{{1,{MAX_DIGITS}}}"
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
    mantissa = a.cat(patterns.whole("[1-9]"), a.optional(fraction))
    options = []
    for sign in (1, -1):
        least, most = [None if b is None else sign * b.value for b in limits][::sign]
        if most is not None and most <= 0:
            continue
        least = least if least is not None and least > 0 else None
        first = _MIN_EXPONENT if least is None else max(_MIN_EXPONENT, _decade(least) + 1)
        last = _MAX_EXPONENT if most is None else min(_MAX_EXPONENT, _decade(most) - 1)
        ways = [a.cat(mantissa, _powers(first, last)), *_at_bounds(mantissa, least, most)]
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


@lru_cache(maxsize=64)
def _divisible(modulus: int, places: int, whole_digits: int) -> Re:
    """Unsigned texts that are whole multiples of `modulus` when scaled by 10 ** places."""
    zeros = a.repeat(a.literal("0"))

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
