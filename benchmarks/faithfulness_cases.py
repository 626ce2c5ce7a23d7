"""Seeded edits of true sentences: planted errors, and paraphrases that keep them true.

The patterns and word lists here are independent of those in textsum_cli/metrics.
"""

import calendar
import random
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

NUMBER_WORD_TEXT = "zero one two three four five six seven eight nine ten eleven twelve"
NUMBER_WORDS = NUMBER_WORD_TEXT.split()
MONTHS, WEEKDAYS = list(calendar.month_name)[1:], list(calendar.day_name)
SCALES = ["thousand", "million", "billion", "trillion"]
HAN_DIGITS = "零一二三四五六七八九"
MONTH, YEAR = "|".join(MONTHS), r"(?<![\d,.])(?:19|20)\d\d(?![\d,]\d|\d)"
NUMBER = rf"(?<![\d,.A-Za-z])(?!{YEAR})\d+(?:,\d\d\d)*(?:\.\d+)?"
CAPITALIZED_WORDS = r"[A-Z][A-Za-z]+(?: [A-Z][A-Za-z]+)*"
HAN_PLACE_TEXT = """
北京 上海 天津 重庆 河北 山西 辽宁 吉林 黑龙江 江苏 浙江 安徽 福建 江西 山东 河南 湖北 湖南
广东 海南 四川 贵州 云南 陕西 甘肃 青海 内蒙古 广西 西藏 宁夏 新疆 广州 深圳 南京 杭州 武汉
成都 西安 长沙 郑州 青岛 大连 厦门 昆明 兰州 洛阳 保定 徐州 遵义 绵阳 美国 英国 法国 德国
日本 韩国 印度 巴西 俄罗斯 加拿大 意大利 越南 长江 黄河 太湖 洞庭湖 秦岭 祁连山
"""
HAN_ORGANIZATION_TEXT = """
清华大学 复旦大学 中山大学 南开大学 中国科学院 世界银行 联合国 国务院 华为 腾讯 阿里巴巴 微软
新华社 卫生部 协和医院 中国石油 海尔集团 宝钢
"""
HAN_PERSON_TEXT = """
鲁迅 孔子 胡适 钱学森 袁隆平 屠呦呦 钟南山 费孝通 华罗庚 梁启超 马克思 爱因斯坦 牛顿 达尔文
凯恩斯 康德 奥巴马 普京 默克尔 图灵
"""
# The names above are planted in the valid split, and these in the test split.
HELD_OUT_PLACE_TEXT = """
沈阳 哈尔滨 济南 合肥 福州 南昌 贵阳 太原 拉萨 乌鲁木齐 宁波 无锡 温州 烟台 唐山 包头 宜昌
桂林 珠海 汕头 咸阳 大同 香港 澳门 台北 泰国 埃及 墨西哥 阿根廷 西班牙 伊朗 瑞典 伦敦 巴黎
纽约 东京 珠江 淮河 泰山 鄱阳湖
"""
HELD_OUT_ORGANIZATION_TEXT = """
浙江大学 同济大学 哈佛大学 中国工程院 人民日报 教育部 财政部 欧盟 世界卫生组织 中国银行 国家电网
中国移动 百度 谷歌 联想集团 比亚迪 丰田 波音公司 路透社 红十字会
"""
HELD_OUT_PERSON_TEXT = """
孙中山 老舍 巴金 莫言 杨振宁 陈景润 竺可桢 蔡元培 司马迁 诸葛亮 苏轼 姚明 任正非 黑格尔 弗洛伊德
莎士比亚 居里夫人 特朗普 马斯克 丘吉尔
"""
HAN_PLACES = HAN_PLACE_TEXT.split()
HAN_SURNAMES = "王李张刘陈杨黄赵吴周徐孙马朱胡郭何高林罗郑梁谢宋唐许韩冯邓曹彭曾肖田董袁潘蒋蔡余"
HAN_GIVEN_CHARACTERS = (
    "伟芳娜敏静丽强磊军洋勇艳杰娟涛明超秀霞平刚桂英华建国志文玉兰晓东海波宇欣浩婷"
)
COUNTRY_TEXT = """
Russia/Russian China/Chinese France/French Germany/German Iran/Iranian Iraq/Iraqi Israel/Israeli
Syria/Syrian Britain/British Italy/Italian Spain/Spanish Japan/Japanese Mexico/Mexican India/Indian
Egypt/Egyptian Canada/Canadian Australia/Australian Nigeria/Nigerian Ukraine/Ukrainian Cuba/Cuban
Turkey/Turkish Brazil/Brazilian Pakistan/Pakistani Yemen/Yemeni Africa/African Texas/Texan
"""
COUNTRY_FORMS = dict(pair.split("/") for pair in COUNTRY_TEXT.split())
COUNTRY_FORMS |= {demonym: country for country, demonym in COUNTRY_FORMS.items()}
ABBREVIATIONS = {
    "United States": "US",
    "U.S.": "United States",
    "United Nations": "UN",
    "U.N.": "United Nations",
    "United Kingdom": "UK",
    "UK": "United Kingdom",
    "European Union": "EU",
    "FBI": "Federal Bureau of Investigation",
    "Los Angeles": "L.A.",
}

