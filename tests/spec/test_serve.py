"""`target.serve`: vLLM's options, from the spec to its command line."""

import json
import os
import subprocess

import pytest

import quantship
from quantship.errors import RefusedError
from quantship.planner.plan import make_plan
from quantship.progress import silent
from quantship.serving import VLLM
from quantship.serving.options import known_options, longest_context
from quantship.spec.loading import load_spec

from support import thinking
from support.installing import ROOT
from support.project import ROUND
from support.steps import check_step

FLAGS = {
    "{tool_call_parser: Hermes}": ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"],
    "{--tool-call-parser: hermes, enable_auto_tool_choice: off}": [
        *("--no-enable-auto-tool-choice", "--tool-call-parser", "hermes")
    ],
    "{max-model-len: 16K, max_num_batched_tokens: 2.5k}": [
        *("--max-model-len", "16384", "--max-num-batched-tokens", "2500")
    ],
    "{max_model_len: -1}": ["--max-model-len", "auto"],
    "{gpu_memory_utilization: .85, seed: '3'}": ["--gpu-memory-utilization", "0.85", "--seed", "3"],
    "{enforce_eager: yes, disable_log_stats: false}": ["--enforce-eager"],
    "{enable_prefix_caching: False}": ["--no-enable-prefix-caching"],
    "{no-enable-prefix-caching: true}": ["--no-enable-prefix-caching"],
    "{disable_prefix_caching: true}": ["--no-enable-prefix-caching"],
    "{cudagraph_capture_sizes: [1, 2]}": ["--cudagraph-capture-sizes", "1", "2"],
    "{allowed_origins: ['*']}": ["--allowed-origins", '["*"]'],
    "{limit_mm_per_prompt: {image: 2}}": ["--limit-mm-per-prompt", '{"image": 2}'],
    """{limit_mm_per_prompt: '{"image":2}'}""": ["--limit-mm-per-prompt", '{"image": 2}'],
    "{default-chat-template-kwargs: {a: no, b: 'no', c: 1.5, d: '7', e: 007, f: null}}": [
        "--default-chat-template-kwargs",
        '{"a": false, "b": "no", "c": 1.5, "d": "7", "e": "007", "f": null}',
    ],
    "{chat_template_kwargs: {}}": [],
    "": [],
}


@pytest.fixture
def target(tmp_path):
    def load(text, *overrides):
        spec = tmp_path / "spec.yaml"
        spec.write_text(f"steps: [{{uses: smoke}}]\ntarget:\n  {text}\n")
        return load_spec(spec, overrides).target

    return load


@pytest.mark.parametrize("written", FLAGS)
def test_options_become_flags(target, written):
    assert target(f"serve: {written}").serve_flags == FLAGS[written]


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("tool_parser: hermes", "Did you mean `tool_call_parser`?"),
        ("tool_call_parser: hermes2", "Did you mean `hermes`?"),
        ("reasoning_parser: deepseek-r1", "Did you mean `deepseek_r1`?"),
        ("chat_template_kwarg: {a: 1}", "Did you mean `chat_template_kwargs`?"),
        ("dtype: fp16", "has no dtype `fp16`"),
        ("max_num_seqs: many", "a whole number"),
        ("max_model_len: 0", "cannot be `0`"),
        ("max_model_len: 1e999", "a whole number"),
        ("enforce_eager: 3", "true or false"),
        ("enforce_eager:", "has no value"),
        ("kv_cache_dtype: --port", "one word"),
        ("limit_mm_per_prompt: '{image: 2}'", "not valid JSON"),
        ("compilation_config.mode: 0", "not the name of an option"),
        ("chat_template_kwargs: enable_thinking", "must be a mapping"),
        ("chat_template_kwargs: {enable_thinking: 'false'}", "Remove the quotes"),
        ("chat_template_kwargs: {chat_template: x}", "belongs to a request"),
        ("max-num-seqs: 8", "given twice"),
        ("tensor-parallel-size: 2", "target.tensor_parallel"),
        ("served_model_name: bot", "set by quantship"),
        ("model: other", "set by quantship"),
        ("host: 127.0.0.2", "where the server runs"),
        ("port: 8000", "where the server runs"),
        ("data_parallel_size: 2", "more GPUs"),
        ("api_key: abc", "is a secret"),
        ("chat_template: mine.jinja", "other files than those published"),
        ("tokenizer: other", "other files than those published"),
        ("generation_config: folder", "another file"),
        ("speculative_config: {model: draft}", "other weights"),
        ("load_format: dummy", "random weights"),
        ("tool_parser_plugin: mine.py", "code that is not published"),
    ],
)
def test_a_bad_option_is_refused_at_its_line(target, written, said):
    first = "max_num_seqs: 4" if "max-num" in written else "seed: 1"
    with pytest.raises(RefusedError) as raised:
        target(f"serve:\n    {first}\n    {written}")
    (problem,) = raised.value.problems
    assert problem.place.endswith("spec.yaml:5")
    assert said in str(problem)


