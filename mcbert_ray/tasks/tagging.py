"""Token classification: a word's tag is trained and predicted at its first token."""

from collections.abc import Sequence

import numpy as np
from tokenizers import Encoding

from mcbert_ray.tasks.examples import Examples
from mcbert_ray.tasks.metrics import Array
from mcbert_ray.tasks.tokenized_examples import TokenizedExamples


def extract_entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return the type, first word index and last word index of each entity in `tags`.

    The tags may be IOB1, IOB2, IOBES or BILOU, and are interpreted as in conlleval.
    """
    entities = set()
    entity_type, start_index = None, 0
    for word_index, tag in enumerate([*tags, "O"]):
        if entity_type is not None and (
            tag[0] in "OBSU" or tag[2:] != entity_type or tags[word_index - 1][0] in "ESLU"
        ):
            entities.add((entity_type, start_index, word_index - 1))
            entity_type = None
        if entity_type is None and tag != "O":
            entity_type, start_index = tag[2:], word_index
    return entities


def compute_word_indices(text: str, encoding: Encoding) -> Array:
    """Return the index of the word of `text` that starts at each token, or -1: [len(encoding)]."""
    word_indices, char_offset = np.full(len(encoding), -1, np.int32), 0
    for word_index, word in enumerate(text.split(" ")):
        token_indices = map(encoding.char_to_token, range(char_offset, char_offset + len(word)))
        if (token_index := next((index for index in token_indices if index is not None), None)) is not None:
            word_indices[token_index] = word_index
        char_offset += len(word) + 1
    return word_indices


def count_entities(
    token_tag_indices: Array,
    tokenized_examples: TokenizedExamples,
    examples: Examples,
    class_names: Sequence[str],
) -> Array:
    """Return each sentence's counts of correct and of predicted entities: [len(examples), 2].

    `token_tag_indices` [token_count] has predicted indices into `class_names`. A truncated word is tagged O.
    """
    entity_counts = []
    for token_offset, length, true_tag_indices in zip(
        tokenized_examples.start_indices, tokenized_examples.lengths, examples.labels, strict=True
    ):
        word_indices, word_tag_indices = (
            tokenized_examples.sources[token_offset : token_offset + length],
            np.zeros(len(true_tag_indices), int),
        )
        is_word_start = word_indices >= 0
        word_tag_indices[word_indices[is_word_start]] = token_tag_indices[
            token_offset : token_offset + length
        ][is_word_start]
        predicted_entities = extract_entities([class_names[tag_index] for tag_index in word_tag_indices])
        true_entities = extract_entities([class_names[tag_index] for tag_index in true_tag_indices])
        entity_counts.append((len(predicted_entities & true_entities), len(predicted_entities)))
    return np.array(entity_counts, np.uint16)