type Rule = tuple[str, Callable[[str], str]]  # a pattern, and the replacement of its match


class Case(NamedTuple):
    text: str
    span: tuple[int, int]  # of the edit in `text`


def apply_rule(sentence: str, rules: Sequence[Rule], rng: random.Random) -> Case | None:
    """Replace one random match of `rules` in `sentence`. Return None if there is none."""
    matches = [(m, replace) for pattern, replace in rules for m in re.finditer(pattern, sentence)]
    if not matches:
        return None
    match, replace = rng.choice(matches)
    start, new = match.start(), replace(match[0])
    return Case(sentence[:start] + new + sentence[match.end() :], (start, start + len(new)))


def list_english_names(source: str) -> list[str]:
    """Return the capitalized word sequences that follow a lowercase word, except dates."""
    names = re.findall(rf"(?<=[a-z] ){CAPITALIZED_WORDS}", source)
    return sorted({name for name in names if not {*name.split()} & {*MONTHS, *WEEKDAYS}})


def list_chinese_names(split: str, rng: random.Random) -> Iterator[list[str]]:
    """Yield places, organizations, known people and random people. The splits share none."""
    texts = HAN_PLACE_TEXT, HAN_ORGANIZATION_TEXT, HAN_PERSON_TEXT
    if split == "test":
        texts = HELD_OUT_PLACE_TEXT, HELD_OUT_ORGANIZATION_TEXT, HELD_OUT_PERSON_TEXT
    yield from map(str.split, texts)
    yield [
        rng.choice(HAN_SURNAMES[split == "test" :: 2])
        + "".join(rng.sample(HAN_GIVEN_CHARACTERS, rng.randint(1, 2)))
        for _ in range(500)
    ]


def create_error_rules(
    source: str, is_chinese: bool, name_pools: Sequence[Sequence[str]], rng: random.Random
) -> dict[str, list[Rule]]:
    """Return the rules for each kind of error. A new number may occur elsewhere in `source`."""

    def choose_other(values: Sequence[str]) -> Callable[[str], str]:
        return lambda old: rng.choice([value for value in values if value != old])

    def change_digit(old: str) -> str:
        index = rng.choice([i for i, character in enumerate(old) if character.isdigit()])
        digit = choose_other("0123456789"[index == 0 :])(old[index])
        return old[:index] + digit + old[index + 1 :]

    def choose_absent_name(_: str) -> str:
        while True:
            name = rng.choice(rng.choice(name_pools))
            if not any(word in source.lower() for word in name.lower().split()):
                return name

    days, months = (list(map(str, range(1, count + 1))) for count in (28, 12))
    year_rule: Rule = YEAR, lambda old: str(int(old) + rng.choice([-10, -3, -2, -1, 1, 2, 3, 10]))
    if is_chinese:
        verbs = ["认为,", "指出,", "的研究表明,", "报道,"]
        return {
            "number": [
                (rf"{NUMBER}(?![\d月日])", change_digit),
                ("(?<![十第])[两三四五六七八九](?=[个种例名项])", choose_other("两三四五六七八九")),
            ],
            "scale": [
                (r"(?<=\d)[万亿]", choose_other("万亿")),
                (r"(?<![\d.])\d+(?=[例名个人份株])", lambda old: old + "万"),
            ],
            "date": [
                year_rule,
                (r"\d+(?=月)", choose_other(months)),
                (r"(?<=月)\d+(?=日)", choose_other(days)),
            ],
            "name": [
                ("|".join(HAN_PLACES), choose_absent_name),
                ("^", lambda old: choose_absent_name(old) + rng.choice(verbs)),
            ],
        }
    names = "|".join(sorted(list_english_names(source), key=len, reverse=True)) or "(?!)"
    return {
        "number": [
            (NUMBER, change_digit),
            (rf"\b(?:{'|'.join(NUMBER_WORDS[2:])})\b", choose_other(NUMBER_WORDS[2:])),
        ],
        "scale": [
            (rf"\b(?:{'|'.join(SCALES)})\b", choose_other(SCALES)),
            (r"(?<=\d),000\b", choose_other([" million", ",000,000", "0,000"])),
        ],
        "date": [
            year_rule,
            (rf"\b(?:{MONTH})\b", choose_other(MONTHS)),
            ("|".join(WEEKDAYS), choose_other(WEEKDAYS)),
        ],
        "name": [(rf"\b(?:{names})\b", choose_absent_name)],
    }


