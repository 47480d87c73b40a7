"""What training changed in config.json, by the trainer's record or by a copy beside the adapter.

A saved copy differs from the base's in much that means nothing: defaults are filled in, and keys
are spelled anew. So where the two differ, transformers reads both, and its readings are compared.
"""

import copy
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from quantship.checkpoint.conventions import Config, find_embedding_and_head, text_config, tower
from quantship.checkpoint.description import ModelInfo, without_quantization
from quantship.checkpoint.folder import CONFIG
from quantship.errors import Problem
from quantship.lora.folders import run_folders
from quantship.lora.settings import rope
from quantship.lora.settings.setting import Setting
from quantship.lora.trainers.entry import TrainerRecord
from quantship.model.catalog import remembered
from quantship.model.kinds import task_of
from quantship.system.files import read_json
from quantship.system.text import shortened, value_text

_TEXT = ("text_config", "llm_config")
_TIED, _ROWS = "tie_word_embeddings", "vocab_size"
LENGTHS = (
    "max_position_embeddings",
    "seq_length",
    "n_positions",
    "model_max_length",
    "max_seq_len",
)
# These change the arithmetic, but no tensor's shape.
_APPLIED = re.compile(
    "|".join((*rope.KEYS, *LENGTHS))
    + r"|original_max_position_embeddings|rotary_(pct|emb_base)|use_(dynamic_ntk|logn_attn)"
    r"|(use_)?sliding_window(_pattern)?|max_window_layers|attention_chunk_size|is_causal"
    r"|\w+_softcapping|\w*norm_eps(ilon)?|hidden_act(ivation)?|activation_function|clip_qkv"
    r"|num_experts_per_tok|norm_topk_prob|routed_scaling_factor|query_pre_attn_scalar"
    r"|\w+_multiplier|logits?_scal(e|ing)|(image|video|audio|vision_\w+)_token_(id|index)"
    r"|vision_feature_select_strategy|image_grid_pinpoints|image_aspect_ratio|max_slice_nums"
)
# These steer only loading, training or output, or else are read elsewhere.
_HARMLESS = re.compile(
    r"_.*|\w*dtype|\w*version|\w*name_or_path|architectures|auto_map|model_type|unsloth_\w+"
    r"|(bos|eos|pad|sep|decoder_start)_token_id|id2label|label2id|num_labels|problem_type"
    r"|\w*dropout\w*|\w+_pdrop|\w*layerdrop|drop_path\w*|\w*jitter\w*|\w*loss\w*|init\w*|\w+_init_std"
    r"|use_cache|cache_implementation|output_(attentions|hidden_states|router_logits)|return_dict"
    r"|pretraining_tp|gradient_checkpointing|\w*_implementation|use_flash_att\w+|bf16|fp(16|32)"
    rf"|chunk_size_feed_forward|keys_to_ignore\w+|dequantized_from|{_TIED}|{_ROWS}"
)
# transformers takes any value for these, and fails only once the model runs.
_SIZES = re.compile("|".join((*LENGTHS, "rope_theta", "rope_local_base_freq", "sliding_window")))
_LEARNED_POSITIONS = re.compile(r"(^|\.)(wpe|embed_positions|position_embeddings)\.weight")
_WINDOWS = {"full_attention", "sliding_attention", "chunked_attention"}
_REMEDY = "Check that `model` is the base that it was trained on."


def saved_config(adapter: Path) -> Path | None:
    return next((f / CONFIG for f in run_folders(adapter) if (f / CONFIG).is_file()), None)


