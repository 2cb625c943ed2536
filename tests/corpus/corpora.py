"""Helpers that write small sources, prepare corpora from them in this process, and read the results."""

import io
import json
from collections import Counter
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
from rich.console import Console
from tokenizers import Tokenizer

from mcbert_ray.config.corpus import SourceConfig
from mcbert_ray.config.load import load_experiment
from mcbert_ray.corpus.build import CorpusBuilder, PartitionSizes, run_serially
from mcbert_ray.corpus.readers.documents import read_documents
from mcbert_ray.corpus.readers.files import list_source_files
from mcbert_ray.corpus.readers.spans import plan_reads
from mcbert_ray.progress import Progress
from mcbert_ray.storage.path import StoragePath

# With these sizes, a few kilobytes of text need several jobs in every step.
SMALL_PARTITION_SIZES = PartitionSizes(
    read_bytes=4000, chunk_bytes=3000, keys_per_pass=100, shard_tokens=4000
)
PROSE_WORDS = ["river", "stone", "bridge", "walks", "under", "over", "quiet", "green", "old", "mill", "road"]


def generate_prose(document_count, seed=0, words=PROSE_WORDS):
    generator = Random(seed)

    def generate_sentence():
        return " ".join(generator.choices(words, k=generator.randint(3, 12))).capitalize() + "."

    return [
        " ".join(generate_sentence() for _ in range(generator.randint(2, 6))) for _ in range(document_count)
    ]


def write_jsonl(file, texts):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(file)


def format_jsonl(texts):
    return "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in texts)


def serialize_parquet(texts, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), buffer, **options)
    return buffer.getvalue()


def list_source_without_run(source):
    return list_source_files(source, StoragePath.parse("runs/none"))


def read_source_texts(path, read_bytes=2**23, **settings):
    """Return the texts of the source at `path`, including empty texts."""
    source = SourceConfig(path=str(path), **settings)
    read_jobs = plan_reads(source, list_source_without_run(source).files, read_bytes)
    return [text for spans in read_jobs for span in spans for text, _ in read_documents(source, span)]


def create_experiment(storage, sources, **corpus_settings):
    corpus_config = {"sources": sources, "vocab_size": 400, "sequence_length": 32} | corpus_settings
    model_configs = {"untrained": {"objective": "untrained"}}
    return load_experiment(
        {"name": "run", "storage": str(storage), "corpus": corpus_config, "models": model_configs}
    )


def create_silent_progress():
    return Progress(Console(file=io.StringIO(), markup=False, soft_wrap=True))


def build_corpus(experiment, job_runner=run_serially, partition_sizes=SMALL_PARTITION_SIZES):
    return CorpusBuilder(
        experiment.corpus, experiment.run, create_silent_progress(), job_runner, partition_sizes
    ).build_corpus()


def read_corpus_files(experiment):
    """Return the content of each file in the corpus directory of `experiment`, by relative path."""
    corpus_directory = experiment.layout.corpus_directory
    files = corpus_directory.list_files(recursive=True)
    return {file.path.removeprefix(corpus_directory.path): file.read_bytes() for file in files}


class PreparedCorpus:
    def __init__(self, storage, sources, partition_sizes=SMALL_PARTITION_SIZES, **corpus_settings):
        self.experiment = create_experiment(storage, sources, **corpus_settings)
        self.directory = self.experiment.layout.corpus_directory
        self.manifest = build_corpus(self.experiment, partition_sizes=partition_sizes)
        self.summary = self.manifest.summary
        self.tokenizer = Tokenizer.from_str((self.directory / "tokenizer.json").read_bytes().decode())
        self.tokenizer.encode_special_tokens = True

    def read_shard(self, shard):
        return pq.read_table(io.BytesIO((self.directory / shard.file).read_bytes()))["input_ids"].to_pylist()

    def read_rows(self, *splits):
        splits = splits or ("train", "validation")
        shards = [shard for split in splits for shard in getattr(self.manifest, split)]
        return [row for shard in shards for row in self.read_shard(shard)]

    def count_stored_tokens(self, *splits):
        """Return the count of each token id in the shards of `splits`, except [CLS] and [SEP]."""
        token_counts = Counter(token_id for row in self.read_rows(*splits) for token_id in row)
        del token_counts[self.manifest.vocabulary.cls], token_counts[self.manifest.vocabulary.sep]
        return token_counts

    def count_expected_tokens(self, texts):
        """Return the count of each token id when `tokenizers` encodes `texts`."""
        encodings = self.tokenizer.encode_batch(texts, add_special_tokens=False)
        return Counter(token_id for encoding in encodings for token_id in encoding.ids)
