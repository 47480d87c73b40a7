"""The model card of a published version, written from its manifest."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from quantship.system.text import value_text

CARD, BASE_CARD = "README.md", "BASE_README.md"
_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
_SHOWN = (
    *("merged_onto", "changes", "method", "format", "bits", "group_size", "kl", "top1"),
    *("perplexity", "reference_perplexity", "retention", "regression", "vllm", "logprob_gap"),
    *("architecture", "cosine", "score_error", "rank_correlation", "output_gap"),
)
_PIPELINES = {"classify": "text-classification", "embed": "feature-extraction"}


def model_card(manifest: Mapping[str, Any], base_card: Path | None) -> str:
    """Write a version's card. It is public, so prompts, replies and calibration rows stay out."""
    base, target = manifest["model"]["name"], manifest["target"]
    header = {
        "library_name": "transformers",
        "tags": ["quantship", "vllm"],
        **_inherited(base_card),
    }
    for step in manifest["steps"].values():  # a merge may have changed what the base does
        if pipeline := _PIPELINES.get(step["metrics"].get("task")):
            header["pipeline_tag"] = pipeline
    if not Path(base).is_absolute():
        header["base_model"] = base.partition("@")[0]
    lines = [
        f"---\n{yaml.safe_dump(header, allow_unicode=True)}---\n",
        f"# {manifest['name']} {manifest['version']}\n",
        f"Made by quantship from `{base if 'base_model' in header else Path(base).name}` on "
        f"{manifest['created'][:10]}, for vLLM {target['vllm']} at tensor parallel "
        f"{', '.join(map(str, target['tensor_parallel']))}.\n",
        f"```bash\n{manifest['serve']}\n```\n",
        "| Step | Result |\n|---|---|",
    ]
    notes = []
    for id, step in manifest["steps"].items():
        metrics = step["metrics"]
        shown = [f"{name} {value_text(metrics[name])}" for name in _SHOWN if name in metrics]
        lines.append(f"| {id} | {'; '.join(shown) or 'passed'} |")
        notes += [f"- {id}: {note}" for note in step["notes"]]
    if not manifest["serve_proved"]:
        notes.append("- It was not served by vLLM before it was published.")
    lines += ["", *notes, "", "manifest.json has every option, input digest and metric."]
    if base_card:
        lines.append(f"{BASE_CARD} is the base model's own card, whose terms still apply.")
    return "\n".join(lines) + "\n"


def _inherited(card: Path | None) -> dict[str, Any]:
    text = card.read_text("utf-8-sig", errors="replace") if card else ""
    if found := re.match(r"---\n(.*?)\n---", text, re.DOTALL):
        with suppress(yaml.YAMLError, AttributeError):
            return {k: v for k, v in yaml.safe_load(found[1]).items() if k in _INHERITED}
    return {}
