"""A synthetic language for the demo: a corpus, and two tasks that require pre-training on that corpus.

Every noun and verb belongs to a topic and every adjective to a mood, and a document has one topic and
one mood. A word's spelling is independent of its class. The tasks' dev sets use words that their training
sets lack, so a model must learn from the corpus which words co-occur. Some words of a task's examples are
distractors from a random topic or mood, so no model scores 100.
"""

import json
from dataclasses import dataclass
from itertools import product
from random import Random

from mcbert_ray.storage.path import StoragePath

TOPIC_LABELS = ("farm", "sea", "sky", "town")
MOOD_LABELS = ("angry", "calm", "glad", "sad")
NOUNS_PER_TOPIC, VERBS_PER_TOPIC, ADJECTIVES_PER_MOOD = 8, 4, 8
DOCUMENT_COUNT, SENTENCES_PER_DOCUMENT = 2500, 24
EXAMPLES_PER_SPLIT = 256
DISTRACTOR_PROBABILITY = 0.2
_SENTENCE_TEMPLATES = ("a n v a n", "a a n v n", "n v a a n", "a a n v a n")  # adjective, noun, verb


@dataclass(frozen=True)
class Lexicon:
    nouns: dict[str, list[str]]  # by topic
    verbs: dict[str, list[str]]  # by topic
    adjectives: dict[str, list[str]]  # by mood

    @classmethod
    def from_rng(cls, rng: Random) -> "Lexicon":
        """Return a lexicon of distinct random two-syllable words."""
        syllables = ["".join(letters) for letters in product("bdfgklmnprstvz", "aeiou")]
        unused_words = ["".join(pair) for pair in product(syllables, repeat=2)]
        rng.shuffle(unused_words)

        def assign_words(labels: tuple[str, ...], word_count: int) -> dict[str, list[str]]:
            return {label: [unused_words.pop() for _ in range(word_count)] for label in labels}

        return cls(
            assign_words(TOPIC_LABELS, NOUNS_PER_TOPIC),
            assign_words(TOPIC_LABELS, VERBS_PER_TOPIC),
            assign_words(MOOD_LABELS, ADJECTIVES_PER_MOOD),
        )

    def select_words_by_parity(self, parity: int) -> "Lexicon":
        """Return the words at even (`parity` 0) or odd (1) indices of every label."""
        word_subsets = (
            {label: words[parity::2] for label, words in words_by_label.items()}
            for words_by_label in (self.nouns, self.verbs, self.adjectives)
        )
        return Lexicon(*word_subsets)

    def sample_sentence(self, rng: Random, topic: str, mood: str, distractor_probability: float = 0) -> str:
        """Return a sentence of `topic` and `mood`, with distractors at `distractor_probability`."""
        word_pools = {"n": (self.nouns, topic), "v": (self.verbs, topic), "a": (self.adjectives, mood)}

        def sample_word(part_of_speech: str) -> str:
            words_by_label, label = word_pools[part_of_speech]
            if rng.random() < distractor_probability:
                label = rng.choice(list(words_by_label))
            return rng.choice(words_by_label[label])

        return f"{' '.join(map(sample_word, rng.choice(_SENTENCE_TEMPLATES).split())).capitalize()}."


def write_synthetic_data(output_directory: StoragePath) -> None:
    """Write `corpus.jsonl` and `{topic,mood}/{train,dev}.csv` to `output_directory`, with a fixed seed."""
    rng = Random(0)
    lexicon, label_pairs = Lexicon.from_rng(rng), list(product(TOPIC_LABELS, MOOD_LABELS))
    balanced_label_pairs = label_pairs * (EXAMPLES_PER_SPLIT // len(label_pairs))
    for label_index, task_name in enumerate(("topic", "mood")):
        for parity, split in enumerate(("train", "dev")):
            split_lexicon = lexicon.select_words_by_parity(parity)
            rows = (
                f"{split_lexicon.sample_sentence(rng, *label_pair, DISTRACTOR_PROBABILITY)},"
                f"{label_pair[label_index]}\n"
                for label_pair in balanced_label_pairs
            )
            split_file = output_directory / task_name / f"{split}.csv"
            split_file.write_bytes("".join(["text,label\n", *rows]).encode())
    documents = (
        " ".join(lexicon.sample_sentence(rng, *label_pair) for _ in range(SENTENCES_PER_DOCUMENT))
        for label_pair in rng.choices(label_pairs, k=DOCUMENT_COUNT)
    )
    lines = (json.dumps({"text": text}) + "\n" for text in documents)
    (output_directory / "corpus.jsonl").write_bytes("".join(lines).encode())