def config_settings(
    adapter: Path, record: TrainerRecord, base: ModelInfo, ignore: Collection[str]
) -> Iterator[Setting]:
    """Yield each way in which the config that training ran with differs from the base's."""
    before = _flat(base.config)
    stated: dict[str, Setting] = {}
    if record.config:
        given = {**text_config(base.config), **before}
        stated |= _stated(record.config(given), record.sources.get("config"), before)
    if file := saved_config(adapter):
        stated |= _stated(read_json(file), file, before)
        yield from _other_architecture(file, base)
    changes = {}
    for name, setting in stated.items():
        if name in ignore or (setting.file and setting.file.name in ignore):
            yield setting
        elif name == rope.SCALING and not rope.is_loadable(setting.value, before.get(name)):
            cause = f"transformers and vLLM cannot load `{name}: {_short(setting.value)}`"
            yield _refused(setting, cause, "Give it a known `rope_type` and a `factor`.")
        elif _SIZES.fullmatch(name) and not _is_size(setting.value, name):
            cause = f"`{name}` cannot be {_short(setting.value)}"
            yield _refused(setting, cause, "Use the file as the trainer saved it.")
        else:
            changes[name] = setting
    if changes:
        yield from _as_transformers_sees(changes, base)


def _flat(config: Config) -> dict[str, Any]:
    """The language model's settings by their bare names, and a tower's by dotted ones."""
    flat: dict[str, Any] = {}
    nested = (config[name] for name in _TEXT if isinstance(config.get(name), dict))
    for settings in (config, *nested):
        for key, value in rope.in_one_spelling(without_quantization(settings)).items():
            if key.endswith("_config") and isinstance(value, dict) and key not in _TEXT:
                flat |= {f"{key}.{inner}": each for inner, each in _flat(value).items()}
            elif key not in _TEXT and not _HARMLESS.fullmatch(key):
                flat[key] = int(value) if key in LENGTHS and _is_whole(value) else value
    return flat


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer()


def _is_size(value: object, name: str) -> bool:
    if name == "sliding_window" and value in (None, 0):
        return True
    kinds = (int,) if name in (*LENGTHS, "sliding_window") else (int, float)
    return type(value) in kinds and 0 < cast(float, value) < math.inf


def _stated(config: Config, file: Path | None, before: Config) -> dict[str, Setting]:
    flat = _flat(config)
    if rope.SCALING in flat:
        flat[rope.SCALING] = rope.keeping_sections(flat[rope.SCALING], before.get(rope.SCALING))
    return {name: Setting(name, v, file) for name, v in flat.items() if v != before.get(name)}


def _as_transformers_sees(changes: Mapping[str, Setting], base: ModelInfo) -> Iterator[Setting]:
    changed = with_config(base.config, {name: setting.value for name, setting in changes.items()})
    before, after = _reading(base, base.config), _reading(base, changed)
    if isinstance(before, str):  # its class is remote code
        before, after = base.config, changed
    elif isinstance(after, str):
        known = _flat(before)
        for setting in (s for s in changes.values() if known.get(s.name, s.value) != s.value):
            yield _refused(setting, f"transformers cannot load this `{setting.name}`: {after}")
        after = {**before, **{n: s.value for n, s in changes.items() if n not in known}}
    before, after = _flat(before), _flat(after)
    differing = {name: value for name, value in after.items() if value != before.get(name)}
    if "layer_types" in after and "layer_types" not in differing:  # which says it in full
        differing.pop("sliding_window_pattern", None)
    is_rescaled = rope.SCALING in differing or "dynamic" in str(after.get(rope.SCALING))
    file = next(iter(changes.values())).file  # of a setting that follows from another
    for name, value in differing.items():
        setting = Setting(name, value, changes[name].file if name in changes else file)
        was = before.get(name)
        if name in LENGTHS and _is_shorter(value, was) and not is_rescaled:
            yield replace(setting, remark=f"{value}, and the base's {was} computes the same")
        elif _is_applied(name, was, value, base):
            yield replace(setting, part="config")
        elif name in before or name.startswith(rope.PARAMETERS):
            cause = f"training ran with `{name}: {_short(value)}`, and the base has {_short(was)}"
            yield _refused(setting, cause)
        else:
            yield replace(setting, remark="not a setting of this model")


