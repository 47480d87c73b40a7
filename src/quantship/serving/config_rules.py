"""Rules for a checkpoint's format, config and side files, the same at any tensor-parallel size."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from quantship.checkpoint.conventions import canonical_name, leaf, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.packed import PER_CHANNEL, Packing
from quantship.errors import Problem
from quantship.model.families import Family, routers, units
from quantship.serving.versions import NO_FLOAT16, Rules
from quantship.system.files import read_bytes, read_json
from quantship.system.text import listed

_OLD_KEYS = {"bits": "w_bit", "group_size": "q_group_size"}
_FUSED = {"attention": "qkv_proj", "mlp": "gate_up_proj"}
_LAST_WORD = "Goodbye"


def format_problems(model: ModelInfo, rules: Rules) -> Iterator[Problem]:
    """Yield the reasons that vLLM cannot read the format, or its `quantization_config`."""
    declared, vllm = model.declared, f"vLLM {rules.version}"
    for warning in model.warnings:
        yield Problem(warning, "config.json", code="config")
    if (
        declared
        and model.packed
        and not model.config.keys()
        & {
            "quantization_config",
            "compression_config",
        }
    ):
        cause = "it has no `quantization_config`, and vLLM does not look in the file beside it"
        yield Problem(cause, "config.json", code="config")
    for packing in dict.fromkeys(model.packed.values()):
        if reason := unsupported_reason(packing, rules):
            yield Problem(f"{vllm} {reason}", code="format")
        if not (allowed := rules.formats.get(packing.format)):
            continue
        flagged = declared.get("desc_act") or "weight_g_idx" in packing.parts
        if flagged and packing.scheme.group_size != PER_CHANNEL and not allowed.desc_act:
            yield Problem(f"{vllm} does not serve grouped `desc_act`", code="desc-act")
        keys = ("quant_method", *allowed.config_keys) if declared else ()
        if absent := [key for key in keys if not {key, _OLD_KEYS.get(key)} & declared.keys()]:
            cause = f"its `quantization_config` lacks {listed(absent)}"
            yield Problem(cause, "config.json", code="config")


def reorders_columns(model: ModelInfo) -> bool:
    """Whether the config or the tensors' names say that groups are not runs of columns."""
    flagged = model.declared.get("desc_act") and not model.declared.get("static_groups")
    return any(
        (flagged or "weight_g_idx" in packing.parts) and packing.scheme.group_size != PER_CHANNEL
        for packing in set(model.packed.values())
    )


def unsupported_reason(packing: Packing, rules: Rules) -> str | None:
    """Say why vLLM cannot serve this packing, or return None if it can."""
    scheme, allowed = packing.scheme, rules.formats.get(packing.format)
    if not allowed:
        return f"does not serve {packing.format} without a plugin, and never across GPUs"
    if scheme.bits not in allowed.bits:
        return f"does not serve {scheme.bits}-bit {packing.format}"
    if allowed.groups and scheme.group_size not in allowed.groups:
        return f"takes groups of {listed(allowed.groups)}, not {scheme.group_size}"
    if not scheme.symmetric and scheme.bits not in allowed.asymmetric:
        return f"serves {scheme.bits}-bit {packing.format} only if it is symmetric"
    if packing.variant == "gemv":
        return "would misread GEMV AWQ as GEMM"
    if packing.variant == "gptq_v2" and allowed.asymmetric:  # else it ignores the zero points
        return "would misread version-2 zero points as version 1"
    return None


def selection_problems(model: ModelInfo, family: Family, rules: Rules) -> Iterator[Problem]:
    """Yield a problem wherever vLLM would expect a packed layer to be dense, or the reverse."""
    if not model.packed:
        return
    fused: dict[str, list[str]] = defaultdict(list)  # by vLLM's name for the module
    for unit in units(model, family):
        mixture, is_expert, _ = unit.module.partition(".experts.")
        if is_expert:
            fused[f"{mixture}.experts"] += (*unit.input_paths, unit.output_path)
        else:
            fused[f"{unit.module}.{_FUSED[unit.kind]}"] += unit.input_paths
            fused[unit.output_path].append(unit.output_path)
    fused |= {module: [module] for module in _beside_the_layers(model, family)}
    format = next(iter(model.packed.values())).format
    for name, members in fused.items():
        dense = [member for member in members if member not in model.packed]
        if dense and len(dense) < len(members):
            cause = f"vLLM fuses this with {listed(map(leaf, members), 3)}, but it is not quantized"
            yield Problem(cause, dense[0], code="fused")
        elif model.declared and not model.warnings:
            # Of thousands of experts, vLLM asks about the first.
            expected = _expects_packed(format, model.declared, name, members[:3], rules)
            if expected - {not dense}:
                said, held = ("packed", "is not") if dense else ("in 16 bits", "is packed")
                cause = f"by the config's skip list vLLM {rules.version} expects this {said}"
                yield Problem(f"{cause}, but it {held}", members[0], code="skip-list")


def _beside_the_layers(model: ModelInfo, family: Family) -> Iterator[str]:
    """Yield the routers and tower linears, which vLLM would also take for quantized."""
    if model.config["model_type"] != "mixtral":
        yield from routers(model, family)
    for name, tensor in model.tensors.items():
        if (
            len(tensor.shape) == 2
            and family.in_a_tower(name)
            and re.search(r"\.0\..*weight$", name)
        ):
            yield name.removesuffix(".weight")


