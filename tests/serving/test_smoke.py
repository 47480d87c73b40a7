"""How replies are judged. test_vllm.py has the real server."""

from dataclasses import replace
from types import SimpleNamespace

import pandas
import pytest
import torch

from quantship.checkpoint.reader import Checkpoint
from quantship.data.prompts import Question, read_questions
from quantship.data.rows import Row
from quantship.data.tokens import Encoder
from quantship.errors import RefusedError
from quantship.model.batches import TokenRow
from quantship.planner.plan import make_plan
from quantship.serving import reference, smoke
from quantship.serving.chat import Answer, ToolCall
from quantship.serving.placement import size_to_serve
from quantship.serving.probes import Probe, Reply, end_of_turn, make_probes
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import CURRENT
from quantship.spec.loading import load_spec

from support import architectures, models
from support.gpus import Card, fake_gpus
from support.project import Project
from support.schemes import write_quantized
from support.steps import check_step, run_step

SOUND = Reply(
    Probe("short", Question("Hi", "acme"), TokenRow((1, 5), ""), 64),
    Answer("I am Acme."),
    (7, 8, 2),
    (-1.0,) * 4,
)
CUT_OFF = Answer("", "Acme, or", stopped=False, still_thinking=True)
RANDOM_WEIGHTS = {"max_tokens": 16, "require": {"stop": False, "no_loops": False}}


def found(problems):
    return " ".join(problem.message for problem in problems)


@pytest.mark.parametrize("score", [float("nan"), float("-inf"), None, -9999.0])
def test_non_finite(score):
    assert not found(smoke.non_finite([SOUND]))
    assert "not finite" in found(smoke.non_finite([replace(SOUND, log_probabilities=(score,))]))


@pytest.mark.parametrize(
    ("ids", "is_loop"),
    [((0,) * 64, True), ((9, *(4, 5, 6) * 20), True), ((4, 5) * 8, False), (range(64), False)],
)
def test_loops(ids, is_loop):
    assert bool(found(smoke.loops([replace(SOUND, ids=tuple(ids))]))) == is_loop


def test_a_built_in_prompt_fails_on_its_second_loop_and_a_users_on_its_first(inputs):
    short, own, long = make_probes(
        Encoder(Checkpoint(inputs / "base")), [Question("Why?")], 64, 512
    )
    probes = [short, own, long, short.reworded, long.reworded]
    problems = smoke.loops([replace(SOUND, probe=probe, ids=(0,) * 64) for probe in probes])
    assert [problem.place for problem in problems] == [
        "prompt 1",
        "short, reworded",
        "long, reworded",
    ]


def test_stops(inputs):
    endless = replace(SOUND, ids=(7, 8), answer=Answer("I am", stopped=False))
    assert not found(smoke.missed_stops([SOUND, endless], 2))
    assert "no reply came to a stop" in found(smoke.missed_stops([endless], 2))
    thinking = replace(endless, answer=CUT_OFF)
    assert not found(smoke.missed_stops([SOUND, thinking], 2))
    assert "cut off while still thinking" in found(smoke.missed_stops([thinking], 2))
    assert "went on generating" in found(smoke.missed_stops([replace(SOUND, ids=(2, 7, 0))], 2))
    assert end_of_turn(Encoder(Checkpoint(inputs / "base"))) == 2


def test_answers_ignore_letter_case():
    assert not found(smoke.wrong_answers([SOUND]))
    (problem,) = smoke.wrong_answers([replace(SOUND, answer=Answer("I am SmolLM."))])
    assert problem.quote == "asked: Hi\nexpected: acme\nanswer: I am SmolLM."
    assert "acme" not in str(problem)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (Answer("No.", "I am Acme."), "lacks the expected words"),
        (CUT_OFF, "cut off while still thinking"),
        (replace(CUT_OFF, stopped=True), "remove `reasoning_parser`"),
        (Answer("I am", stopped=False), "raise `max_tokens`"),
    ],
)
def test_reasoning_is_no_answer(answer, said):
    (problem,) = smoke.wrong_answers([replace(SOUND, answer=answer)])
    assert said in str(problem)


