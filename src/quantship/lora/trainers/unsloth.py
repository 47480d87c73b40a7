"""Unsloth and Unsloth Studio, which add keys to PEFT's config and may repack fused experts."""

import re
from collections.abc import Iterator
from pathlib import Path

from quantship.checkpoint.conventions import leaf, text_config
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import Problem, refusal
from quantship.lora.trainers.entry import (
    QLoraConfig,
    Run,
    Settings,
    Tensors,
    Trainer,
    TrainerRecord,
    first_set,
    strings,
    table,
)
from quantship.lora.trainers.views import permuted, unflattened
from quantship.system.files import read_bytes

# The modules that it leaves in 16 bits when it rounds a base on loading.
_SKIPPED = """lm_head multi_modal_projector merger modality_projection mm_projector router mlp.gate
block_sparse_moe.gate moe.gate shared_expert_gate mamba audio_tower vision_tower visual
vision_embedder embed_vision embed_audio score classifier qa_outputs""".split()

_ADDED_ROWS = "unsloth_added_rows"
_WHOLE_TABLE = re.compile(r"(embed_tokens|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$")

_LAYOUT, _LAYOUTS = "lora_B_layout", "unsloth_fused_expert_lora"
_PEFTS, _GROUPED = "rank_major", "grouped_by_expert"
# Up to 2026.9.5 it grouped these families' factors by expert, and did not record that.
_ONCE_GROUPED = """deepseek_v3 ernie4_5_moe ernie4_5_vl_moe gemma4 glm4_moe glm4_moe_lite gpt_oss
lfm2_moe mixtral qwen3_5_moe qwen3_moe qwen3_next qwen3_vl_moe""".split()
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_UP = re.compile(r"(?P<module>.+?)(\.base_layer)*\.lora_B(\.default)?\.weight")
# To round gpt-oss, it holds each expert as two linears, and the router as one.
_GPT_OSS_EXPERT = re.compile(r"\.experts\.(gate_up_proj|down_proj)s\.(\d+)\.")


def _file(run: Run) -> Path:
    return run.folders[0] / "adapter_config.json"


def _is_unsloths(config: Settings) -> bool:
    keys = (*config, *table(config, "auto_mapping"))
    return config.get("revision") == "unsloth" or any(
        key == _LAYOUT or key.startswith("unsloth_") for key in keys
    )


def _read(run: Run) -> TrainerRecord | None:
    unrepeatable = dict(_unrepeatable(run))
    if not _is_unsloths(run.config) and not unrepeatable:
        return None
    in_4_bits = run.config.get("unsloth_load_in_4bit")
    if not isinstance(in_4_bits, bool):
        in_4_bits = run.config.get("unsloth_training_method") == "qlora"
    note = (
        "Unsloth saved this adapter before it recorded `lora_B_layout`, so its experts are read "
        "as Unsloth reads them. If it was trained with UNSLOTH_MOE_LORA_MERGED=1, add "
        f'"{_LAYOUT}": "{_PEFTS}" to its config'
    )
    return TrainerRecord(
        _file(run),
        qlora=QLoraConfig("nf4", skipped=tuple(_SKIPPED)) if in_4_bits else None,
        unrepeatable=unrepeatable,
        notes=(note,) if _predates_layouts(run.config) else (),
    )


def _unrepeatable(run: Run) -> Iterator[tuple[str, Problem]]:
    """With trainable tokens, it saves a recipe for new tokens' rows in place of the tables."""
    file = run.find("tokenizer_config.json")
    tables = {found[1] for key in run.tensors if (found := _WHOLE_TABLE.search(key))}
    if file and len(tables) < 2 and f'"{_ADDED_ROWS}"'.encode() in read_bytes(file):
        cause = f"`{_ADDED_ROWS}` gave the new tokens rows that the adapter does not hold"
        remedy = "Save it with `save_embedding_layers=True`, or merge it with Unsloth."
        yield _ADDED_ROWS, Problem(cause, str(file), remedy)


def _peft_config(config: Settings, run: Run) -> Settings:
    # Early releases signed the config there.
    return {**config, "revision": None} if config.get("revision") == "unsloth" else config


def _stated_layouts(config: Settings) -> set[str]:
    """The layouts that it recorded: for each parameter, or else one for them all."""
    for source in (config, table(config, "auto_mapping")):
        each = table(table(source, _LAYOUTS), "parameters")
        found = [table(each, name).get(_LAYOUT) for name in each] or [source.get(_LAYOUT)]
        if any(found):
            return set(map(str, found))
    return set()


def _predates_layouts(config: Settings) -> bool:
    is_signed = table(config, "auto_mapping").get("unsloth_fixed")
    return bool(is_signed and config.get("target_parameters") and not _stated_layouts(config))


def _is_grouped(run: Run) -> bool:
    if _predates_layouts(run.config):
        kinds = (config.get("model_type") for config in (run.base, text_config(run.base)))
        return any(str(kind).removesuffix("_text") in _ONCE_GROUPED for kind in kinds)
    layouts = _stated_layouts(run.config)
    if layouts not in (set(), {_PEFTS}, {_GROUPED}):
        raise refusal(
            f"quantship cannot honour `{_LAYOUT}: {' and '.join(sorted(layouts))}`",
            _file(run),
            "Load the adapter with a current Unsloth, and save it again.",
        )
    return layouts == {_GROUPED}


def _peft_tensors(tensors: Tensors, run: Run) -> Tensors:
    if run.base.get("model_type") == "gpt_oss":
        tensors = {_gpt_oss_name(key): tensor for key, tensor in tensors.items()}
    if not run.base or not _is_grouped(run):
        return tensors
    targets = strings(run.config, "target_parameters")
    mixtures = {"experts", *(leaf(t.rpartition(".")[0]) for t in targets if leaf(t) != "weight")}
    return {
        key: _rank_major(key, tensor, run)
        if (found := _UP.fullmatch(key)) and leaf(found["module"]) in mixtures
        else tensor
        for key, tensor in tensors.items()
    }


def _gpt_oss_name(key: str) -> str:
    return _GPT_OSS_EXPERT.sub(r".experts.\2.\1.", key).replace(".router.linear.", ".router.")


def _rank_major(key: str, up: StoredTensor, run: Run) -> StoredTensor:
    """View outputs x experts x rank, which may be stored as a matrix, in PEFT's order."""
    count, shape = first_set(text_config(run.base), *_EXPERT_COUNTS), up.info.shape
    if len(shape) == 2 and type(count) is int and count > 0 and not shape[1] % count:
        up = unflattened(up, count)
    elif len(shape) != 3:
        cause = f"`{_LAYOUT}` is {_GROUPED}, and {key} does not divide among the base's experts"
        raise refusal(cause, _file(run), "Check that `model` is the base that it was trained on.")
    return permuted(up, 0, 2, 1)


TRAINER = Trainer(
    "Unsloth",
    _read,
    harmless_keys=(
        *("unsloth_fixed", "unsloth_training_method", "unsloth_load_in_4bit", _LAYOUT, _LAYOUTS),
        *("unsloth_peft_converted", "unsloth_mlx_lora_module_paths", "base_model_commit_hash"),
    ),
    peft_config=_peft_config,
    peft_tensors=_peft_tensors,
)