def spell_han_number(digits: str) -> str:
    """Return an integer below 100 in Han numerals."""
    tens, ones = divmod(int(digits), 10)
    return HAN_DIGITS[tens] * (tens > 1) + "十" * (tens > 0) + HAN_DIGITS[ones] * (ones > 0)


def expand_scale(text: str) -> str:
    digits, scale = text.split()
    return f"{int(Decimal(digits) * 1000 ** (SCALES.index(scale) + 1)):,}"


ENGLISH_PARAPHRASES: list[Rule] = [
    (
        rf"(?<![\w-])(?<!a )(?:{'|'.join(NUMBER_WORDS[2:])})\b",
        lambda old: str(NUMBER_WORDS.index(old)),
    ),
    (r"(?<= )(?:[2-9]|1[0-2])(?= [a-z])", lambda old: NUMBER_WORDS[int(old)]),
    (r"(?<=\d)%", lambda _: " percent"),
    (rf"{NUMBER} (?:million|billion)", expand_scale),
    (r"(?<![\d,])\d{1,3},000\b(?!,)", lambda old: old.replace(",000", " thousand")),
    (rf"\$(?>{NUMBER}(?: [a-z]+illion)?)(?!\w)", lambda old: old[1:] + " dollars"),
    (rf"(?:{MONTH}) \d\d?\b", lambda old: " ".join(old.split()[::-1])),
    (r"(?:January|February|August|October|December)(?= \d)", lambda old: old[:3] + "."),
    (rf"\b(?:{'|'.join(COUNTRY_FORMS)})\b", COUNTRY_FORMS.__getitem__),
    (rf"\b(?:{'|'.join(map(re.escape, ABBREVIATIONS))})(?!\w)", ABBREVIATIONS.__getitem__),
    (r"(?<=[a-z] )[A-Z][a-z]+(?= said)", lambda old: old + "'s statement"),
]
CHINESE_PARAPHRASES: list[Rule] = [
    (r"(?<![\d.A-Za-z])[1-9]\d?(?=[个种例名项天周月次])", spell_han_number),
    ("(?<![十一二两三])[三四五六七八九](?=[个种例名项])", lambda old: str(HAN_DIGITS.index(old))),
    (r"(?<![\d.．])[1-9]\d?[%％]", lambda old: "百分之" + spell_han_number(old[:-1])),
    (rf"{YEAR}(?=年)", lambda old: "".join(HAN_DIGITS[int(digit)] for digit in old)),
    (rf"{NUMBER}万", lambda old: str(int(Decimal(old[:-1].replace(",", "")) * 10_000))),
    ("我国", lambda _: "中国"),
    ("(?:北京|上海|天津|重庆|广州|南京|武汉)(?![市大])", lambda old: old + "市"),
    (rf"(?:{'|'.join(HAN_PLACES)})[省市]", lambda old: old[:-1]),
]
