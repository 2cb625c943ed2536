"""Trains a tokenizer on a sample of the corpus. The same sample always yields the same tokenizer."""

import json
import string
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mcbert_ray.config.corpus import CorpusConfig
from mcbert_ray.corpus.cached_tokenizer import split_words
from mcbert_ray.corpus.chunks import Chunk
from mcbert_ray.corpus.tokenizer import DEFAULT_SPECIAL_TOKENS, NOTA_TOKEN, StoredTokenizer
from mcbert_ray.storage.path import StoragePath

_SPECIAL_TOKENS = [*(tokens[0] for tokens in DEFAULT_SPECIAL_TOKENS.values()), NOTA_TOKEN]
_SUBWORD_PREFIX = "##"
_MAX_WORD_CHARS = 100
_CHARACTER_COVERAGE = 0.99999
_MAX_ALPHABET_FRACTION = 0.75  # the fraction of `corpus.vocab_size` that the alphabet may use
_MAX_TRAINING_CHARS = 2**22  # the total length of the distinct words, which bounds the trainer's memory
_MAX_SAMPLED_CHUNK_COUNT = 256  # the limit applies to each source
_DOTLESS_I = "\u0131"


def train_tokenizer(
    config: CorpusConfig, chunks: list[Chunk], work_directory: StoragePath
) -> StoredTokenizer:
    """Return a BPE or WordPiece tokenizer trained on `config.tokenizer_sample_mb` of `chunks`."""
    raw_word_counts = _count_words(config, chunks, work_directory)
    normalizer = _build_normalizer(config.lowercase, _is_turkic(raw_word_counts))
    pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.FixedLength(_MAX_WORD_CHARS)]
    )
    word_counts = Counter[str]()
    for raw_word, word_count in raw_word_counts.items():
        for word, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(raw_word)):
            word_counts[word] += word_count
    vocabulary, merges = _train_bpe(word_counts, config.vocab_size)
    model: models.Model
    if config.tokenizer == "bpe":
        model = models.BPE(vocabulary, merges, unk_token="[UNK]", continuing_subword_prefix=_SUBWORD_PREFIX)
    else:
        model = models.WordPiece(vocabulary, unk_token="[UNK]", max_input_chars_per_word=_MAX_WORD_CHARS)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.WordPiece(_SUBWORD_PREFIX)
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, vocabulary[token]) for token in ("[CLS]", "[SEP]")],
    )
    return StoredTokenizer.from_tokenizer(tokenizer)