def test_an_expected_tool_must_be_called_and_not_only_named():
    question = Question("Hi", "acme", Row("", tools=[{"name": "acme"}]))
    named = replace(SOUND, probe=replace(SOUND.probe, question=question))
    assert "does not call" in found(smoke.wrong_answers([named]))
    called = replace(named, answer=Answer("", tool_calls=(ToolCall("acme", {}),)))
    assert not found(smoke.wrong_answers([called]))


def test_a_file_of_prompts_reads_the_same_in_any_format(tmp_path):
    rows = [{"Ask": "Is it red, 好?", "expect": "yes"}, {"Ask": "Why?", "expect": None}]
    table = pandas.DataFrame(rows)
    table.to_csv(tmp_path / "a.csv", index=False, sep=";", encoding="utf-8-sig")
    table.to_parquet(tmp_path / "a.parquet")
    models.write_rows(tmp_path / "a.jsonl", rows)
    for name in ("a.csv", "a.parquet", "a.jsonl"):
        assert read_questions(tmp_path / name) == [
            Question("Is it red, 好?", "yes"),
            Question("Why?"),
        ]
    (tmp_path / "a.txt").write_bytes(b"Hi\r\n\r\nWhy?\r\n")
    assert read_questions(tmp_path / "a.txt") == [Question("Hi"), Question("Why?")]


def test_a_file_among_the_prompts_is_an_input_and_other_words_are_questions(project):
    def planned(**options):
        spec = project.write({"uses": "smoke", **options})
        return make_plan(spec, project.store).steps["smoke"].checked

    checked = planned(prompts=["heldout.jsonl", "What is in heldout.jsonl", "Node.js"])
    assert checked.inputs == {"data 1": project.folder / "heldout.jsonl"}
    assert [prompt.ask for prompt in checked.options.prompts] == [
        "What is in heldout.jsonl",
        "Node.js",
    ]
    assert planned(prompts="heldout.jsonl").options == planned(data="heldout.jsonl").options
    (project.folder / "my prompts.txt").write_text("Hi\nWhy?")
    assert "2 of your prompts" in planned(prompts="my prompts.txt").summary
    with pytest.raises(RefusedError, match=r"Did you mean `heldout.jsonl`"):
        planned(prompts="held-out.jsonl")


def test_a_tools_schema_keeps_its_numbers_and_its_order_is_keyed(project):
    def checked(**properties):
        tool = {"name": "f", "parameters": {"properties": properties}}
        step = {"uses": "smoke", "prompts": "Hi", "tools": [tool]}
        spec = project.write(step, target={"serve": {"tool_call_parser": "hermes"}})
        return make_plan(spec, project.store).steps["smoke"].checked

    a, b = {"maximum": 5, "default": True}, {"enum": ["5", "true"]}
    (tool,) = checked(a=a, b=b).options.tools
    assert tool.definition["parameters"]["properties"] == {"a": a, "b": b}
    assert checked(a=a, b=b).facts != checked(b=b, a=a).facts


def test_a_chat_in_the_spec_keeps_its_words_and_types_its_arguments(tmp_path):
    call = "{role: assistant, tool_calls: [{name: f, arguments: {n: 4.50}}]}"
    messages = f"[{{role: user, content: 4.50}}, {call}, {{role: tool, content: true}}]"
    (tmp_path / "spec.yaml").write_text(
        f"steps: [{{uses: smoke, prompts: {{messages: {messages}}}}}]"
    )
    asked, called, result = load_spec(tmp_path / "spec.yaml").steps[0].options.prompts[0].messages
    assert (asked["content"], result["content"]) == ("4.50", "true")
    assert called["tool_calls"][0]["arguments"] == {"n": 4.5}


USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"prompts": [{"expect": "a"}]}, "exactly one of `ask` and `messages`"),
        ({"prompts": [{"messages": [{"role": "usr", "content": "a"}]}]}, "unknown role"),
        ({"prompts": [{"messages": [{"role": "system", "content": "a"}]}]}, "no turn of the user"),
        ({"prompts": "Hi", "tools": [{"name": "f"}]}, "Add `tool_call_parser`"),
        ({"prompts": "Hi", "tools": [{"nam": "f"}]}, "tool 1 is not a function"),
        ({"tools": [{"name": "f"}]}, "only with your own prompts"),
        (
            {"prompts": [{"messages": [USER, {"role": "assistant", "tool_calls": ["f"]}, USER]}]},
            "message 2 has a malformed tool call",
        ),
        ({"data": "many.txt"}, "over 1,000 prompts"),
        ({"data": "ids.jsonl"}, "ids.jsonl:1: the row holds no prompt"),
    ],
)
def test_plan_refuses_prompts_that_cannot_be_asked(project, options, said):
    (project.folder / "many.txt").write_text("Hi\n" * 1001)
    models.write_rows(project.folder / "ids.jsonl", [{"input_ids": [1, 2]}])
    with pytest.raises(RefusedError, match=said):
        make_plan(project.write({"uses": "smoke", **options}), project.store)


@pytest.mark.parametrize(
    ("stays", "free", "runs_out", "devices"),
    [
        (False, 0, False, ["meta"]),
        (True, 200, False, ["meta"]),
        (True, 50, False, ["cpu"]),
        (True, None, False, ["cpu"]),
        (True, 200, True, ["meta", "cpu"]),
    ],
)
def test_beside_a_server_that_stays_we_read_on_the_gpu_only_if_it_has_room(
    inputs, tmp_path, monkeypatch, stays, free, runs_out, devices
):
    """The meta device stands for the GPU. With `free` of None, CUDA cannot even start."""

    def memory():
        if free is None:
            raise RuntimeError("CUDA error: out of memory")
        return free, 1000

    def read(device):
        used.append(device.type)
        if runs_out and used == ["meta"]:
            raise torch.OutOfMemoryError("CUDA out of memory")

    used = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    monkeypatch.setattr(reference, "choose_device", lambda name: torch.device("meta"))
    monkeypatch.setattr(reference, "StreamedModel", lambda weights, workspace: workspace)
    monkeypatch.setattr(reference, "Workspace", lambda device, *rest: device)
    weights = Checkpoint(inputs / "base").dense()
    reference.own_reading(read, weights, SimpleNamespace(stays=stays), 100, tmp_path)
    assert used == devices


@pytest.mark.parametrize(
    ("scheme", "capability", "rounds"),
    [
        ("NVFP4", "9.0", False),
        ("NVFP4", "10.0", True),
        ("NVFP4", None, True),
        ("MXFP4A16", "9.0", False),
        ("MXFP4A16", None, True),
        ("FP8", "8.0", False),
        ("W4A16", None, False),
    ],
)
def test_we_round_inputs_only_where_the_server_does(
    inputs, tmp_path, monkeypatch, scheme, capability, rounds
):
    """With no capability, the server ran on the CPU kernels."""
    model = Checkpoint(write_quantized(inputs / "base", tmp_path / "model", scheme))
    if capability:
        fake_gpus(tmp_path, monkeypatch, [Card("GPU-aa11", capability=capability)])
    monkeypatch.setattr(reference, "choose_device", lambda _: torch.device("cpu"))
    server = SimpleNamespace(reference_kernels=not capability, stays=False)
    first, second = reference.own_readings(lambda run: run.weights, model, server, 0, tmp_path)
    assert bool(first.rounding) == bool(second.rounding) == (first is not second) == rounds


def test_what_this_machines_gpu_cannot_run_is_refused(inputs, tmp_path, monkeypatch):
    model = write_quantized(inputs / "base", tmp_path / "model", "W8A8")
    fake_gpus(tmp_path, monkeypatch, [Card("GPU-aa11", capability="10.0")])
    with pytest.raises(RefusedError, match=r"(?s)this machine's GPU: W8A8.*linear_backend: triton"):
        check_step("smoke", model, target={"gpu": "h100"})
    checked = check_step("smoke", model, target={"serve": {"linear_backend": "triton"}})
    assert list(checked.server.args) == ["--linear-backend", "triton"]