def _expects_packed(
    format: str, declared: Mapping[str, Any], fused: str, members: Sequence[str], rules: Rules
) -> set[bool]:
    """Return whether vLLM expects each member packed, or nothing where it goes by the tensors."""
    is_experts = fused.endswith(".experts")
    if format in rules.formats and not rules.formats[format].can_skip:
        return {True}
    if format == "awq":
        skipped = declared.get("modules_to_not_convert") or []
        if not skipped and rules.skips_by_tensors:
            return set()
        # It matches by substring, so `mlp.gate` also hits `mlp.gate_up_proj`.
        asked = [fused] if is_experts or not rules.skips_by_tensors else members
        return {not any(word in fused or word in name for word in skipped) for name in asked}
    if format == "gptq":
        rule = next((p for p in declared.get("dynamic") or {} if _matches(p, fused)), "")
        if rule.startswith("-:"):
            return {False}
        rows = declared.get("modules_in_block_to_quantize") or []
        words = [word for row in rows for word in (row if isinstance(row, list) else [row])]
        return {any(w in name for w in words) for name in members if words and not is_experts}
    if format == "compressed-tensors":
        ignored = declared.get("ignore") or []
        groups = (declared.get("config_groups") or {}).values()
        targets = [target for group in groups for target in group.get("targets") or []]
        return {
            not _is_listed(name, ignored) and ("Linear" in targets or _is_listed(name, targets))
            for name in members
        }
    return set()


def _is_listed(module: str, entries: Sequence[str]) -> bool:
    """Whether an entry matches the module. Like vLLM, this ignores a wrapper's prefix."""
    return any(
        _matches(entry, module)
        if entry.startswith("re:")
        else canonical_name(entry) == canonical_name(module)
        for entry in entries
    )


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(re.match(re.sub(r"^(re|[+-]):", "", pattern), module))
    except re.error:
        return False


def side_file_warnings(model: ModelInfo, rules: Rules) -> Iterator[str]:
    """Yield warnings about config and tokenizer files that load and then misbehave."""
    config, tokenizer = text_config(model.config), _settings(model, "tokenizer_config.json")
    dtype = config.get("dtype") or config.get("torch_dtype")
    if dtype == "float32":
        yield "the config says float32, and vLLM will round it to 16 bits"
    if dtype == "float16" and model.config.get("model_type") in NO_FLOAT16:
        yield "vLLM does not run this family in float16, and will cast it to bfloat16"
    if not rules.reads_transformers_5:
        if "rope_parameters" in config and "rope_theta" not in config:
            yield (
                f"vLLM {rules.version} ignores the `rope_parameters` that transformers 5 wrote, "
                "and may give wrong answers. Add `rope_theta` and `rope_scaling` to config.json."
            )
        if isinstance(tokenizer.get("extra_special_tokens"), list):
            yield (
                f"vLLM {rules.version} cannot read the list that transformers 5 wrote as "
                "`extra_special_tokens`. Rename it `additional_special_tokens`."
            )
    if token := _end_that_does_not_stop(model, tokenizer):
        yield (
            f"the chat template ends a turn with {token}, which is no stop token, so replies will "
            "run on. Add its id to `eos_token_id` in generation_config.json."
        )


def _settings(model: ModelInfo, name: str) -> dict[str, Any]:
    path = model.side_files.get(name)
    return read_json(path) if path and path.name == name and path.exists() else {}


def _end_that_does_not_stop(model: ModelInfo, tokenizer: Mapping[str, Any]) -> str | None:
    """Return the token that ends a turn in the chat template, if it is no stop token."""
    eos = tokenizer.get("eos_token")
    eos = eos.get("content") if isinstance(eos, dict) else eos
    ending = _after_a_reply(model, tokenizer, eos or "").strip()
    if not ending or (eos and ending.startswith(eos)):
        return None
    decoder = tokenizer.get("added_tokens_decoder")
    added = {token["content"]: int(id) for id, token in (decoder or {}).items()} or {
        token["content"]: token["id"]
        for token in _settings(model, "tokenizer.json").get("added_tokens") or []
    }
    stops: list[object] = []
    for settings in (text_config(model.config), _settings(model, "generation_config.json")):
        ids = settings.get("eos_token_id")
        stops += ids if isinstance(ids, list) else [ids]
    return next((t for t, id in added.items() if ending.startswith(t) and id not in stops), None)


def _after_a_reply(model: ModelInfo, tokenizer: Mapping[str, Any], eos: str) -> str:
    template = _settings(model, "chat_template.json").get("chat_template")
    template = template or tokenizer.get("chat_template")
    if (file := model.side_files.get("chat_template.jinja")) and file.exists():
        template = read_bytes(file).decode(errors="replace") if file.suffix == ".jinja" else None
    if isinstance(template, str):
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _LAST_WORD}]
        with suppress(Exception):  # it needs transformers' helpers; `smoke` checks those that do
            render = ImmutableSandboxedEnvironment().from_string(template).render
            text = render(messages=chat, eos_token=eos, bos_token="")
            return text.rpartition(_LAST_WORD)[2] if _LAST_WORD in text else ""
    return ""
