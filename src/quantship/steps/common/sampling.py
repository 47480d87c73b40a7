"""The options that choose rows from a data file, for calibration and for evaluation."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveInt

from quantship.checkpoint.description import ModelInfo
from quantship.data.chats import check_template_kwargs
from quantship.data.records import type_by_name
from quantship.data.rows import Sample, check_tokenizable, first_rows, sample_rows
from quantship.model.catalog import structure_of
from quantship.steps.common.locations import DataFile
from quantship.steps.common.options import Options, Target

if TYPE_CHECKING:
    from quantship.checkpoint.reader import Checkpoint
    from quantship.model.batches import TokenRow


class Sampling(Options):
    subset: str | None = None
    split: str = "train"
    data: DataFile
    samples: PositiveInt = 128
    max_length: Annotated[int, Field(ge=2)] = 2048
    seed: int = 0
    system: str | None = None

    shorthand = "data"


def sampled(options: Sampling) -> Sample:
    return sample_rows(options.data, options.samples, options.seed, options.system)


def check_rows(options: Sampling, label: str, model: ModelInfo, trusted: bool) -> dict[str, Path]:
    """Check that the model can tokenize the rows, and return the files that they come from.

    For a model with a vision tower, finding the images means reading the whole data file.
    """
    rows = sampled(options).rows if structure_of(model).towers else first_rows(options.data)
    check_tokenizable(rows, model, trusted)
    images = (image for row in rows for image in row.images)
    return {label: options.data} | {f"{label} image {n}": path for n, path in enumerate(images, 1)}


def sampling_facts(options: Sampling, target: Target) -> dict[str, Any]:
    """What decides the rows' tokens, besides the options and the file's bytes. Usually nothing."""
    facts: dict[str, Any] = {}
    if kwargs := target.chat_template_kwargs:
        check_template_kwargs(kwargs, "target")
        facts["chat_template_kwargs"] = kwargs
    if (named := type_by_name(options.data)) in ("text", "tsv"):  # the same bytes may also be CSV
        facts["data_type"] = named
    return facts


def encode_rows(
    sample: Sample, options: Sampling, checkpoint: Checkpoint, trusted: bool, target: Target
) -> list[TokenRow]:
    from quantship.data.tokens import Encoder

    encoder = Encoder(checkpoint, trusted, target.chat_template_kwargs)
    return [encoder.encode(row, options.max_length) for row in sample.rows]