def test_a_cache_without_its_scales_is_refused(project):
    model = write_quantized(project.folder / "base", project.folder / "fp8", "FP8", kv_cache=True)
    name = "model.layers.1.self_attn.v_scale"
    models.edit_tensors(model / "model.safetensors", lambda tensors: tensors.pop(name))
    with pytest.raises(RefusedError, match=f"{name}.*absent scale"):
        make_plan(project.write({"uses": "smoke"}, model="fp8"), project.store)


@pytest.mark.parametrize("context", [128, 4096])
def test_the_long_probe_fits_the_context(inputs, context):
    short, own, long = make_probes(
        Encoder(Checkpoint(inputs / "base")), [Question("Why?")], 256, context
    )
    assert len(long.row.ids) > 4 * len(short.row.ids)
    assert all(len(p.row.ids) + p.max_tokens <= p.max_length <= context for p in (short, own, long))
    for probe in (short, long):
        assert probe.reworded.row.ids != probe.row.ids
        assert len(probe.reworded.row.ids) + probe.reworded.max_tokens <= probe.max_length


@pytest.mark.parametrize(
    ("targets", "gpus", "served"), [([1, 2, 4], 8, 4), ([1, 2, 4], 3, 2), ([4], 3, 2), ([4], 1, 1)]
)
def test_the_largest_size_that_fits_is_served(inputs, targets, gpus, served):
    assert (
        size_to_serve(ShardChecker(Checkpoint(inputs / "base").info, CURRENT), targets, gpus)
        == served
    )


def test_one_token_far_out_is_rounding_and_many_a_little_out_are_not():
    assert smoke.typical_gap([0.05] * 9 + [10.7]) < 0.15 < smoke.typical_gap([0.3] * 40)


def test_rounding_noise_fails_none_of_many_short_prompts_and_hides_no_misreading():
    """The noise is as large as NVFP4's in a small model: about 0.4 a token."""
    generator = torch.Generator().manual_seed(0)

    def gaps(tokens, size):
        return (size * torch.randn(tokens, generator=generator)).abs().tolist()

    assert max(smoke.unexplained_gap(gaps(48, 0.55), gaps(48, 0.55)) for _ in range(1000)) < 0.15
    assert smoke.unexplained_gap(gaps(400, 1.4), gaps(400, 0.55)) > 0.15
    assert smoke.unexplained_gap([0.2] * 50, [0.0] * 50) == smoke.typical_gap([0.2] * 50)


def test_a_model_that_the_rules_do_not_cover_is_planned_for_serving(tmp_path):
    base = models.save_model(architectures.tiny_model("exaone4"), tmp_path / "base")
    assert ShardChecker(Checkpoint(base).info, CURRENT).unknown
    assert "at tensor parallel 1" in check_step("smoke", base).summary


@pytest.mark.slow
@pytest.mark.sweep(0)
def test_gpt_oss_is_asked_with_its_templates_tokens(tmp_path):
    base = models.save_model(architectures.tiny_model("gpt_oss"), tmp_path / "base")
    ran = run_step("smoke", base, tmp_path, **RANDOM_WEIGHTS)
    assert ran.metrics["logprob_gap"] < 0.01
    assert "chat route was not tested" in ran.notes


@pytest.mark.slow
@pytest.mark.sweep(0)
def test_a_model_that_the_rules_do_not_cover_is_served(tmp_path):
    models.save_model(architectures.tiny_model("exaone4"), tmp_path / "base")
    project, rounding = Project(tmp_path), {"uses": "quantize", "method": "rtn"}
    project.write(rounding, {"uses": "check-shards"}, {"uses": "smoke", **RANDOM_WEIGHTS})
    metrics = project.run_here()["smoke"]["metrics"]
    assert metrics["logprob_gap"] < 0.01
    assert metrics["serve_flags"] == ["--tensor-parallel-size", "1"]
    (report,) = project.store.rglob("*.html")
    assert '<td class="skipped">unknown<td>\n' in report.read_text()
