"""A real spec, damaged as text or as values, gives a plan or a refusal with its place."""

import json
import re
import shutil

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from quantship.errors import RefusedError
from quantship.planner.plan import make_plan
from quantship.planner.preview import preview
from quantship.spec.document import read_document
from quantship.spec.schema import StepKeys, TopLevel
from quantship.steps import STEPS

from support.fuzzing import damaged, edited, seeded

# No name in these, or in what is put in them, is that of a URL or of anything on the hub.
SPECS = [
    """\
name: weekly
model: ./base
target: {gpu: h100, tensor_parallel: [1, 2], vllm: 0.35.0, serve: {max_model_len: 128}}
schedule: {cron: "0 3 * * 1", timezone: UTC}
steps:
  - {uses: merge, adapter: ./adapter, timeout: 90m, retries: 1}
  - uses: align
  - uses: quantize
    bits: 4
    group_size: 32
    calibration: {data: ./calibration.jsonl, samples: 8, max_length: 32}
  - {uses: evaluate, data: ./heldout.jsonl, require: {max_kl: 0.03, max_regression: 0.1}}
  - uses: check-shards
  - {uses: publish, to: ./exports, keep: 2}
""",
    """\
model: ./base
x-rows: &rows {data: ./heldout.jsonl}
steps:
  - uses: quantize
    id: fp8
    scheme: FP8_DYNAMIC
    method: rtn
    skip: [down_proj]
    overrides: [{match: o_proj, scheme: W8A16}]
  - {uses: smoke, prompts: [{ask: "Who are you?", expect: kite}]}
  - {uses: grade, <<: *rows, match: contains, require: {min_score: 0.5}}
  - {uses: run, command: "test -n ${HOME:-x}", inputs: [./adapter], needs: [fp8]}
  - {uses: dequantize, from: fp8}
""",
]
MODELS = [TopLevel, StepKeys, *(step.options for step in STEPS.values())]
KEYS = st.sampled_from(sorted({f.alias or n for m in MODELS for n, f in m.model_fields.items()}))
WORDS = [*STEPS, *re.findall(r"[\w./]+", "".join(SPECS)), "auto", "model", "", " ", ".", "..", "~"]
WORDS += ["~x", "${A}", "'", "(", "re:(", "*", "\0", "\ud800", "²", "x" * 5000, "9" * 5000, "nan"]
NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 7, 128, 10**9, 10**30, 10**400, 0.5, 1e-320, 1e308])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
PIECES = [b"\n", b"\t", b"  ", b": ", b"- ", b"{", b"}", b"[", b",", b'"', b"#", b"? ", b"---\n"]
PIECES += [b"&a ", b"*rows", b"<<: ", b"!!set ", b"!a ", b"${", b'"\\U99999999"', b"%YAML 9\n"]


@pytest.fixture(scope="module")
def is_planned(inputs, tmp_path_factory):
    folder = shutil.copytree(inputs, tmp_path_factory.mktemp("specs") / "project")

    def plan(content, *overrides):
        (file := folder / "spec.yaml").write_bytes(content)
        try:
            return bool(preview(make_plan(file, folder / "store", overrides)).to_json()["steps"])
        except RefusedError as error:
            assert all(problem.place for problem in error.problems)
            return False

    with pytest.MonkeyPatch.context() as patch:  # damage may turn a folder into a hub name
        patch.setattr("quantship.steps.common.locations.is_hub_name", lambda *_: False)
        patch.setattr("quantship.steps.common.locations.is_url", lambda _: False)
        assert all(plan(spec.encode()) for spec in SPECS)
        yield plan


@seeded(150)
@given(st.sampled_from(SPECS), st.data())
def test_damaged_text(is_planned, spec, data):
    is_planned(data.draw(damaged(spec.encode(), PIECES)))


@seeded(200)
@given(st.sampled_from(SPECS), st.data())
def test_other_values(is_planned, spec, data):
    is_planned(yaml.safe_dump(data.draw(edited(yaml.safe_load(spec), VALUES, KEYS))).encode())


@seeded(100)
@given(st.sampled_from(SPECS), st.lists(KEYS | st.sampled_from(WORDS), max_size=3), VALUES)
def test_any_override(is_planned, spec, names, value):
    is_planned(spec.encode(), f"{'.'.join(names)}={yaml.safe_dump(value, default_flow_style=True)}")


@pytest.mark.parametrize(
    "override",
    [
        "quantize.group_size=",
        f"steps.{'9' * 5000}.bits=4",
        r'target={"\udce9": "\udce9", gpu: "\udce9"}',
        "target.tensor_parallel=1000000000",
        f"publish.to={'x' * 300}",
        r'merge.adapter="\ud800"',
        r'merge.adapter="caf\udce9"',
    ],
    ids=lambda override: override[:24],
)
def test_values_at_the_edge_are_refused(is_planned, override):
    assert not is_planned(SPECS[0].encode(), override)


def test_an_emoji_that_json_escaped_is_one_character(tmp_path):
    (file := tmp_path / "spec.json").write_text(json.dumps({"ask": "🪁?"}))
    assert read_document(file).data == {"ask": "🪁?"}


def test_a_no_break_space_is_named(tmp_path):
    (file := tmp_path / "spec.yaml").write_text("name:\xa0a\nmodel: b\n", encoding="utf-8")
    with pytest.raises(RefusedError, match="no-break spaces"):
        read_document(file)


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="$@="), max_size=6)
TREES = st.recursive(TEXT, lambda x: st.lists(x, max_size=3) | st.dictionaries(TEXT, x, max_size=3))


@seeded(60)
@given(st.dictionaries(TEXT, TREES, max_size=3), st.sampled_from(["utf-8-sig", "utf-16", "utf-32"]))
def test_what_yaml_writes_is_read_back(tmp_path_factory, tree, encoding):
    file = tmp_path_factory.getbasetemp() / "tree.yaml"
    file.write_bytes(yaml.safe_dump(tree).encode(encoding))
    assert read_document(file).data == tree
