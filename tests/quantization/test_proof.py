"""What `quantize` shows on a few tokens before it trusts a structure, or folds a scale."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaModel
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import FailedError
from quantship.model.batches import TokenRow
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import silent
from quantship.quantization.proof import prove_replay

from support import architectures, models
from support.steps import check_step, run_step


def quantize(model, tmp_path):
    rows = str(models.write_ids(tmp_path / "rows", models.token_rows()))
    return run_step(
        "quantize", models.save_model(model, tmp_path / "base"), tmp_path, calibration=rows
    )


def test_a_model_that_does_more_than_its_structure_says_is_stopped(tmp_path, monkeypatch):
    forward = LlamaModel.forward

    def with_a_long_skip(self, *args, **kwargs):
        early = []
        with (
            self.layers[0].register_forward_hook(lambda _, __, output: early.append(output)),
            self.layers[2].register_forward_pre_hook(lambda _, given: given[0] + early[0]),
        ):
            return forward(self, *args, **kwargs)

    monkeypatch.setattr(LlamaModel, "forward", with_a_long_skip)
    with pytest.raises(FailedError, match=r"layers\.2: replaying .* differ from its own by"):
        quantize(models.make_model(num_hidden_layers=3), tmp_path)


def test_experts_that_compute_something_else_are_stopped(tmp_path, monkeypatch):
    forward = MixtralExperts.forward
    monkeypatch.setattr(MixtralExperts, "forward", lambda s, x, i, w: 2 * forward(s, x, i, w))
    with pytest.raises(FailedError, match=r"layers\.0\..*experts: replaying .* expert outputs"):
        quantize(models.make_model("mixtral"), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        # The norm before the shared expert feeds the router too.
        (
            "glm4_moe",
            {
                "q_proj": "input_layernorm",
                "o_proj": "v_proj",
                "down_proj": "up_proj",
                "experts": "up_proj",
            },
        ),
        # Its experts clamp what the up projection gives.
        ("gpt_oss", {"q_proj": "input_layernorm", "o_proj": "v_proj"}),
        # Its norms follow the sublayers.
        ("olmo3", {"o_proj": "v_proj", "down_proj": "up_proj"}),
        # Its MLP has no gate, so all that the up projection gives is squared.
        (
            "arcee",
            {
                "q_proj": "input_layernorm",
                "o_proj": "v_proj",
                "up_proj": "post_attention_layernorm",
            },
        ),
    ],
)
def test_a_scale_is_folded_only_where_that_is_exact(tmp_path, model_type, expected):
    base = Checkpoint(models.save_model(architectures.tiny_model(model_type), tmp_path))
    model = StreamedModel(base.dense(), Workspace(torch.device("cpu"), tmp_path))
    rows = [TokenRow(tuple(range(5, 21)), "")]
    folds = prove_replay(model, rows, set(model.structure.linears), silent)
    last = lambda name: name.rpartition(".")[2]  # noqa: E731
    assert {last(n): last(fold.name) for n, fold in folds.items() if ".1." in n} == expected


@pytest.mark.slow
@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("model_type", "shared", "unquantized"),
    [
        ("glm4_moe", ["shared_experts.gate_proj"], ["gate"]),
        ("gpt_oss", [], ["router"]),
        ("llama4", ["shared_expert.gate_proj"], ["router"]),
        ("qwen3_next", ["shared_expert.gate_proj"], ["gate", "shared_expert_gate"]),
    ],
)
def test_a_mixtures_norm_is_folded_with_all_that_reads_it(
    tmp_path, model_type, shared, unquantized
):
    base = Checkpoint(models.save_model(architectures.tiny_model(model_type), tmp_path))
    model = StreamedModel(base.dense(), Workspace(torch.device("cpu"), tmp_path))
    packed = check_step("quantize", base.path, scheme="FP8_DYNAMIC", method="rtn").model.packed
    folds = prove_replay(model, [TokenRow(tuple(range(5, 21)), "")], packed, silent, packed)
    mixture = list(model.structure.mixtures)[-1]
    fold, around = folds[mixture.linears[0]], mixture.name.removesuffix("experts")
    assert fold.path == "post_attention_layernorm"
    assert sorted(n for n, _ in fold.unquantized) == [f"{around}{n}.weight" for n in unquantized]
    readers = [mixture.linears[0], *(around + name for name in shared)]
    assert [name for name, each in folds.items() if each == fold] == readers
