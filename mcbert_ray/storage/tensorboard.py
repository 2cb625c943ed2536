"""TensorBoard event files. An object store cannot append, so each write encodes a complete file."""

import io
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


def create_scalars_event(step: int, scalars: Mapping[str, float]) -> Event:
    """Return an event at `step` and the current time, with one value for each tag in `scalars`."""
    summary_values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
    return Event(wall_time=time.time(), step=step, summary=Summary(value=summary_values))


def create_hyperparameters_event(trial_id: str, hyperparameters: Mapping[str, Any]) -> Event:
    """Return the event that lists `trial_id` and its `hyperparameters` in the HParams tab."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    return Event(wall_time=time.time(), summary=hparams_pb(hyperparameters, trial_id=trial_id))


def encode_events(events: Iterable[Event]) -> bytes:
    """Return the content of an event file: a file version event, followed by `events`."""
    buffer = io.BytesIO()
    for event in (Event(wall_time=time.time(), file_version="brain.Event:2"), *events):
        RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()
