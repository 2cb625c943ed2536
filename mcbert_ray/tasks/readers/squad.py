"""SQuAD files, versions 1.1 and 2.0."""

from collections.abc import Mapping
from typing import Any

from mcbert_ray.errors import McbertError
from mcbert_ray.storage.path import StoragePath
from mcbert_ray.tasks.examples import Examples
from mcbert_ray.tasks.readers.files import open_text, parse_json


def read_questions(files: list[StoragePath], encoding: str) -> Examples:
    """Return the questions in `files`, which are decoded with `encoding`.

    A label has `texts`, the reference answers if any, and `start`, the first answer's character offset.
    """
    questions, passages, labels = [], [], []
    for file in files:
        try:
            for article in parse_json(open_text(file, encoding).read(), file)["data"]:
                for paragraph in article["paragraphs"]:
                    for question in paragraph["qas"]:
                        questions.append(question["question"].strip())
                        passages.append(paragraph["context"])
                        labels.append(_parse_answers(question, paragraph["context"], file))
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise McbertError(
                f"{file}: question {len(labels) + 1} is not in SQuAD's format "
                f"({type(error).__name__}: {str(error)[:80]}); the required keys are "
                "data > paragraphs > context and qas > question and answers > text and answer_start"
            ) from None
    if not labels:
        raise McbertError(f"{files[0]} has no questions; use a file that has examples")
    return Examples(questions, passages, labels)


def _parse_answers(question: Mapping[str, Any], passage: str, file: StoragePath) -> dict[str, Any]:
    answer_texts = [answer["text"] for answer in question["answers"]]
    if not all(isinstance(text, str) for text in [passage, *answer_texts]):
        raise TypeError("context and text must be strings")
    answer_start = int(question["answers"][0]["answer_start"]) if answer_texts else 0
    if answer_texts and (answer_start < 0 or not passage.startswith(answer_texts[0], answer_start)):
        raise McbertError(
            f"{file}: the answer {answer_texts[0][:40]!r} to {question['question'][:60]!r} is not at "
            f"character {answer_start} of its context; correct its answer_start"
        )
    return {"texts": answer_texts, "start": answer_start}
