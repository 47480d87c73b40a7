"""Tinker's adapters. `test_real_trainers.py` compares our merge with its cookbook's."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantship.errors import RefusedError
from quantship.lora.bases import find_base

from support import architectures
from support.real_runs import merged_weights
from support.saved_runs import FIXTURES
from support.steps import check_step

CONFIG = {"peft_type": "LORA", "target_modules": "all-linear", "r": 2, "lora_alpha": 4}
MIXTURE = "model.layers.0.mlp.experts"


def save_adapter(folder, shapes):
    """Write random factors of these shapes, and return each module's update."""
    folder.mkdir()
    pairs = {name: (torch.randn(down), torch.randn(up)) for name, (down, up) in shapes.items()}
    factors = {
        f"base_model.model.{name}.lora_{role}.weight": factor
        for name, pair in pairs.items()
        for role, factor in zip("AB", pair, strict=True)
    }
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG))
    return {name: 2 * up @ down for name, (down, up) in pairs.items() if down.numel()}


def stored(base):
    return {name: t.float() for name, t in load_file(base / "model.safetensors").items()}


def test_on_a_tied_base_only_the_head_changes(tmp_path):
    (update,) = save_adapter(
        tmp_path / "run", {"model.unembed_tokens": ((2, 32), (304, 2))}
    ).values()
    wanted = stored(FIXTURES / "base-tied")
    wanted["lm_head.weight"] = wanted["model.embed_tokens.weight"] + update
    torch.testing.assert_close(merged_weights("base-tied", tmp_path / "run", tmp_path), wanted)


def test_it_names_no_base_so_the_spec_must(tmp_path):
    with pytest.raises(RefusedError, match="names no base"):
        find_base(FIXTURES / "tinker-experts" / "run", tmp_path)


@pytest.mark.parametrize("base", ["base-experts", "base-stacked"])
@pytest.mark.parametrize(
    "shapes",
    [((1, 2, 32), (4, 24, 2)), ((2, 2, 32), (3, 24, 2)), ((1, 2, 32), (3, 16, 2))],
    ids=["too many experts", "unequal counts", "too narrow"],
)
def test_experts_that_do_not_fit_are_refused(base, shapes, tmp_path):
    factors = zip("AB", map(torch.ones, shapes), strict=True)
    save_adapter(run := tmp_path / "run", {})
    tensors = {f"base_model.model.{MIXTURE}.w1.lora_{role}.weight": t for role, t in factors}
    save_file(tensors, run / "adapter_model.safetensors")
    with pytest.raises(RefusedError, match=r"no place in the base|does not fit"):
        check_step("merge", FIXTURES / base, adapter=run)


def test_nemotrons_split_projection_and_ungated_experts(tmp_path):
    model = architectures.tiny_model("nemotron_h")
    model.save_pretrained(base := tmp_path / "base")
    wanted, config = stored(base), model.config
    mamba, mixture = (
        next(name.removesuffix(end) for name in wanted if name.endswith(end))
        for end in (".in_proj.weight", ".0.up_proj.weight")
    )
    width, hidden = wanted[f"{mixture}.0.up_proj.weight"].shape
    count, inner = config.n_routed_experts, config.mamba_num_heads * config.mamba_head_dim
    shapes = {
        f"{mamba}.gate_proj": ((2, config.hidden_size), (inner, 2)),
        f"{mamba}.x_proj": ((2, config.hidden_size), (inner, 2)),
        f"{mixture}.w1": ((1, 2, hidden), (count, width, 2)),
        f"{mixture}.w2": ((count, 2, width), (1, hidden, 2)),
        f"{mixture}.w3": ((0,), (0,)),
    }
    as_tinkers = {name.replace("backbone.", "model."): pair for name, pair in shapes.items()}
    gate, x, ups, downs = save_adapter(tmp_path / "run", as_tinkers).values()

    wanted[f"{mamba}.in_proj.weight"][: 2 * inner] += torch.cat([gate, x])
    for expert in range(count):
        wanted[f"{mixture}.{expert}.up_proj.weight"] += ups[expert]
        wanted[f"{mixture}.{expert}.down_proj.weight"] += downs[expert]
    torch.testing.assert_close(merged_weights(base, tmp_path / "run", tmp_path), wanted)
