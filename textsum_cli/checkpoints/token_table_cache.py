"""The cache entry with a pretrained vocabulary's `TokenTable`, which takes a second to compute."""

from importlib.metadata import version

import numpy as np

from textsum_cli.checkpoints.array_cache import CacheEntry, get_size_limit, hash_source_code
from textsum_cli.checkpoints.array_file import ArrayGroup
from textsum_cli.data.vocab import Vocabulary
from textsum_cli.data.vocab.token_table import TokenTable

MIN_TOKEN_COUNT = 10_000
_SOURCE_HASH = hash_source_code("data/vocab/*.py", "sentences/*.py", "text.py")
_LIBRARIES = "regex", "sentencex", "tokenizers"


def load_token_table(vocab: Vocabulary) -> TokenTable:
    # Another kind can restore case, with a table that its fingerprint does not cover.
    if vocab.kind != "pretrained" or len(vocab) < MIN_TOKEN_COUNT or not get_size_limit():
        return TokenTable.from_vocab(vocab)
    library_versions = str(list(map(version, _LIBRARIES))).encode()
    description = f"token table {vocab.fingerprint} {vocab.chat_config}"
    entry = CacheEntry(description, _SOURCE_HASH + library_versions)
    if groups := entry.load_groups():
        word_counts, flags, full_stop_ids, control_ids = groups["table"].arrays.values()
        return TokenTable(word_counts, flags, full_stop_ids.tolist(), control_ids.tolist())
    table = TokenTable.from_vocab(vocab)
    arrays = {name: np.asarray(value) for name, value in table._asdict().items()}
    entry.save_groups({"table": ArrayGroup("TokenTable", arrays)}, "the token table")
    return table
