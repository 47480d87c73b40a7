from peft import PeftModel

from support import models
from support.steps import run_step


def test_the_merged_model_is_the_live_one(inputs, tmp_path):
    merged = run_step("merge", inputs / "base", tmp_path, adapter=inputs / "adapter")
    base = models.load_model(inputs / "base")
    before = models.logits(base)
    live = models.logits(PeftModel.from_pretrained(base, inputs / "adapter"))
    ours = models.logits(models.load_model(merged.path))
    assert (ours - live).norm() < 0.03 * (live - before).norm()