def _is_shorter(value: object, was: object) -> bool:
    return isinstance(value, int) and isinstance(was, int) and value < was


def _is_applied(name: str, was: Any, value: Any, base: ModelInfo) -> bool:
    if name in LENGTHS:
        return not any(_LEARNED_POSITIONS.search(n) for n in base.tensors if tower(n) == "language")
    if name == "layer_types" and isinstance(was, list) and isinstance(value, list):
        pairs = zip(was, value, strict=False)
        return len(was) == len(value) and all(a == b or {a, b} <= _WINDOWS for a, b in pairs)
    return bool(_APPLIED.fullmatch(name.rpartition(".")[2]))


def _reading(base: ModelInfo, config: Config) -> Config | str:
    """The config as transformers has it once loaded, or why it cannot load it."""
    settings = without_quantization(config)

    def read() -> object:
        import transformers

        try:
            kind = transformers.CONFIG_MAPPING[str(settings.get("model_type"))]
            loaded = kind.from_dict(kind._decode_special_floats(copy.deepcopy(settings)))
            return json.loads(loaded.to_json_string(use_diff=False))
        except Exception as error:  # its validators raise many kinds
            return shortened(" ".join(str(error).split()), 200)

    found: Config | str = json.loads(remembered(base, f"reading {json.dumps(settings)}", read))
    return found


def _other_architecture(file: Path, merged: ModelInfo) -> Iterator[Setting]:
    """Yield the differences that show in the merged model's tensors, and not in its config."""
    saved = read_json(file)
    parts = [saved, *(saved[name] for name in _TEXT if isinstance(saved.get(name), dict))]
    kind, own = saved.get("model_type"), merged.config.get("model_type")
    if kind and own and kind not in (own, f"{own}_text", text_config(merged.config)["model_type"]):
        cause = f"training ran with `model_type: {kind}`, and the base is {own}"
        yield _refused(Setting("model_type", kind, file), cause)
    if not (tables := find_embedding_and_head(merged.tensors)):
        return
    remedy = "Save the adapter again with `save_embedding_layers=True`."
    rows, stated = merged.tensors[f"{tables[0]}.weight"].shape[0], parts[-1].get(_ROWS)
    if _is_shorter(rows, stated):
        cause = f"training ran with `{_ROWS}: {stated}`, and only {rows} rows were saved"
        yield _refused(Setting(_ROWS, stated, file), cause, remedy)
    ties = [bool(part[_TIED]) for part in parts if _TIED in part]
    lacks_head = task_of(merged) == "generate" and f"{tables[1]}.weight" not in merged.tensors
    if ties and not any(ties) and lacks_head:
        cause = f"training ran with `{_TIED}: false`, and its head was not saved"
        yield _refused(Setting(_TIED, False, file), cause, remedy)


def _refused(setting: Setting, cause: str, remedy: str = _REMEDY) -> Setting:
    return replace(setting, problem=Problem(cause, str(setting.file or ""), remedy))


def _short(value: object) -> str:
    return shortened(value_text(value), 80)


def with_config(config: Config, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Set each key, as `_flat` names it, in the places and the spelling that this config has."""
    changed = dict(config)
    for name, value in changes.items():
        changed = _with_key(changed, name, value)
    return changed


def _with_key(config: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    outer, is_nested, inner = name.partition(".")
    if is_nested and outer.endswith("_config"):
        return config | {outer: _with_key(config.get(outer) or {}, inner, value)}
    is_here = name in config or (name in rope.KEYS and rope.PARAMETERS in config)
    text = next((key for key in _TEXT if isinstance(config.get(key), dict)), None)
    if text and (name in config[text] or name in rope.KEYS or not is_here):
        config = config | {text: _with_key(config[text], name, value)}
    if text and not is_here:
        return config
    return rope.with_rope(config, name, value) if name in rope.KEYS else config | {name: value}
