"""Duplicate and near-duplicate sources across splits."""

import gzip
import random
import unicodedata

from helpers import parse_jsonl, write_pairs

from textsum_cli.data.normalization import normalize_texts
from textsum_cli.data.overlap import SourceDigests, count_overlap
from textsum_cli.data.shards import PreprocessedDataset


def generate_source(seed):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(120))


def test_preprocess_counts_every_kind_of_overlap(textsum, tmp_path):
    sources = [generate_source(seed) for seed in range(12)]
    sources_by_split = {
        "train": sources[:8],
        "valid": [sources[0].upper(), sources[8], sources[9], sources[1].replace(" ", ", ")],
        "test": [
            f"LONDON (Reuters) - {sources[2]}",
            f"{sources[3]} Read more.",
            f"{sources[4][:300]} corrected {sources[4][306:]}",
            sources[8],
            f"UPDATE 1: {sources[9]}",
            sources[10],
            sources[5][:120] + sources[11],
        ],
    }
    for split, split_sources in sources_by_split.items():
        write_pairs(tmp_path / f"raw/{split}.jsonl", [(source, "a") for source in split_sources])
    stderr = textsum("preprocess", "raw", "--vocab-kind", "char").stderr
    assert [
        (report.train_overlap_count, report.train_near_duplicate_count, report.valid_overlap_count)
        for report in PreprocessedDataset(tmp_path / "bin").manifest.splits.values()
    ] == [(0, 0, 0), (1, 1, 0), (0, 3, 2)]
    assert "3 of the 7 test sources have a near-duplicate in train" in stderr
    assert "2 of the 7 test sources have a duplicate or near-duplicate in valid" in stderr


def test_a_shared_prompt_does_not_make_sources_near_duplicates(corpora_directory):
    with gzip.open(corpora_directory / "csl/valid.jsonl.gz", "rt") as file:
        sources = [
            f"请为下面的论文摘要写一个标题：{row['source']}" for row in parse_jsonl(file.read())
        ]
    edited_sources = [source[:40] + source[42:] for source in sources[:100]]
    digests = {
        "train": SourceDigests.from_sources(sources[:500]),
        "valid": SourceDigests.from_sources(sources[500:]),
        "test": SourceDigests.from_sources(edited_sources),
    }
    assert count_overlap("valid", digests).train_near_duplicate_count == 0
    assert count_overlap("test", digests).train_near_duplicate_count >= 99


def test_short_sources_are_compared_independently_of_their_neighbors():
    train = SourceDigests.from_sources(["a", "some longer text", "b"])
    test = SourceDigests.from_sources(["B!", "c", "A."])
    assert test.find_near_duplicates(train).tolist() == [True, False, True]


def test_batch_normalization_equals_that_of_each_text():
    texts = [
        "",
        "Plain",
        "摘要，ＢＥＲＴ①。",
        "ÉΣ\0",
        "e\u0301",
        "Straße ﬁ℃",
        "ｶﾞ",
        "ㄱㅏ",
        "\uffff𠀀",
    ]
    expected = [unicodedata.normalize("NFKC", text).casefold() for text in texts]
    assert normalize_texts(texts) == expected
    assert normalize_texts(texts[:2]) == expected[:2]


def test_the_minhash_kernel_equals_the_reference_implementation():
    sources = ["a", "。", "本文提出了一种方法", "Zürich, 𠀀 and more", generate_source(0)]
    assert SourceDigests.from_sources(sources, True) == SourceDigests.from_sources(sources)
