"""The measure of a merge: its logits against the live PEFT model's."""

import torch

from support import models
from support.steps import run_step

TOLERANCE = 0.03  # of the adapter's effect


def assert_close(ours, live, base):
    assert ours.shape == live.shape
    shared = min(live.shape[-1], base.shape[-1])  # the vocabulary may have been resized
    effect = (live[..., :shared] - base[..., :shared]).norm()
    assert effect > 0.02 * live.norm(), "the adapter is too weak to prove anything"
    assert (ours - live).norm() < TOLERANCE * effect


def load_strictly(folder, loader=models.AutoModelForCausalLM):
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def merge_live(tmp_path, base, live, ids=None, **options):
    """Save the live model's adapter, merge it onto `base`, and compare."""
    if not (tmp_path / "adapter").exists():
        live.save_pretrained(tmp_path / "adapter")
    options = {"adapter": tmp_path / "adapter", "dtype": "float16"} | options
    ran = run_step("merge", base, tmp_path, **options)
    models_ = (load_strictly(ran.path), live, models.load_model(base))
    assert_close(*(models.logits(model, ids) for model in models_))
    return ran
