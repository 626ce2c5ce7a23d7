"""The task that summarizes one document: as a whole, by parts, or under each heading."""

import math
from collections.abc import Sequence

from textsum_cli.data.readers.fields import Record
from textsum_cli.decoding.chunking import pack_chunks, split_into_chunks
from textsum_cli.decoding.generation_config import GenerationConfig
from textsum_cli.decoding.lengths import replace_length
from textsum_cli.decoding.requests import RequestCodec
from textsum_cli.decoding.sections import (
    CHUNK_LEVEL,
    Part,
    Share,
    allocate_shares,
    create_copied_result,
    get_min_share,
    join_results,
    join_sections,
    list_sections,
    remove_headings,
    split_into_parts,
)
from textsum_cli.decoding.tasks import Generation, Task, gather_tasks
from textsum_cli.results import Result
from textsum_cli.sentences import close_sentence, drop_incomplete_sentence, fit_sentences
from textsum_cli.text import count_words

MAX_CHUNK_TOKENS = 4096  # attention takes time quadratic in the length of a chunk
MAX_CHUNK_SUMMARY_WORDS = 150  # an encoder-decoder is not trained to write more for one source
PROMPT_MARGIN = 8  # tokens by which the length in the default instruction may extend it
REDUCTION_FACTOR = 3  # the summaries of chunks are this many times as long as their own summary


def summarize_document(
    record: Record, config: GenerationConfig, codec: RequestCodec
) -> Task[Result]:
    if not config.settings.sections or not record.source.strip():
        return (yield from _DocumentTask(record, config, codec).summarize())
    sections = list_sections(record)
    results = yield from gather_tasks(
        _DocumentTask(record._replace(source=body, sections=()), config, codec).summarize_section()
        for _, body in sections
    )
    return join_sections([section.heading for section, _ in sections], results)


class _DocumentTask:
    def __init__(self, record: Record, config: GenerationConfig, codec: RequestCodec) -> None:
        self._record, self._config, self._codec = record, config, codec
        self._settings = settings = config.settings
        self._has_custom_prompt = bool(config.prompt and not config.prompt.is_default)
        # Without a length, a user's prompt determines the form of the whole summary.
        self._has_shares = bool(settings.words or settings.sentences) or (
            settings.whole_sentences and not self._has_custom_prompt
        )

    def summarize_section(self) -> Task[Result]:
        """Copy a section that is no longer than one sentence of a summary, or summarize it."""
        settings, body = self._settings, self._record.source
        if count_words(body) <= get_min_share(body) and not self._has_custom_prompt:
            text = close_sentence(" ".join(body.split()))
            limits = settings.words, settings.sentences, settings.language
            if fit_sentences(text, *limits)[0] == text and not settings.max_bytes:
                return create_copied_result(text)
        return (yield from self.summarize())

    def summarize(self) -> Task[Result]:
        record, config, settings = self._record, self._config, self._settings
        # Otherwise the model reads the source as in training, with its title.
        source = remove_headings(record) if settings.controls_length else record.source
        if settings.long == "truncate" or not record.source.strip():
            return (yield from self._generate(source, config))
        self._overhead = self._codec.count_overhead(record, config.prompt)
        self._token_budget = config.max_source_length - self._overhead
        if self._has_shares:
            margin = PROMPT_MARGIN if config.prompt and config.prompt.is_default else 0
            self._token_budget = min(self._token_budget - margin, MAX_CHUNK_TOKENS)
        self._token_budget = chunk_budget = max(1, self._token_budget)
        token_count = self._count_tokens(source)
        if settings.words and not self._codec.vocab.is_decoder_only:
            word_count = min(settings.words, count_words(record.source))
            if (min_chunk_count := math.ceil(word_count / MAX_CHUNK_SUMMARY_WORDS)) > 1:
                # The slack keeps a remainder from becoming a chunk of its own.
                chunk_budget = min(chunk_budget, math.ceil(token_count / (min_chunk_count - 0.2)))
        parts = split_into_parts(record)
        if token_count <= chunk_budget and (len(parts) == 1 or not self._has_shares):
            return (yield from self._generate(source, config))

        chunks = [
            Part.from_text(text, CHUNK_LEVEL if index else part.level)
            for part in parts
            for index, text in enumerate(self._split_text(part.text, chunk_budget))
        ]
        if not self._has_shares or len(chunks) == 1:
            result = yield from self._reduce_chunks([chunk.text for chunk in chunks], config)
        else:
            shares = allocate_shares(chunks, Share(settings.words, settings.sentences))
            part_config = config.replace_settings(max_bytes=None)
            results = yield from gather_tasks(
                self._reduce_chunks(part.texts, replace_length(part_config, *share))
                for part, share in shares
            )
            result = join_results(results, settings.max_bytes)
            if settings.max_bytes and (terms := self._codec.select_terms(record.source, config)):
                result = result._replace(
                    nbest=[
                        s._replace(text=terms.repair_summary(s.text, True)[0]) for s in result.nbest
                    ]
                )
        return result._replace(chunk_count=len(chunks))

    def _generate(self, text: str, config: GenerationConfig) -> Task[Result]:
        [result] = yield [Generation(self._record._replace(source=text), config)]
        return result

    def _count_tokens(self, text: str) -> int:
        record = self._record._replace(source=text)
        return self._codec.count_document_tokens(record, self._config.prompt, self._overhead)

    def _split_text(self, text: str, token_budget: int) -> list[str]:
        if self._count_tokens(text) <= token_budget:
            return [text]
        return split_into_chunks(text, token_budget, self._count_tokens, self._settings.language)

    def _reduce_chunks(self, texts: Sequence[str], config: GenerationConfig) -> Task[Result]:
        """Replace `texts` by their summaries until they fit the model together. Summarize those."""
        while len(chunks := pack_chunks(texts, self._token_budget, self._count_tokens)) > 1:
            chunk_config = self._create_chunk_config(config, chunks)
            results = yield [
                Generation(self._record._replace(source=chunk), chunk_config) for chunk in chunks
            ]
            text = " ".join(
                drop_incomplete_sentence(best.text, self._settings.language)
                if best.hit_limit
                else best.text
                for best in (result.best for result in results)
            )
            # A text that did not shrink is truncated, with a warning.
            has_shrunk = self._count_tokens(text) < sum(map(self._count_tokens, chunks))
            texts = self._split_text(text, self._token_budget) if has_shrunk else [text]
        return (yield from self._generate("".join(chunks), config))

    def _create_chunk_config(
        self, config: GenerationConfig, chunks: Sequence[str]
    ) -> GenerationConfig:
        """Return the config for `chunks`, whose summaries are then summarized with `config`."""
        words, sentences = config.settings.words, config.settings.sentences
        if words or sentences:
            # A number of sentences, unlike one of words, never closes a sentence early.
            total = sentences or (words or 0) / get_min_share(chunks[0])
            config = replace_length(config, None, math.ceil(REDUCTION_FACTOR * total / len(chunks)))
        max_length = min(config.max_length, max(1, self._token_budget // 3))  # so that it shortens
        return config.replace_settings(
            min_length=min(config.min_length, max_length),
            max_length=max_length,
            max_bytes=None,
            strict_min_length=False,
        )
