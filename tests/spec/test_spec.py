import textwrap

import pytest

from quantship.errors import RefusedError
from quantship.spec.loading import load_spec


@pytest.fixture
def load(tmp_path):
    for name in ("base", "adapter"):
        (tmp_path / name).mkdir()
    (tmp_path / "chats.jsonl").touch()

    def load(text, *overrides):
        (tmp_path / "spec.yaml").write_text(textwrap.dedent(text).lstrip("\n"))
        return load_spec(tmp_path / "spec.yaml", overrides)

    return load


def problems(load, *arguments):
    with pytest.raises(RefusedError) as raised:
        load(*arguments)
    return [(p.place.rpartition("/")[2], p.message, p.remedy) for p in raised.value.problems]


SIMPLE = """
    model: base
    steps:
      - uses: merge
        adapter: adapter
      - uses: quantize
        calibration: {data: chats.jsonl}
    """


def test_defaults(load, tmp_path):
    spec = load(SIMPLE)
    assert (spec.name, spec.model) == ("spec", str(tmp_path / "base"))
    assert spec.target.tensor_parallel == (1,)
    assert [(s.id, s.node.source) for s in spec.steps] == [
        ("merge", "model"),
        ("quantize", "merge"),
    ]
    assert spec.steps[1].options.calibration.data == tmp_path / "chats.jsonl"


def test_every_problem_is_reported_at_once_with_its_line(load):
    found = problems(
        load,
        """
        model: ./bsae
        taget: {}
        steps:
          - uses: merge
            adapter: adapter
            adapter: adapter
            needs: [quantize]
          - uses: quantize
            methd: gptq
            retires: 1
            bits: 5
            calibration: {data: chat.jsonl, sample: 4}
          - uses: evalute
          - uses: publish
            from: quantise
        """,
    )
    expected = [
        (1, "bsae does not exist", "`base`"),
        (2, "unknown key `taget`", "`target`"),
        (6, "duplicate key `adapter`", "line 5"),
        (7, "cycle: merge -> quantize -> merge", "Remove"),
        (9, "unknown key `methd`", "`method`"),
        (10, "unknown key `retires`", "`retries`"),
        (11, "`bits` cannot be `5`", "4, 8"),
        (12, "chat.jsonl does not exist", "`chats.jsonl`"),
        (12, "unknown key `sample`", "`samples`"),
        (13, "no step `evalute`", "`evaluate`"),
        (14, "`to` is missing", "Add `to:`"),
        (15, "`quantise`, which is not a step", "`quantize`"),
    ]
    assert len(found) == len(expected)
    for (place, message, remedy), (line, cause, hint) in zip(found, expected, strict=True):
        assert place == f"spec.yaml:{line}"
        assert cause in message
        assert hint in remedy


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a spec"),
        ("- a", "not a spec"),
        ("a: [", "not valid YAML"),
        ("model: base", "`steps` is missing"),
        ("steps: []", "`steps` cannot be"),
        ("steps: [merge]", "must be a mapping"),
        ("steps: [{}]", "`uses` is missing"),
        ("steps: [{uses: check-shards}, {uses: check-shards}]", "id `check-shards` is taken"),
        ("steps: [{uses: check-shards, id: model}]", "id `model` is taken"),
        ("steps: [{uses: check-shards, id: ../up}]", "cannot be a name"),
        ("{name: ../up, steps: [{uses: check-shards}]}", "cannot be a name"),
        ("steps: [{uses: check-shards, from: check-shards}]", "cycle"),
        ("steps: [{uses: check-shards, timeout: soon}]", "not a duration"),
        ("steps: [{uses: check-shards, retries: -1}]", "`retries` cannot be `-1`"),
        ("steps: [{uses: quantize}]", "needs calibration data"),
        ("steps: [{uses: evaluate, data: adapter}]", "is not a file"),
        ("steps: [{uses: smoke, command: no-such-program serve}]", "no program"),
        ("steps: [{uses: smoke, prompts: [{ask: a, expects: b}]}]", "unknown key `expects`"),
        ("{target: {tensor_parallel: [0]}, steps: [{uses: check-shards}]}", "cannot be `0`"),
        ("steps: &a [*a]", "nests over"),
    ],
)
def test_refusals(load, text, cause):
    ((_, message, remedy),) = problems(load, text)
    assert cause in message
    assert remedy


