import time
from itertools import product

import numpy as np
import pytest
from tokenizers import processors

from mcbert_ray.ops import IGNORE_INDEX
from mcbert_ray.tasks.examples import Examples
from mcbert_ray.tasks.question_answering import decode_answers
from mcbert_ray.tasks.tagging import count_entities
from mcbert_ray.tasks.tokenization import load_tokenizer, tokenize_examples
from tests.finetune.tiny_models import ALPHABET_CHARACTERS, SPECIAL_TOKENS, build_tokenizer


def tokenize_family_examples(family, kind, examples, max_length):
    tokenizer = load_tokenizer(build_tokenizer(family).to_str().encode())
    return tokenize_examples(examples, kind, tokenizer, max_length)


def test_longer_text_is_truncated_first_and_special_token_in_text_is_ordinary():
    examples = Examples(["ab", "[SEP]"], ["c " * 20, "a"], [0, 1])
    tokenized_examples, truncated_count = tokenize_family_examples(
        "bert", "classification", examples, max_length=12
    )
    assert (tokenized_examples.lengths.tolist(), truncated_count) == ([12, 9], 1)
    assert tokenized_examples.segments[:12].tolist() == [0] * 4 + [1] * 8
    assert (tokenized_examples.ids == SPECIAL_TOKENS.index("[SEP]")).sum() == 4


@pytest.mark.parametrize("max_length", [12, 13])
@pytest.mark.parametrize("family", ["bert", "roberta", "template"])
def test_truncation_of_texts_and_pairs_matches_tokenizers(family, max_length):
    reference_tokenizer, prefixes = (
        build_tokenizer(family),
        [ALPHABET_CHARACTERS[:length] for length in range(16)],
    )
    if family == "template":
        special_tokens = [("[CLS]", 0), ("[SEP]", 2)]
        templates = "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"
        reference_tokenizer.post_processor = processors.TemplateProcessing(*templates, special_tokens)
    for texts, pairs in ((prefixes, None), map(list, zip(*product(prefixes, prefixes), strict=True))):
        examples = Examples(texts, pairs, [0] * len(texts))
        tokenizer = load_tokenizer(reference_tokenizer.to_str().encode())
        tokenized_examples, truncated_count = tokenize_examples(
            examples, "classification", tokenizer, max_length
        )
        reference_tokenizer.enable_truncation(max_length)
        encodings = reference_tokenizer.encode_batch(examples.tokenizer_inputs)
        assert tokenized_examples.ids.tolist() == [
            token_id for encoding in encodings for token_id in encoding.ids
        ]
        expected_type_ids = [type_id for encoding in encodings for type_id in encoding.type_ids]
        assert tokenized_examples.segments.tolist() == expected_type_ids
        assert truncated_count == sum(bool(encoding.overflowing) for encoding in encodings)


def test_truncation_of_long_pair_takes_linear_time():
    start_time = time.process_time()
    examples = Examples(["a " * 8000], ["b " * 8000], [0])
    tokenized_examples, _ = tokenize_family_examples("bert", "classification", examples, max_length=32)
    assert len(tokenized_examples.ids) == 32
    assert time.process_time() - start_time < 1


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_tag_is_on_first_token_of_word_and_truncated_entity_is_not_predicted(family):
    class_names, examples = ("O", "B-PER", "I-PER"), Examples(["abc d ef g h"], None, [[1, 2, 0, 0, 1]])
    tokenized_examples, truncated_count = tokenize_family_examples(family, "tagging", examples, max_length=9)
    expected_targets = [IGNORE_INDEX, 1, IGNORE_INDEX, IGNORE_INDEX, 2, 0, IGNORE_INDEX, 0, IGNORE_INDEX]
    assert tokenized_examples.targets.tolist() == expected_targets
    tags = np.where(tokenized_examples.targets == IGNORE_INDEX, 1, tokenized_examples.targets)
    assert (count_entities(tags, tokenized_examples, examples, class_names).tolist(), truncated_count) == (
        [[1, 1]],
        1,
    )


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("question", ["ab?", "ab " * 30])
def test_answer_at_any_offset_of_long_passage_is_decoded_from_targets(family, question):
    passages = ["cd " * offset + "xy z" + " efg" * (30 - offset) for offset in range(30)]
    labels = [{"texts": ["xy z"], "start": passage.index("xy")} for passage in passages]
    examples = Examples([question] * 31, [*passages, "cd " * 30], [*labels, {"texts": [], "start": 0}])
    windows, truncated_count = tokenize_family_examples(family, "qa", examples, max_length=32)
    assert (windows.lengths.max(), truncated_count) == (32, 31 * (len(question) > 10))
    if family == "bert":
        assert np.array_equal(
            windows.segments[windows.start_indices + windows.lengths - 2], np.ones(len(windows))
        )
    logits = np.zeros((len(windows.ids), 2))
    logits[windows.start_indices[:, None] + windows.targets, [0, 1]] = 1
    assert decode_answers(logits, windows, examples.pairs, allow_no_answer=True) == ["xy z"] * 30 + [""]
