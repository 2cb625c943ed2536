"""Computes and logs a corpus's counts of files, documents, tokens and skipped inputs."""

from collections import Counter
from typing import Any

from mcbert_ray.config.corpus import CorpusConfig
from mcbert_ray.corpus.chunks import Chunk
from mcbert_ray.corpus.manifest import Manifest
from mcbert_ray.corpus.packing import PackedChunk
from mcbert_ray.corpus.readers.files import FileListing
from mcbert_ray.progress import Progress

_UNKNOWN_RATE_WARNING_THRESHOLD = 0.01


def summarize_corpus(
    listings: list[FileListing],
    chunks: list[Chunk],
    packed_chunks: list[PackedChunk],
    repeat_factors: list[float],
    holds_out_documents: bool,
) -> dict[str, Any]:
    """Return the value of `Manifest.summary`. Its keys and strings are part of the stored format."""
    skipped_counts = sum((listing.skipped_counts for listing in listings), Counter[str]())
    skipped_counts["empty documents"] = sum(chunk.empty for chunk in chunks)
    skipped_counts["duplicate documents"] = sum(chunk.duplicates for chunk in packed_chunks)
    skipped_counts["documents that give no tokens"] = sum(chunk.tokenless for chunk in packed_chunks)
    token_count = sum(chunk.tokens for chunk in packed_chunks)
    return {
        "files": sum(len(listing.files) for listing in listings),
        "bytes": sum(chunk.bytes for chunk in chunks),
        "documents": sum(chunk.documents for chunk in chunks),
        "tokens": token_count,
        "unknown_rate": sum(chunk.unknown for chunk in packed_chunks) / token_count,
        "long_sentences": sum(chunk.long_sentences for chunk in packed_chunks),
        "held_out": "documents" if holds_out_documents else "stretches",
        "repeats": repeat_factors,
        "skipped": dict(+skipped_counts),
    }


def log_summary(manifest: Manifest, config: CorpusConfig, progress: Progress) -> None:
    """Log the summary in `manifest`, and warn if the unknown token rate exceeds the warning threshold."""
    summary, vocab_size = manifest.summary, manifest.vocabulary.size
    train_row_count = sum(shard.rows for shard in manifest.train)
    validation_row_count = sum(shard.rows for shard in manifest.validation)
    is_below_target = config.trains_tokenizer and vocab_size < config.vocab_size
    vocab_note = " (limited by the text)" if is_below_target else ""
    validation_unit = "documents" if summary["held_out"] == "documents" else "segments"
    skipped_text = ", ".join(
        f"{skipped_count:,} {reason}" for reason, skipped_count in summary["skipped"].items()
    )
    lines = [
        f"corpus: {summary['documents']:,} documents read ({summary['bytes'] / 1e6:,.1f} MB), "
        f"{summary['tokens']:,} tokens, {summary['unknown_rate']:.3%} unknown, "
        f"vocabulary size {vocab_size:,}{vocab_note}",
        f"  rows: {train_row_count:,} for training, {manifest.packing_efficiency:.1%} full at sequence "
        f"length {manifest.sequence_length}; {validation_row_count:,} for validation, "
        f"from held-out {validation_unit}",
        f"  skipped: {skipped_text or 'nothing'}",
    ]
    if summary["long_sentences"]:
        lines.append(f"  split because of their length: {summary['long_sentences']:,} sentences")
    for source, repeat_factor in zip(config.sources, summary["repeats"], strict=True):
        if repeat_factor > 1:
            lines.append(f"  repeated: {source.path}, {repeat_factor:.2f} times, to match its weight")
    progress.log("\n".join(lines))
    if summary["unknown_rate"] > _UNKNOWN_RATE_WARNING_THRESHOLD:
        suggestion = "raise corpus.vocab_size" if config.trains_tokenizer else "set corpus.tokenizer to bpe"
        progress.warn(
            f"{summary['unknown_rate']:.1%} of the corpus's tokens are unknown, which exceeds the warning "
            f"threshold of {_UNKNOWN_RATE_WARNING_THRESHOLD:.0%}; {suggestion}"
        )
