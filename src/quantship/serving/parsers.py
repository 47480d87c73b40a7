"""Which of vLLM's parsers read a model's tool calls and reasoning, by its chat template."""
# ruff: noqa: RUF001 - DeepSeek's markers have wide bars

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

# Each parser, with all the markers that show its format in a template. The first that fits wins.
Markers = Sequence[tuple[str, tuple[str, ...]]]

TOOL_CALL_PARSERS: Markers = (
    ("openai", ("<|channel|>", "commentary")),
    ("gemma4", ("<|tool_call>",)),
    ("functiongemma", ("<start_function_call>",)),
    ("seed_oss", ("<seed:tool_call>",)),
    ("minimax_m2", ("<minimax:tool_call>",)),
    ("longcat", ("<longcat_tool_call>",)),
    ("kimi_k2", ("<|tool_calls_section_begin|>",)),
    # R1's distillations write these too, but take no `tools`, and lack the parser's tokens.
    ("deepseek_v3", ("<｜tool▁calls▁begin｜>", "tools", "```json")),
    ("deepseek_v31", ("<｜tool▁calls▁begin｜>", "tools")),
    ("deepseek_v41", ("｜DSML｜ calls",)),
    ("deepseek_v32", ("｜DSML｜", "function_calls")),
    ("deepseek_v4", ("｜DSML｜",)),
    ("step3", ("<｜tool_calls_begin｜>",)),
    ("lfm2", ("<|tool_call_start|>",)),
    ("lfm2", ("<|tool_list_start|>",)),
    ("apertus", ("<|tools_prefix|>",)),
    ("inkling", ("<|content_invoke_tool_json|>",)),
    ("muse", ("<atem:function_calls>",)),
    ("olmo3", ("<function_calls>", "<functions>")),
    ("mistral", ("[TOOL_CALLS]",)),
    ("poolside_v1", ("<tool_call>", "<arg_key>", "<assistant>")),
    ("glm47", ("<tool_call>", "<arg_key>")),
    ("qwen3_coder", ("<tool_call>", "<function=")),
    ("granite4", ("<tool_call>", "</tool_call>", "<|start_of_role|>")),
    ("granite", ("<|start_of_role|>", "<|tool_call|>")),
    ("ernie45", ("<tool_call>", "<response>")),
    ("hermes", ("<tool_call>", "</tool_call>")),
    ("llama4_pythonic", ("<|header_start|>", "<|python_start|>")),
    ("llama3_json", ("<|start_header_id|>", "ipython")),
)
REASONING_PARSERS: Markers = (
    ("openai_gptoss", ("<|channel|>", "analysis")),
    ("gemma4", ("<|channel>",)),
    ("seed_oss", ("<seed:think>",)),
    ("minimax_m3", ("<mm:think>",)),
    ("mistral", ("[THINK]",)),
    ("minimax_m2", ("</think>", "<minimax:tool_call>")),
    ("kimi_k2", ("</think>", "<|im_middle|>")),
    ("glm47", ("</think>", "[gMASK]")),
    ("ernie45", ("</think>", "<response>")),
    ("olmo3", ("<think>", "<functions>")),
    ("deepseek_v41", ("</think>", "｜DSML｜ calls")),
    ("inkling", ("<|content_thinking|>",)),
    ("muse", ("<atem:function_calls>",)),
    ("poolside_v1", ("</think>", "<arg_key>", "<assistant>")),
    ("nemotron_v3", ("</think>", "truncate_history_thinking")),
)
# What is left in a reply when the parser did not take its call.
TOOL_CALL_MARKUP = re.compile(
    r"<\|?(\w+[:_])?(tool_calls?|function_calls?)(_\w+)?\|?>|<｜tool.calls.begin｜>"
    r"|\[TOOL_CALLS\]|<function=|<\|python_tag\|>"
)


def tool_call_parser(template: str) -> str | None:
    return _first_fitting(TOOL_CALL_PARSERS, template)


def reasoning_parser(template: str, was_taught: bool, has_tokens: bool) -> str | None:
    """Return the parser for a template's reasoning, if the model is sure to reason.

    A parser that waits for `</think>` takes all of a plain answer for reasoning, and some models
    that never think share the template of one that does. `was_taught` says that this one thinks,
    and `has_tokens` that the tags are single tokens, without which deepseek_r1 does not start.
    """
    if (of_family := _first_fitting(REASONING_PARSERS, template)) or not has_think_tags(template):
        return of_family
    switches = [dict.fromkeys(("enable_thinking", "thinking"), is_on) for is_on in (True, False)]
    default, on, off = (_prompt(template, kwargs) for kwargs in ({}, *switches))
    if on != off:
        # Where no request says, qwen3 expects reasoning unless a ChatML prompt has closed it.
        return "qwen3" if default != off or "<|im_start|>" in default else "deepseek_v3"
    if was_taught or default.rstrip().endswith("<think>"):
        return "deepseek_r1" if has_tokens else "qwen3"
    return None


def has_think_tags(template: str) -> bool:
    return "<think>" in template or "</think>" in template


def _prompt(template: str, kwargs: Mapping[str, bool]) -> str:
    """Render the prompt for a greeting. It is empty if the template fails."""
    from transformers.utils.chat_template_utils import render_jinja_template

    variables: dict[str, Any] = {"bos_token": "", "eos_token": "", **kwargs}
    chats = [[{"role": "user", "content": "Hi"}]]
    with suppress(Exception):  # a template is a program, and may raise anything
        prompts = render_jinja_template(
            chats, chat_template=template, add_generation_prompt=True, **variables
        )[0]
        return str(prompts[0])
    return ""


def _first_fitting(table: Markers, template: str) -> str | None:
    template = re.sub(r"\{#.*?#\}", "", template, flags=re.DOTALL)  # comments
    return next((name for name, markers in table if all(m in template for m in markers)), None)
