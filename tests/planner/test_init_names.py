"""The name that `init` gives, which must be the same next week."""

from pathlib import Path

import pytest

from quantship.planner.init.naming import project_name
from quantship.system.files import absolute_path

PROJECT = Path("/srv/kite-shop")


def named(folder, recorded=None, base="Qwen/Qwen3-8B", start=PROJECT):
    return project_name(absolute_path(start / folder), recorded, base, start)


@pytest.mark.parametrize(
    "folder",
    [
        "runs/support-bot/2026-12-28",
        "runs/support-bot/2027/01/04/checkpoint-300",
        "runs/support-bot/Dec28_10-00-00_gpu-node7",
        "runs/support-bot/lr1e-4_r16_bs8/final",
        "runs/support-bot/run-9f3c2ab",
        "runs/support-bot/global_step_40/actor/lora_adapter",
        "output/support-bot/qwen3-8b/v3-20261228-101500",
        "saves/support-bot/lora/train_2026-12-28-10-00-00",
        "support-bot-week52",
        "support-bot_wk_1",
        "support-bot-2027-W01",
        "support-bot-v1.2-final",
        "support-bot-lora-28dec",
        "support-bot-3",
        "support-bot-3epochs",
        "2026-12-28T10:00:00Z_support-bot",
        "28.12.2026 support bot",
        "support-20261228-bot",
        "/mnt/nfs/support-bot/outputs/latest",
    ],
)
def test_a_path_gives_its_project_without_the_marks_of_a_run(folder):
    assert named(folder) == "support-bot"


@pytest.mark.parametrize(
    "folder",
    [
        "output/v3-20261228-101500/checkpoint-300",
        "saves/Qwen3-8B/lora/train_2026-12-28-10-00-00",
        "saves/llama3-8b/lora/sft",
        "outputs/lora-out",
        "trainer_output",
        "adapter",
        "final",
        "final_model",
        ".",
        "/mnt/data/outputs/week52",
    ],
)
def test_a_path_that_says_nothing_gives_way_to_the_working_folder(folder):
    assert named(folder) == "kite-shop"
    assert named(folder, start=PROJECT / "training" / "LLaMA-Factory") == "kite-shop"


@pytest.mark.parametrize(
    "name", ["support", "model-router", "data-cleaner", "gpt2-poems", "sales-8b", "b2b", "客服"]
)
def test_a_projects_own_words_are_kept(name):
    assert named(f"runs/{name}") == named(f"runs/{name}-v2") == name


def test_a_recorded_project_comes_first_and_the_base_last():
    assert named("runs/lucky-sun-42", "Support Bot 2026-12-28") == "Support-Bot"
    assert named("runs/support", "huggingface") == "support"
    assert named("outputs", start=Path("/workspace")) == "Qwen3-8B"
    assert named("outputs", base=None, start=Path.home()) == "export"
