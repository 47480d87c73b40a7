"""MLX-LM, which shares only the name of its config with PEFT.

That config is the run's arguments. A linear gains `scale * (lora_a @ lora_b).T`, an embedding
`scale * lora_a @ lora_b`, and a stack of experts `scale * lora_b @ lora_a`.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from quantship.checkpoint.conventions import leaf, text_config
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import RefusedError, refusal
from quantship.lora.trainers.entry import (
    Run,
    Settings,
    Tensors,
    Trainer,
    TrainerRecord,
    first_string,
    strings,
    table,
)
from quantship.lora.trainers.views import permuted, unbound

_WEIGHTS = "adapters.safetensors"
_LARGEST = 2**53  # JSON's integers may be too large for a float
_ARGUMENTS = """model train fine_tune_type optimizer optimizer_config data hf_dataset seed
num_layers lora_layers batch_size iters val_batches learning_rate lr_schedule steps_per_report
steps_per_eval resume_adapter_file adapter_path save_every test test_batches max_seq_length config
grad_checkpoint grad_accumulation_steps clear_cache_threshold lora_parameters mask_prompt report_to
wandb project_name trust_remote_code prompt_feature completion_feature text_feature
chat_feature""".split()
# What Unsloth adds when it trains with MLX. MLX-LM reads none of it.
_UNSLOTHS = "rank scale dropout max_steps use_cce base_model_revision".split()
_COLUMNS = {
    "prompt_feature": "prompt",
    "completion_feature": "completion",
    "text_feature": "text",
    "chat_feature": "messages",
}

_EMBEDDINGS = ("embed_tokens", "wte", "embed_in", "embeddings", "tok_embeddings", "word_embeddings")
_STACK = re.compile(r"(?P<block>.+?)\.(switch_mlp|experts(\.switch_glu)?)\.(?P<linear>\w+)")
_UNGATED = {"fc1": "up_proj", "fc2": "down_proj"}
_ROLES = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}
# By the base's type: the tensors that MLX-LM scales, shifts or reorders as it loads them.
_REWRITTEN = {
    "baichuan_m1": r"lm_head",
    "bailing_moe": r"lm_head",
    "bailing_moe_linear": r"lm_head",
    "falcon_h1": r".",
    "muse_spark": r"\.[qk]_proj\.|norm\.weight",
    "qwen3_5": r"norm\.weight",
    "qwen3_5_moe": r"norm\.weight",
    "qwen3_next": r"norm\.weight",
    "step3p5": r"norm\.weight",
    **dict.fromkeys(("gpt2", "dbrx"), r"\.weight"),
}


def _is_mlx(run: Run) -> bool:
    is_its_file = any(tensor.file == _WEIGHTS for tensor in run.tensors.values())
    return is_its_file or "lora_parameters" in run.config


def _file(run: Run) -> Path:
    return run.folders[0] / "adapter_config.json"


def _read(run: Run) -> TrainerRecord | None:
    if not _is_mlx(run):
        return None
    config, data = run.config, strings(run.config, "data")
    return TrainerRecord(
        _file(run),
        bases=strings(config, "model"),
        revision=first_string(config, "base_model_revision"),
        training_data=tuple(f"{folder}/train.jsonl" for folder in data),
        held_out_data=tuple(f"{d}/{name}.jsonl" for d in data for name in ("valid", "test")),
        columns={ours: name for key, ours in _COLUMNS.items() for name in strings(config, key)},
        project=first_string(config, "project_name", "wandb"),
    )


def _peft_config(config: Settings, run: Run) -> Settings:
    if not _is_mlx(run):
        return config
    kind = config.get("fine_tune_type") or ("dora" if config.get("use_dora") else "lora")
    if kind not in ("lora", "dora", "full"):
        raise _unsound(run, f"`fine_tune_type` cannot be {kind!r}")
    # `full` saves whole tensors, which have neither.
    rank, scale = (1, 1.0) if kind == "full" else _rank_and_scale(run)
    return {
        **{k: v for k, v in config.items() if k not in _ARGUMENTS and k not in _UNSLOTHS},
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": scale * rank,
        "use_dora": kind == "dora",
        "ensure_weight_tying": True,
        **dict.fromkeys(("use_rslora", "rank_pattern", "alpha_pattern")),  # MLX-LM ignores them
    }


def _rank_and_scale(run: Run) -> tuple[int, float]:
    given = table(run.config, "lora_parameters")
    rank, scale, alpha = given.get("rank"), given.get("scale"), given.get("alpha")
    is_scale = isinstance(scale, int | float) and abs(scale) < _LARGEST
    if type(rank) is not int or not 0 < rank < _LARGEST or not is_scale:
        raise _unsound(run, "`lora_parameters` needs a `rank` and a `scale`")
    # Later releases keep an `alpha` that the user gave, and ignore it.
    is_early = "lora_layers" in run.config and "fine_tune_type" not in run.config
    if is_early and alpha not in (None, rank):
        raise refusal(
            "`lora_parameters` has an `alpha`. Early releases of MLX-LM multiplied `scale` by "
            "alpha / rank, later ones do not, and the config does not say which trained it",
            _file(run),
            "Remove `alpha`, and set `scale` to the whole factor that training used.",
        )
    return rank, given["scale"]


def _unsound(run: Run, cause: str) -> RefusedError:
    return refusal(cause, _file(run), "Use the file as MLX-LM saved it.")


def _peft_tensors(tensors: Tensors, run: Run) -> Tensors:
    if not _is_mlx(run):
        return tensors
    _check_loaded_as_stored(tensors, run)
    found = dict(item for key, tensor in tensors.items() for item in _as_peft(key, tensor))
    # A tied embedding is the head too, with its update. transformers ties unless told not to.
    ties = {**run.base, **text_config(run.base)}.get("tie_word_embeddings", True)
    if ties and not any("lm_head." in key for key in found):
        for key, tensor in list(found.items()):
            module, is_factor, role = key.partition(".lora_")
            if is_factor and leaf(module) in _EMBEDDINGS:
                found[f"lm_head.lora_{role}"] = tensor
    return found


def _as_peft(key: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    module, _, part = key.rpartition(".")
    role, axes = _ROLES.get(part, part), len(tensor.info.shape)
    if (stack := _STACK.fullmatch(module)) and axes == (2 if part == "bias" else 3):
        linear = _UNGATED.get(stack["linear"], stack["linear"])
        for expert, one in enumerate(unbound(tensor)):
            yield f"{stack['block']}.experts.{expert}.{linear}.{role}", one
    elif part in ("lora_a", "lora_b") and leaf(module) in _EMBEDDINGS:
        # As a linear whose outputs are the tokens, so that DoRA too scales each token's row.
        yield f"{module}.{_ROLES['lora_b' if part == 'lora_a' else 'lora_a']}", tensor
    elif part in ("lora_a", "lora_b") and axes == 2:
        yield f"{module}.{role}", permuted(tensor, 1, 0)
    elif part == "weight" and axes == 3:  # a convolution, which has its channels last
        yield key, permuted(tensor, 0, 2, 1)
    else:
        yield f"{module}.{role}" if module else key, tensor


def _check_loaded_as_stored(tensors: Tensors, run: Run) -> None:
    kind = str(run.base.get("model_type")).removesuffix("_text")
    pattern = _REWRITTEN.get(kind)
    if key := next((key for key in tensors if pattern and re.search(pattern, key)), None):
        raise refusal(
            f"MLX-LM rewrites some weights of {kind} as it loads them, so {key} does not fit the "
            "base as it is stored",
            run.folders[0] / _WEIGHTS,
            "Serve this fine-tune with MLX-LM, or train it with a trainer that is built on PEFT.",
        )


TRAINER = Trainer(
    "MLX-LM",
    _read,
    weights=(_WEIGHTS,),
    not_the_model=(f"[0-9]*_{_WEIGHTS}",),  # saves by step; the newest is also in the main file
    peft_config=_peft_config,
    peft_tensors=_peft_tensors,
)
