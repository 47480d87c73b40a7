"""Warnings about the files beside the weights, which load and then misbehave."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.serving.versions import NO_FLOAT16, Rules
from quantship.system.files import read_bytes, read_json

_LAST_WORD = "Goodbye"


def side_file_warnings(model: ModelInfo, rules: Rules) -> Iterator[str]:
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
