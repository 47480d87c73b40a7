"""A trainer's checkpoints."""

import json
import shutil


def save_checkpoint(source, output, step, finished=True):
    """Copy a model or an adapter to where transformers' Trainer saves it. Its state comes last."""
    folder = shutil.copytree(source, output / f"checkpoint-{step}")
    (folder / "optimizer.pt").write_bytes(b"not the model")
    if finished:
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder
