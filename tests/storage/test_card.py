"""The model card: users' text stays text, and no base card can stop a version."""

import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given, settings
from hypothesis import strategies as st

from quantship.storage.card import model_card
from quantship.system.text import markdown_text, printable

from support.pages import HOSTILE, SHOWN, markdown

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
MIT = {"license": "mit"}


def card(base_card=None, text="plain", model="base"):
    step = {"uses": "merge", "metrics": {"merged_onto": text}, "notes": [text]}
    manifest = {
        "name": "_tiny_",
        "version": "v0001",
        "created": "2026-01-02T03:04:05+00:00",
        "model": {"name": model},
        "target": {"vllm": "0.35", "tensor_parallel": [1]},
        "serve": f"vllm serve {text}",
        "serve_proved": True,
        "steps": {"_merge_": step},
    }
    return ModelCard(model_card(manifest, base_card))


def test_users_text_stays_text():
    plain, page = markdown(card().text), markdown(card(text=HOSTILE, model=HOSTILE).text)
    assert page.tags == plain.tags
    assert page.text.count(SHOWN) == 4
    assert page.text.startswith("_tiny_ v0001")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"\\`*_[]()<>&#|~$!-+=.:;1a \n\x1b", "12", "amp", "    "])))
@example(["12. a"])
def test_any_text_renders_as_it_was_written(pieces):
    text = "".join(pieces)
    cell, line = (markdown(f"{before}{markdown_text(text)}") for before in ("|h|\n|-|\n|", "- "))
    shown = " ".join(printable(text).split())
    assert (line.tags, line.text) == (["ul", "li"], shown)
    assert not shown or (cell.tags[-2:], cell.text) == (["tr", "td"], f"h {shown}")


@pytest.mark.parametrize(
    ("header", "inherited"),
    [
        ("license: mit\ndate: 2024-13-45", MIT),
        ("license: mit\nlanguage: [no, en]", MIT | {"language": ["no", "en"]}),
        ("license: mit\nlanguage: {a: 1}\npipeline_tag: [[x]]\nlicense_name: null", MIT),
        ("license: mit\nlicense_link: /home/me/LICENSE\nmade: !!python/object:a.B {}", MIT),
        ('license: mit\nlicense_name: "a\\n---\\e[2J"', MIT),
        (f"license: mit\n{BOMB}language: *a59", MIT),
        ("license: " + "\n" + " -" * 2000 + " mit", {}),
        ('license: "\\UFFFFFFFF"', {}),
        ("license: [mit", {}),
        ("license: \0", {}),
        ("- license", {}),
        ("? [a]\n: b", {}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_damaged_in_the_bases_card_is_passed_over(tmp_path, header, inherited):
    (base := tmp_path / "README.md").write_text(f"---\n{header}\n---\nThe base.")
    assert card(base).data.to_dict() == card().data.to_dict() | inherited


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_a_card_saved_on_windows_gives_its_licence(tmp_path, encoding):
    text = "\r\n--- \r\nlicense: mit\r\nauthor: Zoë\r\n---\r\nThe base."
    (base := tmp_path / "README.md").write_bytes(text.encode(encoding))
    assert card(base).data.license == "mit"


def test_only_a_hub_model_is_named_as_the_base():
    assert card(model=f"acme/base@{'0' * 40}").data.base_model == "acme/base"
    assert card(model="base").data.base_model is None
