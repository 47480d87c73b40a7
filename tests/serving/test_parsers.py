"""Choosing vLLM's parsers by a chat template."""
# ruff: noqa: RUF001 - DeepSeek's markers have wide bars

import json
import os
import subprocess

import pytest

from quantship.progress import silent
from quantship.serving import VLLM
from quantship.serving.options import known_options
from quantship.serving.parsers import (
    REASONING_PARSERS,
    TOOL_CALL_PARSERS,
    reasoning_parser,
    tool_call_parser,
)

from support.installing import ROOT

ARGUMENTS = '{"city": "Oslo"}'
JSON = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
XML = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"
PAIRS = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
INVOKE = '<invoke name="weather"><parameter name="city">Oslo</parameter></invoke>'


def deepseek(call):
    return (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    )


def dsml(outer, gap=""):
    value = f'<｜DSML｜{gap}parameter name="city" string="true">Oslo</｜DSML｜{gap}parameter>'
    call = f'<｜DSML｜{gap}invoke name="weather">\n{value}\n</｜DSML｜{gap}invoke>'
    return f"<｜DSML｜{outer}>\n{call}\n</｜DSML｜{outer}>"


# By parser: a reply in its family's format, and what else that family's template holds.
CALLS = {
    "hermes": (f"<tool_call>\n{JSON}\n</tool_call>", ""),
    "qwen3_coder": (f"<tool_call>\n{XML}\n</tool_call>", ""),
    "seed_oss": (f"<seed:tool_call>\n{XML}\n</seed:tool_call>", ""),
    "glm47": (PAIRS, "[gMASK]"),
    "poolside_v1": (PAIRS.replace("weather", "weather\n"), "<assistant>"),
    "llama3_json": (JSON.replace("arguments", "parameters"), "<|start_header_id|>ipython"),
    "llama4_pythonic": ('[weather(city="Oslo")]', "<|header_start|><|python_start|>"),
    "mistral": (f"[TOOL_CALLS][{JSON}]", ""),
    "gemma4": ('<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>', ""),
    "functiongemma": (
        "<start_function_call>call:weather{city:<escape>Oslo<escape>}<end_function_call>",
        "",
    ),
    "granite": (f"<|tool_call|>[{JSON}]", "<|start_of_role|>"),
    "granite4": (f"<tool_call>\n{JSON}\n</tool_call>", "<|start_of_role|>"),
    "ernie45": (f"<tool_call>\n{JSON}\n</tool_call>", "<response></think>"),
    "longcat": (f"<longcat_tool_call>\n{JSON}\n</longcat_tool_call>", ""),
    "minimax_m2": (f"<minimax:tool_call>{INVOKE}</minimax:tool_call>", ""),
    "lfm2": ('<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|>', ""),
    "olmo3": ('<function_calls>weather(city="Oslo")</function_calls>', "<functions>"),
    "apertus": (f'<|tools_prefix|>[{{"weather": {ARGUMENTS}}}]<|tools_suffix|>', ""),
    "deepseek_v3": (deepseek(f"function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```"), "tools"),
    "deepseek_v31": (deepseek(f"weather<｜tool▁sep｜>{ARGUMENTS}"), "tools"),
    "deepseek_v32": (dsml("function_calls"), ""),
    "deepseek_v4": (dsml("tool_calls"), ""),
    "deepseek_v41": (dsml(" calls", " "), ""),
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
        "",
    ),
}
THOUGHT = "<think>hm</think>Red."
THOUGHTS = {
    "seed_oss": ("<seed:think>hm</seed:think>Red.", ""),
    "minimax_m3": ("<mm:think>hm</mm:think>Red.", ""),
    "mistral": ("[THINK]hm[/THINK]Red.", "[TOOL_CALLS]"),
    "gemma4": ("<|channel>thought\nhm<channel|>Red.", ""),
    "minimax_m2": ("hm</think>Red.", "<minimax:tool_call>"),
    "kimi_k2": (THOUGHT, "<|im_middle|>"),
    "glm47": (THOUGHT, "[gMASK]"),
    "ernie45": ("hm</think><response>Red.</response>", ""),
    "nemotron_v3": (THOUGHT, "truncate_history_thinking"),
}
OPENS = "{% if add_generation_prompt %}<think>{% endif %}"
ON_BY_DEFAULT = "{% if enable_thinking is false %}<think></think>{% endif %}"
OFF_BY_DEFAULT = "<think>{% if not enable_thinking %}</think>{% endif %}"
ONLY_IN_HISTORY = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"


def test_each_family_gets_its_parsers():
    assert [tool_call_parser("".join(texts)) for texts in CALLS.values()] == list(CALLS)
    found = [reasoning_parser("".join(texts), False, True) for texts in THOUGHTS.values()]
    assert found == list(THOUGHTS)
    assert {name for name, _ in TOOL_CALL_PARSERS} <= set(known_options()["tool_call_parser"])
    assert {name for name, _ in REASONING_PARSERS} <= set(known_options()["reasoning_parser"])
    assert tool_call_parser("{# no <tool_call></tool_call> yet #}") is None


@pytest.mark.parametrize(
    ("template", "was_taught", "has_tokens", "parser"),
    [
        (OPENS, False, True, "deepseek_r1"),
        (OPENS, False, False, "qwen3"),
        (ON_BY_DEFAULT, False, True, "qwen3"),
        (OFF_BY_DEFAULT, False, True, "deepseek_v3"),
        (f"<|im_start|>{OFF_BY_DEFAULT}", False, True, "qwen3"),
        (ONLY_IN_HISTORY, False, True, None),
        (ONLY_IN_HISTORY, True, True, "deepseek_r1"),
        ("<think>{% broken", False, True, None),
        ("{{ messages }}", True, True, None),
    ],
)
def test_think_tags_get_a_parser_only_if_the_model_thinks(template, was_taught, has_tokens, parser):
    assert reasoning_parser(template, was_taught, has_tokens) == parser


@pytest.mark.slow
def test_vllms_parsers_read_what_we_choose_them_for(tmp_path):
    cases = [[name, None, "", reply, reply + more] for name, (reply, more) in CALLS.items()]
    cases += [[None, name, "", reply, reply + more] for name, (reply, more) in THOUGHTS.items()]
    cases += [
        [None, "deepseek_r1", "<think>", "hm</think>Red.", THOUGHT],
        [None, "qwen3", "<think>", "hm</think>Red.", ""],
        [None, "deepseek_v3", "<think></think>", "Red.", THOUGHT],
        [None, "qwen3", "<|im_start|><think></think>", "Red.", f"<|im_start|>{THOUGHT}"],
    ]
    (given := tmp_path / "cases.json").write_text(json.dumps(cases))
    script, read = ROOT / "tests/support/vllm_parsers.py", tmp_path / "read.json"
    command = [VLLM.program("python", silent), "-P", script, given, read]
    subprocess.run(command, env=os.environ | {"VLLM_TARGET_DEVICE": "cpu"}, check=True)
    misread = [
        (case[:2], content)
        for case, (_, content, calls) in zip(cases, json.loads(read.read_text()), strict=True)
        if (calls != [["weather", {"city": "Oslo"}]] if case[0] else content != "Red.")
    ]
    assert not misread