def test_what_is_wrong_with_the_whole_is_refused(target):
    for written, said in [
        ("serve: --max-model-len 8", "must be a mapping of vLLM's options"),
        ("serve: {enable_auto_tool_choice: true}", "needs a parser"),
        ("chat_template_kwargs: {a: 1}\n  serve: {chat_template_kwargs: {a: 2}}", "twice"),
        ("vllm: 0.6\n  chat_template_kwargs: {a: 1}", "takes no default"),
        ("vllm: 0.40\n  serve: {api_key: abc}", "is a secret"),
    ]:
        with pytest.raises(RefusedError, match=said):
            target(written)


def test_another_release_may_have_other_options(target):
    flags = target("vllm: 0.40\n  serve: {new_thing: 3, tool_call_parser: new}").serve_flags
    assert flags == ["--enable-auto-tool-choice", "--new-thing", "3", "--tool-call-parser", "new"]


def test_every_way_to_give_template_kwargs_gives_the_same_target(target, monkeypatch):
    monkeypatch.setenv("THINK", "false")
    usual = target("serve: {chat_template_kwargs: {enable_thinking: false}}")
    assert usual.chat_template_kwargs == {"enable_thinking": False}
    assert usual == target("chat_template_kwargs: {enable_thinking: false}")
    assert usual == target("""serve: {chat_template_kwargs: {enable_thinking: "${THINK}"}}""")
    assert usual == target(
        "serve: {chat-template-kwargs: {enable_thinking: true}}",
        "target.serve.chat_template_kwargs.enable_thinking=false",
    )


def test_only_steps_that_serve_are_keyed_by_it(inputs):
    def facts(uses, **serve):
        return check_step(uses, inputs / "base", {"serve": serve}).facts

    assert facts("smoke") != facts("smoke", seed=1)
    for uses in ("align", "check-shards"):
        assert facts(uses, seed=1) == {"vllm": "0.35", "tensor_parallel": [1]}


def test_plan_refuses_a_context_beyond_the_models(project):
    def plan(**serve):
        spec = project.write({"uses": "publish", "to": "out"}, target={"serve": serve})
        return make_plan(spec, project.store)

    with pytest.raises(RefusedError, match=r"spec.yaml:5.*beyond the model's context of 512"):
        plan(max_model_len=513)
    assert plan(max_model_len=512).spec.target.max_model_len == 512
    assert plan(max_model_len=1024, hf_overrides={"max_position_embeddings": 1024})


def test_plan_warns_of_a_template_kwarg_that_the_template_never_reads(project):
    (project.folder / "base" / "chat_template.jinja").write_text(thinking.TEMPLATE)

    def warnings(**kwargs):
        project.write(ROUND, target={"chat_template_kwargs": kwargs})
        return " ".join(quantship.plan(project.spec, store=project.store).warnings)

    assert "Did you mean `enable_thinking`?" in warnings(enable_thinkng=False)
    assert not warnings(enable_thinking=False)


@pytest.mark.parametrize(
    ("more", "longest"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 4}}, 4096),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, 1024),
        ({"rope_parameters": {"full": {"rope_type": "linear", "factor": 2}}}, 2048),
        ({"rope_scaling": {"type": "linear", "factor": 8}, "model_type": "gemma3_text"}, 1024),
        ({"text_config": {"max_position_embeddings": 64}}, 64),
        ({"model_max_length": 8192}, 8192),
    ],
)
def test_the_longest_context_is_vllms(more, longest):
    assert longest_context({"max_position_embeddings": 1024, **more}) == longest


@pytest.mark.slow
def test_vllm_has_the_options_that_we_list_and_takes_our_flags(tmp_path):
    script, listed = ROOT / "tests/support/vllm_options.py", tmp_path / "options.json"
    command = [VLLM.program("python", silent), "-P", script, listed]
    variables = os.environ | {"VLLM_TARGET_DEVICE": "cpu"}
    subprocess.run([*command, *map(json.dumps, FLAGS.values())], env=variables, check=True)
    assert json.loads(listed.read_text()) == known_options()
