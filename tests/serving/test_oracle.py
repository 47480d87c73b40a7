"""Our rules against vLLM 0.35's own GPU-path models and loaders, on seeded combinations."""

import json
import os
import random
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from quantship.checkpoint.description import describe
from quantship.checkpoint.folder import local_folder
from quantship.checkpoint.schemes import Scheme
from quantship.progress import silent
from quantship.quantization.layout import quantized_layout
from quantship.serving import VLLM
from quantship.serving.architectures import ARCHITECTURES
from quantship.serving.repaired import aligned_layout
from quantship.serving.repairs import repairs
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import CURRENT

from support.hollow import write_hollow
from support.random_models import MISTAKEN, random_dense, random_storage

pytestmark = pytest.mark.slow

SHARES, MODELS, CASES = 4, 4, 7  # of the types; of each type; of each model. Over 1,000 in all.
SEED = os.environ.get("ORACLE_SEED", "0")
# Where we refuse what vLLM loads. docs/sharding.md gives the reasons.
STRICTER = (
    "vpm.",  # MiniCPM-V's tower, which vLLM is not asked to load
    *("do not fill words", "takes groups of", "one group a row", "reorders these rows"),
    *("neither divide", "linear-attention key heads", "do not fill blocks", "never ties"),
)


@dataclass(frozen=True)
class Case:
    folder: Path
    flags: list
    problems: list
    tracks_weights: bool


def judged(model, folder, ranks):
    checker = ShardChecker(describe(local_folder(write_hollow(model, folder))), CURRENT)
    flags = ["--tensor-parallel-size", str(ranks), *checker.flags(ranks)]
    flags += ["--language-model-only"] if checker.model_type == "minicpmv" else []
    return checker, Case(folder, flags, checker.problems(ranks), checker.tracks_weights())


def cases_of(model_type, work):
    """Yield seeded cases and, for those that we refuse, one of our repairs."""
    rng = random.Random(f"{SEED} {model_type}")
    for size in range(MODELS):
        dense = random_dense(rng, model_type, flips_tie=not size)
        # A sound one, so that no fault of the model itself hides behind another.
        sound = quantized_layout(dense, "compressed-tensors", Scheme(4, 32, True))
        yield judged(sound, work / f"{model_type}-{size}", 1)[1]
        for number in range(CASES):
            folder, ranks = (
                work / f"{model_type}-{size}-{number}",
                rng.choice([1, 2, 2, 3, 4, 4, 8]),
            )
            checker, case = judged(model := random_storage(rng, dense), folder, ranks)
            assert not checker.unknown, folder
            if (
                model.label != MISTAKEN
            ):  # our own configs are right, even with no headers to look at
                assert "skip-list" not in {p.code for p in checker.streaming_problems()}, folder
            yield case
            if case.problems and (ways := repairs(checker, [ranks])):
                repaired = aligned_layout(checker, rng.choice(ways))
                _, case = judged(repaired, work / f"{folder.name}-repaired", ranks)
                assert not case.problems, folder
                yield case


def ask_vllm(cases, work):
    files = [work / "cases.json", work / "answers.json"]
    files[0].write_text(json.dumps([(str(case.folder), case.flags) for case in cases]))
    oracle = Path(__file__).parents[1] / "support" / "oracle.py"
    subprocess.run([VLLM.program("python", silent), "-P", oracle, *files], check=True)
    return json.loads(files[1].read_text())


def refusal_in(answer, case):
    """A weight that was never loaded is a refusal, but for the false alarms that we expect."""
    unloaded = answer["unloaded"]
    if not case.tracks_weights and "gpt_oss" not in case.folder.name:
        false_alarm = ".experts." if "granitemoehybrid" in case.folder.name else "_bias"
        unloaded = [name for name in unloaded if false_alarm not in name]
    return answer["refusal"] or (f"not loaded: {unloaded[:2]}" if unloaded else None)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("share", range(SHARES))
def test_we_never_accept_what_vllm_refuses_nor_repair_into_it(tmp_path, share):
    types = list(ARCHITECTURES)[share::SHARES]
    cases = [case for model_type in types for case in cases_of(model_type, tmp_path)]
    tally, accepted, wrong = Counter(), set(), []
    for case, answer in zip(cases, ask_vllm(cases, tmp_path), strict=True):
        refusal = refusal_in(answer, case)
        reasons = [next((s for s in STRICTER if s in str(p)), None) for p in case.problems]
        if bool(case.problems) == bool(refusal):
            tally["both refuse" if refusal else "both accept"] += 1
            accepted |= set() if refusal else {case.folder.name.partition("-")[0]}
        elif reasons and all(reasons):
            tally[reasons[0]] += 1
        else:
            wrong.append((case.folder.name, case.flags[1:], refusal or str(case.problems[0])))
    repaired = sum("repaired" in case.folder.name for case in cases)
    print(f"{len(cases)} cases, {repaired} of them repairs", tally, *wrong, sep="\n")
    assert not wrong
    assert accepted == set(types)
    assert min(tally["both refuse"], tally["both accept"]) > len(cases) / 6