def test_values_mean_what_was_typed(load):
    spec = load("""
        target: {vllm: 0.30, tensor_parallel: 4}
        steps:
          - &first {uses: Quantize, method: RTN, group_size: 64, timeout: 1h30m}
          - {<<: *first, id: wide, bits: 8}
          - {uses: evaluate, data: chats.jsonl, require: {max_kl: 1e-2, min_top1: null}}
          - {uses: smoke, prompts: [{ask: 12, expect: no}]}
        """)
    first, wide, evaluate, smoke = spec.steps
    assert (spec.target.vllm, spec.target.tensor_parallel) == ("0.30", (4,))
    assert (first.options.method, first.options.group_size, first.timeout) == ("rtn", 64, 5400)
    assert (wide.options.group_size, wide.options.bits) == (64, 8)
    assert (evaluate.options.require.max_kl, evaluate.options.require.min_top1) == (0.01, None)
    assert smoke.options.prompts[0].model_dump(exclude_none=True) == {"ask": "12", "expect": "no"}


def test_hub_names_are_told_from_folders(load):
    assert load(SIMPLE, "model=owner/name@v1").model == "owner/name@v1"
    assert "does not exist" in problems(load, SIMPLE, "model=base/missing")[0][1]


def test_environment(load, monkeypatch):
    text = """
        name: ${TEAM}-${SUFFIX:-bot}
        steps:
          - uses: quantize
            method: rtn
            bits: ${BITS}
        """
    monkeypatch.setenv("TEAM", "support")
    assert problems(load, text)[0][:2] == (
        "spec.yaml:5",
        "the environment variable BITS is not set",
    )
    assert len(problems(load, text)) == 1
    assert load(text, "quantize.bits=4").steps[0].options.bits == 4
    monkeypatch.setenv("BITS", "8")
    assert (load(text).name, load(text).steps[0].options.bits) == ("support-bot", 8)


def test_a_secret_cannot_be_pulled_into_a_spec(load, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    found = problems(load, "steps:\n- uses: smoke\n  command: sh ${HF_TOKEN}")
    assert "looks like a secret" in found[0][1]
    assert "hf_private" not in str(found)


@pytest.mark.parametrize("key", ["steps.quantize", "quantize", "steps.1"])
def test_set(load, key):
    spec = load(SIMPLE, f"{key}.calibration.samples=7", "target.tensor_parallel=[2, 1]")
    assert spec.steps[1].options.calibration.samples == 7
    assert spec.target.tensor_parallel == (1, 2)


@pytest.mark.parametrize(
    ("override", "place", "hint"),
    [
        ("quantize.bit=8", "--set quantize.bit", "`bits`"),
        ("quantise.bits=8", "--set quantise.bits", "`quantize`"),
        ("bits", "--set bits", "For example"),
        ("model.name=x", "--set model.name", "whole value"),
    ],
)
def test_a_bad_set_is_blamed_on_the_flag(load, override, place, hint):
    ((found_place, _, remedy),) = problems(load, SIMPLE, override)
    assert found_place == place
    assert hint in remedy


def test_a_step_may_take_from_one_written_below_it(load):
    spec = load("""
        steps:
          - {uses: check-shards, from: merge}
          - {uses: merge, adapter: adapter, from: model}
        """)
    assert [step.id for step in spec.steps] == ["merge", "check-shards"]


def test_publish_waits_for_every_check_of_its_checkpoint_and_no_other(load):
    spec = load("""
        steps:
          - {uses: quantize, method: rtn, id: a}
          - {uses: publish, to: out}
          - {uses: check-shards, id: gate-a, from: a}
          - {uses: quantize, method: rtn, id: b, from: model}
          - {uses: check-shards, id: gate-b}
        """)
    assert [step.id for step in spec.steps][:3] == ["a", "gate-a", "publish"]
    assert spec.steps[2].node.needs == ("gate-a",)
