"""The numbers and dates of a text, with their units and their precision."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from textsum_cli.metrics.numerals import (
    SCALES,
    compile_numeral_pattern,
    enumerate_words,
    join_alternatives,
    parse_digits,
    parse_numeral,
    parse_table,
    uses_decimal_point,
)
from textsum_cli.metrics.tokens import Span

_CURRENCIES = parse_table("""
    $/us$/usd/dollar/dollars/dlr/dlrs/美元 €/eur/euro/euros/欧元/歐元 ₹/rupee/rupees/卢比
    £/gbp/pound/pounds/stg/lb/lbs/英镑/英鎊/磅 ¥/rmb/yuan/yen/元/日元/人民币
""")
_UNITS = _CURRENCIES | parse_table("""
    %/percent/per_cent/pct/percentage_point/percentage_points/prozent/个百分点/процентов/процента
    cent/cents/cts/美分 km/kilometer/kilometers/kilometre/kilometres/kph/公里/千米
    mile/miles/mph/英里 meter/meters/metre/metres/米 cm/centimeter/centimeters/厘米
    mm/millimeter/millimeters/毫米 foot/feet/ft/英尺 inch/inches/英寸 yard/yards
    kg/kilo/kilos/kilogram/kilograms/公斤/千克 gram/grams/克 mg/milligram/milligrams/毫克
    ton/tons/tonne/tonnes/吨/噸 ounce/ounces/oz liter/liters/litre/litres gallon/gallons
    acre/acres hectare/hectares/公顷 second/seconds/秒 minute/minutes/min/分钟/分鐘
    hour/hours/小时/小時/个小时 day/days/天 week/weeks/个星期 month/months/个月/個月
    year/years/年/岁/歲/周年 decade/decades am/a.m pm/p.m
