"""The grammar and the values of numerals, in digits, in English words and in Chinese."""

import re
from collections.abc import Iterable
from decimal import Decimal
from functools import cache


def enumerate_words(text: str, start: int, step: int = 1) -> dict[str, int]:
    """Map the words of `text` to consecutive values. A slash separates synonyms."""
    groups = enumerate(text.split())
    return {word: start + index * step for index, group in groups for word in group.split("/")}


def parse_table(text: str) -> dict[str, str]:
    """Map each word of `text` to the first word of its group. A slash separates synonyms."""
    groups = [group.replace("_", " ").split("/") for group in text.split()]
    return {word: group[0] for group in groups for word in group}


def join_alternatives(words: Iterable[str]) -> str:
    """Return a pattern that matches the longest of `words`."""
    return f"(?:{'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})"


_ONES = enumerate_words(
    """zero one/first two/second three/third four/fourth five/fifth six/sixth seven/seventh
    eight/eighth nine/ninth""",
    start=0,
)
_TEENS = enumerate_words(
    """ten/tenth eleven/eleventh twelve/twelfth thirteen/thirteenth fourteen/fourteenth
    fifteen/fifteenth sixteen/sixteenth seventeen/seventeenth eighteen/eighteenth
    nineteen/nineteenth""",
    start=10,
)
_TENS = enumerate_words(
    """twenty/twentieth thirty/thirtieth forty/fortieth fifty/fiftieth sixty/sixtieth
    seventy/seventieth eighty/eightieth ninety/ninetieth""",
    start=20,
    step=10,
)
_HAN_DIGITS = enumerate_words("零/〇 一 二/两/兩 三 四 五 六 七 八 九", start=0)
_HAN_SCALES = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
SCALES = {
    word: value
    for value, words in {
        12: "dozen",
        100: "hundred",
        1000: "thousand tausend тыс тысяч тысячи",
        10**5: "lakh",
        10**6: "million mln mn millionen mio millón millones milioni млн миллиона миллионов",
        10**7: "crore",
        10**9: "billion bln bn milliard milliards milliarde milliarden mrd млрд миллиардов",
        10**12: "trillion trn tn",
    }.items()
    for word in words.split()
}
_ADDENDS = _ONES | _TEENS | _TENS | _HAN_DIGITS
_MULTIPLIERS = SCALES | _HAN_SCALES
# These languages write 4.5 and 1,200. The others write 4,5 and 1.200 or 1 200.
_DECIMAL_POINT_LANGUAGES = frozenset({"en", "zh", "ja", "ko", "th", "hi", "he", "ar"})
_WORD_END = r"(?![a-zà-ÿа-я])"
_HAN_DIGIT = f"[{''.join(_HAN_DIGITS)}]"
_POSITIONAL_HAN = re.compile(f"^{_HAN_DIGIT}{{2,}}$|点{_HAN_DIGIT}+")  # 二〇一五, and decimals
_TOKEN = re.compile(r"\d(?:[\d.,]|\s(?=\d))*|\.\d+|[a-zà-ÿа-я]+|\S")


def uses_decimal_point(language: str) -> bool:
    return language in _DECIMAL_POINT_LANGUAGES


@cache
def compile_numeral_pattern(has_decimal_point: bool) -> re.Pattern[str]:
    """Return the pattern of one numeral with its scale, for lowercase text."""
    if has_decimal_point:
        digits = r"(?:\d{1,3}(?:,\d{3}){1,6}(?!\d)|\d{1,20})(?:\.\d{1,20})?"
        digits += r"|(?<![^\s$(<=>])\.\d{1,20}"
    else:
        digits = r"(?:\d{1,3}(?:[. ]\d{3}){1,6}(?!\d)|\d{1,20})(?:[,.]\d{1,20})?"
    ones, teens, tens, scale = (
        join_alternatives(words) + _WORD_END for words in (_ONES, _TEENS, _TENS, SCALES)
    )
    below_100 = f"(?:{tens}(?:[- ]{ones})?|{teens}|{ones})"
    below_1000 = f"{below_100}(?: hundred(?: (?:and )?{below_100}(?! hundred))?)?"
    # In 千克 (kilogram) and 百分点 (percentage point), the scale belongs to the unit.
    han_scale = "(?:[万萬亿億]|千(?![克米瓦卡帕伏])|百(?!分))"
    words = (
        rf"(?:{below_1000}(?:[- ]and[- ]a[- ]half)?|(?:half )?a(?= {scale}))"
        rf"(?:[- ]{scale}(?: {below_1000}(?!-)| and {below_100}(?! {scale}))?){{0,4}}"
    )
    return re.compile(
        rf"(?P<digits>{digits})(?:[- ]and[- ]a[- ]half)?"
        rf"(?:(?:[-\s]?{scale}){{1,2}}|\s?[多余餘]?{han_scale}{{1,3}}(?:\d{{1,4}}{han_scale}{{1,2}})?)?"
        rf"|\b(?=[aefhnostz])(?P<words>{words})"
        rf"|(?P<han>(?:{_HAN_DIGIT}|十)(?:{_HAN_DIGIT}|十|[多余餘]?{han_scale}){{0,20}}"
        rf"(?:点{_HAN_DIGIT}{{1,9}}{han_scale}*)?|{han_scale}{{1,2}})"
    )


def parse_digits(digits: str, has_decimal_point: bool) -> Decimal:
    if has_decimal_point:
        return Decimal(digits.replace(",", ""))
    return Decimal(re.sub(r"\s|\.(?=\d{3}(?!\d))", "", digits).replace(",", "."))


def parse_numeral(numeral: str, has_decimal_point: bool) -> Decimal:
    """Return the value of a match of `compile_numeral_pattern`."""
    numeral = _POSITIONAL_HAN.sub(
        lambda match: "".join(str(_HAN_DIGITS.get(digit, ".")) for digit in match[0]), numeral
    )
    terms: list[Decimal] = []
    for token in _TOKEN.findall(numeral):
        if multiplier := _MULTIPLIERS.get(token):
            # A multiplier applies to all smaller terms before it, as in `two hundred five million`.
            factor = terms.pop() if terms else Decimal(1)
            while terms and terms[-1] < multiplier:
                factor += terms.pop()
            terms.append(factor * multiplier)
        elif token[-1].isdecimal():
            terms.append(parse_digits(token, has_decimal_point))
        elif token == "half":
            terms.append(Decimal("0.5"))
        elif token in _ADDENDS:
            terms.append(Decimal(_ADDENDS[token]))
    return terms[0] if len(terms) == 1 else sum(terms, Decimal())
