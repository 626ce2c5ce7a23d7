"""Matching a summary to its source, and the numbers, dates and names that the source lacks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from textsum_cli.metrics.evidence import SourceIndex


def list_unsupported(summary, source, language=None):
    spans = SourceIndex(source, language).find_unsupported_spans(summary)
    return [summary[start:end] for start, end in spans]


@pytest.mark.parametrize(
    ("summary", "source", "expected"),
    [
        ("It cost 1,200.50 in 2019.", "In 2018 it cost $1200.5.", ["2019"]),
        ("About 12 left", "About 120 left, or 1.12", ["12"]),
        ("It cost $5.4 billion.", "It cost $4.5 million.", ["$5.4 billion"]),
        ("It cost $4.5 billion.", "It cost $4.5 million.", ["$4.5 billion"]),
        ("It cost €4.5 million.", "It cost $4.5 million.", ["€4.5 million"]),
        ("It cost $4.5 million, or $4.5m.", "It cost 4,500,000 dollars.", []),
        ("It cost $4.5 million.", "It cost $4,487,000.", []),
        ("It cost millions, not billions.", "It cost $4,487,000.", ["billions"]),
        ("A billion-dollar deal.", "A million-dollar deal.", ["A billion-dollar"]),
        ("It cost $4 million.", "It cost $4 to 5 million.", []),
        ("It cost 1.5 million.", "It cost one and a half million.", []),
        ("They sold 225,000.", "They sold two hundred and twenty-five thousand.", []),
        ("Five died, and 21 fled.", "5 died and twenty-one fled", []),
        ("Six died.", "5 died", ["Six"]),
        ("No one came first.", "Nobody won.", []),
        ("Two men left after 10 years.", "Both men left after a decade.", []),
        ("Sales rose 5%.", "Sales rose five per cent.", []),
        ("Sales rose 5%.", "Sales rose in 5 shops.", ["5%"]),
        ("It starts at 3:16 p.m. here.", "It starts at 3:16 a.m. here.", ["3:16 p.m"]),
        ("It starts at 3:16 AM here.", "It starts at 3:16 a.m. here.", []),
        ("He ran 5 miles.", "He ran 5 km.", ["5 miles"]),
        ("More than 160 died.", "166 died.", []),
        ("More than 170 died.", "166 died.", ["170"]),
        ("Nearly 170 died.", "166 died.", []),
        ("It opened in the 1990s.", "It opened in 1994.", []),
        ("It starts at 5:30.", "It starts at 5:45, with 30 guests.", ["5:30"]),
        ("1. Sales rose.\n2. Costs fell.", "Sales rose and costs fell.", []),
        (
            "The fire killed four people in the town.",
            "The fire killed three people in the town. It took an hour for four engines to come.",
            ["four"],
        ),
        ("It opened on 5 March 2015.", "It opened on Mar. 5, 2015.", []),
        ("It opened on March 5, 2015.", "Opened: 2015-03-05.", []),
        ("It opened on March 6.", "It opened on March 5, with 6 shops.", ["March 6"]),
        ("It opened in May.", "It may have opened in March.", ["May"]),
        ("It opened on Friday.", "It opened on Monday.", ["Friday"]),
        ("基于BERT的３种方法和5个实验", "本文用GPT比较3种方法", ["BERT", "5"]),
        ("投资450万元", "项目总投资4,500,000元", []),
        ("投资四百五十万元", "项目总投资450万元", []),
        ("投资450亿元", "项目总投资450万元", ["450亿元"]),
        ("投资1.2亿美元", "项目总投资1亿2000万元", ["1.2亿美元"]),
        ("增长百分之三点五，三成来自出口", "产量增长3.5%，其中30％来自出口", []),
        ("一种十分有效的三维方法", "本文提出有效的立体方法", []),
        ("共有五名患者", "本文共有6名患者", ["五"]),
        ("二〇一五年三月五日开工", "工程于2015年3月5日开工", []),
        ("3月6日开工", "工程于3月5日开工，共6个标段", ["3月6日"]),
        ("Es kostet 4,5 Millionen Euro.", "Das ist teuer: es kostet 4.500.000 Euro.", []),
    ],
)
def test_numbers_and_dates_are_compared_by_value_and_unit(summary, source, expected):
    assert list_unsupported(summary, source) == expected


@pytest.mark.parametrize(
    ("summary", "source", "expected"),
    [
        ("Later he met his friend John Smith in Paris.", "he met Jones in PARIS", ["John Smith"]),
        ("Obama spoke. Crowds cheered.", "the president spoke", ["Obama"]),
        ("Towards Better Parsing with BERT", "we parse with GloVe", ["BERT"]),
        ("A Simple Method using Large Knowledge Bases", "our way", []),
        ("British police came.", "The police came.", ["British"]),
        ("We spoke with Ann and Lee.", "Joanne and Annie met 李Lee's", ["Ann"]),
        ("police arrest UNK in UNK-based raid", "police arrest suspect", []),
        ("Talks with <UNK> , [UNK] -LRB- and UNKEL -RRB-", "talks end", ["UNKEL"]),
        ("OBAMA RAISES QUARTERLY PAYOUT", "the dividend rose", ["OBAMA"]),
        ("The US agreed.", "The United States agreed.", []),
        ("The United States agreed with Americans.", "The U.S. agreed.", []),
        ("The US agreed.", "They told us so.", ["US"]),
        ("The FBI came.", "The Federal Bureau of Investigation came.", []),
        ("He sued the World Health Organization today.", "He sued the WHO.", []),
        ("He met Peña's aide.", "He met an aide of Pena.", []),
        ("Some Canadians met a French and a Chinese team.", "Canada, France and China met.", []),
        ("He flew to Italy and Iraq.", "The Italian and Iraqi trips.", []),
        ("He flew to Austria and Iran.", "He flew to Australia and Iraq.", ["Austria", "Iran"]),
        ("Der Vertrag mit Zelenko gilt.", "Das Abkommen mit Meier ist gültig.", ["Zelenko"]),
        ("Он встретил Путина.", "Путин и он встретились в среду.", []),
        ("李建国在上海发表讲话", "王小明在北京发表了讲话", ["李建国", "上海"]),
        ("基于小波的智能化方法", "本文用小波实现智能方法", []),
        ("北京市和中国的研究", "本文研究北京以及我国的情况", []),
    ],
)
def test_names_are_compared_in_all_their_forms(summary, source, expected):
    assert list_unsupported(summary, source) == expected


@pytest.mark.parametrize(
    ("source", "summary", "expected"),
    [
        (
            "The mayor opened a bridge.  Rain fell all day.\n\n"
            "The bridge cost $4.5 million to build.",
            "Rain fell. The mayor opened a bridge that cost $5 billion to build.\nCats purr.",
            [
                ("Rain fell.", ["Rain fell all day."], []),
                (
                    "The mayor opened a bridge that cost $5 billion to build.",
                    ["The mayor opened a bridge.", "The bridge cost $4.5 million to build."],
                    ["$5 billion"],
                ),
                ("Cats purr.", [], []),
            ],
        ),
        ("今天下雨。大桥正式通车。", "大桥通车。", [("大桥通车。", ["大桥正式通车。"], [])]),
        ("", "It is 5.", [("It is 5.", [], ["5"])]),
        ("A source.", " ", []),
    ],
)
def test_each_summary_sentence_is_matched_to_its_source_sentences(source, summary, expected):
    actual = [
        (text, [source[start:end] for start, end in spans], entities)
        for text, spans, entities in SourceIndex(source).collect_evidence(summary)
    ]
    assert actual == expected


def test_the_evidence_is_found_among_thousands_of_similar_sentences():
    sentences = [f"The plant in zone {index} made {index % 7} tons." for index in range(3000)]
    index = SourceIndex(source := " ".join(sentences))
    ((_, spans, entities),) = index.collect_evidence(sentences[2900])
    assert ([source[start:end] for start, end in spans], entities) == ([sentences[2900]], [])


FRAGMENT_TEXT = """
0 7 12 1,200 4.5 .5 2015 ５ ٣ ² 5:30 3/5/2015 one twenty half a and to million hundred dozen m s % $
about over May march Friday year decade 一 两 十 百 万 亿 点 多 月 日 成 百分之 北京 İ ß U.S. Obama
- , .
"""


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(FRAGMENT_TEXT.split()), st.sampled_from([" ", " ", ""]))),
    st.sampled_from([None, "de", "zh", "xx"]),
)
def test_a_source_supports_itself(fragments, language):
    text = "".join(map("".join, fragments))
    assert list_unsupported(text, text, language) == []