def _count_words(config: CorpusConfig, chunks: list[Chunk], work_directory: StoragePath) -> Counter[str]:
    """Return the word counts of a sample of `chunks`.

    Each source contributes in proportion to its weight, or to its byte count if it has no weight.
    """
    chunks_by_source = [
        [chunk for chunk in chunks if chunk.source == index] for index in range(len(config.sources))
    ]
    byte_counts = [sum(chunk.bytes for chunk in source_chunks) for source_chunks in chunks_by_source]
    weights = [
        source.weight or byte_count for source, byte_count in zip(config.sources, byte_counts, strict=True)
    ]
    sample_bytes = min(config.tokenizer_sample_mb * 1e6, sum(byte_counts))
    word_counts = Counter[str]()
    for source_chunks, weight in zip(chunks_by_source, weights, strict=True):
        sampled_chunks = source_chunks[:: -(-len(source_chunks) // _MAX_SAMPLED_CHUNK_COUNT)]
        sampling_ratio = sample_bytes * weight / sum(weights) / sum(chunk.bytes for chunk in sampled_chunks)
        for chunk in sampled_chunks:
            histogram = pc.value_counts(
                _sample_words(chunk.read_texts(work_directory), min(sampling_ratio, 1))
            )
            scaled_counts = np.round(histogram.field("counts").to_numpy() * max(sampling_ratio, 1)).astype(
                int
            )
            word_counts.update(
                dict(zip(histogram.field("values").to_pylist(), scaled_counts.tolist(), strict=True))
            )
    return word_counts


def _sample_words(texts: pa.Array, fraction: float) -> pa.Array:
    words, _ = split_words(texts, "bert")
    is_sampled = np.random.default_rng(0).random(len(words)) < fraction
    is_sampled[0] = True
    return pc.utf8_slice_codeunits(pc.ascii_ltrim_whitespace(words.filter(is_sampled)), 0, 2**16)


def _is_turkic(word_counts: Counter[str]) -> bool:
    """Return whether the dotless i, the lowercase I of Turkish and Azeri, is frequent in `word_counts`."""
    dotless_count, dotted_count = (
        sum(word_count for word, word_count in word_counts.items() if letter in word)
        for letter in (_DOTLESS_I, "i")
    )
    return dotless_count > dotted_count / 5


def _build_normalizer(lowercase: bool, is_turkic: bool) -> normalizers.Normalizer:
    """Return a variant of BERT's normalizer that keeps accents, vowel signs and joiners."""
    replacements = {"\u00ad": "", "\ufeff": "", "\u200b": " "}
    if lowercase:
        replacements |= {"\u0130": "i"} | ({"I": _DOTLESS_I} if is_turkic else {})
    bert_normalizer = normalizers.BertNormalizer(clean_text=False, strip_accents=False, lowercase=lowercase)
    return normalizers.Sequence(
        [normalizers.NFC(), *(normalizers.Replace(*pair) for pair in replacements.items()), bert_normalizer]
    )


def _train_bpe(word_counts: Counter[str], vocab_size: int) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Return the vocabulary of at most `vocab_size` tokens and the merges, trained on `word_counts`."""
    alphabet = _select_alphabet(
        word_counts, int((vocab_size - len(_SPECIAL_TOKENS)) * _MAX_ALPHABET_FRACTION)
    )
    # The trainer breaks ties by id, and would number word-internal characters in hash table order.
    # Passing `alphabet` as special tokens makes the characters' ids deterministic.
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[*_SPECIAL_TOKENS, *alphabet],
        continuing_subword_prefix=_SUBWORD_PREFIX,
        show_progress=False,
    )
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.train_from_iterator(_iter_training_texts(word_counts, set(alphabet)), trainer)
    model_definition = json.loads(tokenizer.to_str())["model"]
    return model_definition["vocab"], [tuple(pair) for pair in model_definition["merges"]]


def _select_alphabet(word_counts: Counter[str], max_size: int) -> list[str]:
    """Return up to `max_size` tokens: the most frequent characters in `word_counts`, then ASCII.

    A character that occurs in a longer word also has a token with the subword prefix.
    """
    word_lengths = np.array([*map(len, word_counts)], int)
    code_points = np.frombuffer("".join(word_counts).encode("utf-32-le"), np.uint32)
    character_counts = np.bincount(code_points, np.repeat([*word_counts.values()], word_lengths))
    ranked_code_points = np.argsort(-character_counts, kind="stable")
    preceding_counts = np.cumsum(character_counts[ranked_code_points]) - character_counts[ranked_code_points]
    frequent_code_points = ranked_code_points[preceding_counts < _CHARACTER_COVERAGE * character_counts.sum()]
    alphanumerics = string.ascii_lowercase + string.digits
    is_in_longer_word = np.repeat(word_lengths > 1, word_lengths)
    subword_characters = {*map(chr, np.unique(code_points[is_in_longer_word])), *alphanumerics}
    token_groups = [
        [character, _SUBWORD_PREFIX + character] if character in subword_characters else [character]
        for character in dict.fromkeys([*map(chr, frequent_code_points), *string.punctuation, *alphanumerics])
    ]
    return [
        token
        for tokens, cumulative_size in zip(token_groups, accumulate(map(len, token_groups)), strict=True)
        if cumulative_size <= max_size
        for token in tokens
    ]


def _iter_training_texts(word_counts: Counter[str], alphabet: set[str]) -> Iterator[str]:
    """Yield each word repeated by its value in `word_counts`, since `BpeTrainer` accepts no counts."""
    character_count = 0
    for word, word_count in word_counts.most_common():
        if len(word) > 1 and alphabet.issuperset(word):
            for start in range(0, word_count, 1000):
                yield f"{word} " * min(1000, word_count - start)
            if (character_count := character_count + len(word)) > _MAX_TRAINING_CHARS:
                return