""")
_MONTHS = enumerate_words(
    """january/jan february/feb march/mar april/apr may june/jun july/jul august/aug
    september/sept/sep october/oct november/nov december/dec""",
    start=1,
)
_WEEKDAYS = enumerate_words(
    "monday/一 tuesday/二 wednesday/三 thursday/四 friday/五 saturday/六 sunday/日/天", start=1
)
DATE_WORDS = frozenset(_MONTHS | _WEEKDAYS)
DATE_UNITS = frozenset({"weekday", "month of year", "day of year"})
# Words that support a number in a summary, but are too ambiguous to be checked in one.
_IMPLIED_VALUES = enumerate_words(
    "single/once both/couple/pair/twice/twin/twins/double/doubled/duo trio/triple/tripled", start=1
) | {"dozen": 12, "century": 100, "hundred": 100}
_IMPLIED_PERCENTAGES = {"half": 50, "quarter": 25, "一半": 50}
_SHORT_SCALES = {"k": 10**3, "m": 10**6, "b": 10**9}
_MAX_PREFIX_LENGTH = 24

_WORD_END = "(?![a-zа-я])"
_MONTH = join_alternatives(_MONTHS)
_DAY = r"(?:3[01]|[12]\d|0?[1-9])"
_DAY_END = rf"(?:st|nd|rd|th)?(?![\w%]|[.:]\d|,\d{{3}}\b| {join_alternatives(SCALES)})"
_HAN_NUMBER = r"(?:\d{1,2}|[一二三]?十[一二三四五六七八九]?|[一二三四五六七八九])"
_DATE = re.compile(
    rf"\b(?=[adfjmnos])(?P<month>{_MONTH})\b(?:\.? (?:the )?(?P<day>{_DAY}){_DAY_END})?"
    r"|\b(?P<weekday>(?:mon|tues|wednes|thurs|fri|satur|sun)day)s?\b"
    r"|(?=[\d一二三四五六七八九十])(?<![\d.,])(?:"
    rf"(?P<day_first>{_DAY})(?:st|nd|rd|th)? (?:of )?(?P<month_last>{_MONTH})\b(?! \d\d?\b)"
    r"|\d{4}(?P<iso>[-/]\d\d?[-/]\d\d?)(?!\d)|(?P<slashed>\d\d?/\d\d?)(?=/\d{4})"
    rf"|(?P<han_month>{_HAN_NUMBER}) ?月(?: ?(?P<han_day>{_HAN_NUMBER}) ?[日号號])?)"
    r"|(?:星期|礼拜|禮拜|(?<![\d一二两三四五六七八九十四圆])[周週])(?P<han_weekday>[一二三四五六日])"
)
_PREFIX = re.compile(
    r"(?:(?P<about>\b(?:about|around|approximately|roughly|some|estimated)|[约約~])"
    r"|(?P<above>\b(?:over|more than|at least|above|exceed\w*|tops?)|超过|超過|逾|至少|超)"
    r"|(?P<below>\b(?:nearly|almost|under|less than|fewer than|up to|close to)|近|不到|不足))?"
    r" ?(?P<unit>(?:us)?\$|[€£¥₹]|\b(?:usd|eur|gbp|rmb)|百分之)? ?$"
)
_SUFFIX = re.compile(
    r"(?::(?P<minutes>[0-5]\d)(?!\d))?"
    rf"(?:(?P<scale>[kmb]){_WORD_END}|(?P<decade>'?s{_WORD_END}|年代)|(?:st|nd|rd|th){_WORD_END})?"
    r"(?P<above>[多余餘+])?"
    rf"(?:[-\s]?(?P<unit>{join_alternatives(_UNITS)})(?!(?<=[a-zа-я])[a-zа-я])"
    r"|(?P<tenths>成(?![为為立员本果功])))?"
)
_RANGE_SEPARATOR = re.compile(r" ?(?:[-–—~至到、,/]|to|and|or|和) ?(?:us)?[$€£¥₹]?")
# Han numerals also occur in ordinary words, so one is checked only before a measure word.
_HAN_MEASURE_WORD = re.compile("[多余餘]?[个個名人位例种種家次项項条條件座所起倍届屆场場辆台只篇]")
_IMPLIED = re.compile(
    rf"\b(?:{join_alternatives(_IMPLIED_VALUES | _IMPLIED_PERCENTAGES)}"
    rf"|(?:an?|last|past|next) (?P<unit>{join_alternatives(_UNITS)}))\b|一半"
)
_VAGUE_NUMBER = re.compile(r"\b(thousand|million|billion|trillion)s?\b")
# Full-width forms become ASCII, except for the comma, which never separates thousands.
_FOLDING_TABLE = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if code != 0xFF0C}
_FOLDING_TABLE |= str.maketrans("İ￥\u00a0\u202f", "I¥  ")


class Quantity(NamedTuple):
    """One reading of a number or date. An ambiguous span has several."""

    span: Span
    value: Decimal
    unit: str | None = None
    tolerance: tuple[Decimal, Decimal] = Decimal(), Decimal()  # below and above `value`
    is_claim: bool = True  # False if it can support another quantity, but is not itself checked

    def accepts_unit(self, source: Quantity) -> bool:
        """Return whether the unit of `source` is compatible with the unit of this claim."""
        if self.unit == source.unit:
            return True
        if {self.unit, source.unit} & {"%", *DATE_UNITS}:
            return False
        # A source often omits a unit that its context implies, but rarely a small sum's currency.
        needs_currency = self.unit in _CURRENCIES and self.value < 1000
        return self.unit is None or (source.unit is None and not needs_currency)


def _find_dates(text: str, original: str) -> Iterator[Quantity]:
    """Yield the weekdays, months and days of the year in `text`. A year is an ordinary number."""
    for match in _DATE.finditer(text):
        span = match.span()
        if weekday := match["weekday"] or match["han_weekday"]:
            yield Quantity(span, Decimal(_WEEKDAYS[weekday]), "weekday")
            continue
        if numeric := match["iso"] or match["slashed"]:
            month, day = map(int, re.findall(r"\d+", numeric))
            readings = [(month, day)] if match["iso"] else [(month, day), (day, month)]
            span = match.span("iso") if match["iso"] else span
        elif match["han_month"]:
            month, day = (
                int(parse_numeral(match[k] or "0", True)) for k in ("han_month", "han_day")
            )
            readings = [(month, day)]
        else:
            name = match["month"] or match["month_last"]
            day = int(match["day"] or match["day_first"] or 0)
            if not _is_month(name, bool(day), match, original):
                continue
            readings = [(_MONTHS[name], day)]
        for month, day in readings:
            if 1 <= month <= 12 and day <= 31:
                yield Quantity(span, Decimal(month), "month of year", is_claim=not day)
                if day:
                    yield Quantity(span, Decimal(100 * month + day), "day of year")
                    yield Quantity(span, Decimal(day), is_claim=False)


def _is_month(name: str, has_day: bool, match: re.Match[str], original: str) -> bool:
    """Return False where `name` is a verb or a person, as in `may rise` and `Theresa May`."""
    if len(name) > 3 and name not in ("march", "sept"):
        return True
    if match["month_last"]:
        return original[match.start("month_last")].isupper() or name not in ("may", "march")
    if has_day or re.match(r"\.?,? \d{4}", original[match.end() : match.end() + 7]):
        return True
    prefix = match.string[max(0, match.start() - 12) : match.start()]
    prepositions = "in|of|since|until|by|from|to|and|through|for|last|next|early|late|mid|this"
    has_preposition = re.search(rf"\b(?:{prepositions})[ -]$", prefix)
    return bool(has_preposition) and original[match.start()].isupper()


def _compute_tolerance(
    value: Decimal, precision: Decimal, qualifier: str | None
) -> tuple[Decimal, Decimal]:
    """Return how far below and above `value` a number may be that rounds to it.

    `precision` is the value of the last written digit. After a qualifier such as `about`,
    trailing zeros are not significant.
    """
    rounding = min(precision / 2, value / 20)
    if not qualifier:
        return rounding, rounding
    step = Decimal(1).scaleb(int(value.normalize().as_tuple().exponent)) * Decimal("0.99")
    if qualifier == "above":
        return rounding, min(step, value / 2)
    return min(step, value / 8), rounding if qualifier == "below" else min(step, value / 8)


def _find_numbers(text: str, has_decimal_point: bool) -> Iterator[Quantity]:
    previous, previous_scale, end = None, Decimal(1), 0
    for match in compile_numeral_pattern(has_decimal_point).finditer(text):
        if (start := match.start()) < end:  # it is the minutes or the unit of the previous number
            continue
        prefix = _PREFIX.search(text, max(end, start - _MAX_PREFIX_LENGTH), start)
        suffix = _SUFFIX.match(text, match.end())
        assert prefix and suffix  # both patterns match the empty string
        value, scale, precision = parse_numeral(match[0], has_decimal_point), Decimal(1), Decimal(1)
        if match["digits"]:
            digits = parse_digits(match["digits"], has_decimal_point)
            scale = value / digits if digits else scale
            precision = scale.scaleb(int(digits.as_tuple().exponent))
        unit = "%" if prefix["unit"] == "百分之" else _UNITS.get(prefix["unit"] or suffix["unit"])
        if suffix["minutes"]:
            value, precision = value + Decimal(suffix["minutes"]) / 100, Decimal()
        elif unit == "decade" or (suffix["tenths"] and match["han"]):
            value, unit = value * 10, "year" if unit else "%"
        qualifier = next((name for name in ("about", "above", "below") if prefix[name]), None)
        if suffix["above"] or "多" in match[0] or "余" in match[0]:
            qualifier = "above"
        tolerance = _compute_tolerance(value, precision, qualifier)
        if suffix["decade"] and value % 10 == 0:
            tolerance = Decimal(), Decimal(9)
        span = prefix.start("unit") if prefix["unit"] else start, suffix.end()
        is_range_end = previous and _RANGE_SEPARATOR.fullmatch(text, end, start)
        if previous and is_range_end and previous.unit in _CURRENCIES:
            unit = unit or previous.unit
        quantity = Quantity(span, value, unit, tolerance, _is_claim(match, value, unit))
        if match["digits"] and (short_scale := _SHORT_SCALES.get(suffix["scale"])):
            if not prefix["unit"]:  # `5m` may also be five meters
                yield quantity
            scale, value = Decimal(short_scale), value * short_scale
            tolerance = _compute_tolerance(value, precision * scale, qualifier)
            quantity = quantity._replace(value=value, tolerance=tolerance)
        yield quantity
        if suffix["decade"] and 10 <= value < 100:  # `the 70s` may be the 1970s
            yield quantity._replace(value=value + 1900)
        if previous and is_range_end:  # in `4 to 5 million tons`, 4 has the scale and the unit too
            previous = previous._replace(unit=previous.unit or unit)
            yield previous
            if previous_scale == 1 != scale:
                yield previous._replace(value=previous.value * scale)
        previous, previous_scale, end = quantity, scale, span[1]


def _is_claim(match: re.Match[str], value: Decimal, unit: str | None) -> bool:
    """Return False for a numeral that is usually an ordinary word, as in `no one` and `十分`."""
    if match["words"]:
        return unit is not None or match[0] not in ("zero", "one", "first", "second")
    if match["han"]:
        has_measure = unit is not None or _HAN_MEASURE_WORD.match(match.string, match.end())
        is_scaled = re.fullmatch("[^千万萬].*[万萬亿億]", match[0])
        return value > 1 and bool(is_scaled or (has_measure and match[0][0] not in "百千万萬"))
    return True


def _find_implied_numbers(text: str) -> Iterator[Quantity]:
    for match in _IMPLIED.finditer(text):
        unit = _UNITS.get(match["unit"])
        if match[0] in _IMPLIED_PERCENTAGES:
            value, unit = _IMPLIED_PERCENTAGES[match[0]], "%"
        else:
            value, unit = (
                (10, "year") if unit == "decade" else (_IMPLIED_VALUES.get(match[0], 1), unit)
            )
        yield Quantity(match.span(), Decimal(value), unit, is_claim=False)


def find_quantities(text: str, language: str) -> list[Quantity]:
    """Return all readings of the numbers and dates in `text`."""
    folded = (text if text.isascii() else text.translate(_FOLDING_TABLE)).lower()
    dates = list(_find_dates(folded, text))
    date_offsets = {offset for date in dates for offset in range(*date.span)}
    numbers = _find_numbers(folded, uses_decimal_point(language))
    quantities = dates + [number for number in numbers if number.span[0] not in date_offsets]
    number_offsets = {offset for quantity in quantities for offset in range(*quantity.span)}
    for match in _VAGUE_NUMBER.finditer(folded):  # `millions` is below a billion
        if match.start() not in number_offsets:
            value = Decimal(SCALES[match[1]])
            quantities.append(Quantity(match.span(), value, None, (Decimal(), value * 998)))
    return quantities + list(_find_implied_numbers(folded))
