"""Our rules against vLLM 0.35's own GPU-path models and loaders, on seeded combinations."""

import itertools
import json
import os
import random
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from quantship.checkpoint.config_groups import group_scheme
from quantship.checkpoint.description import describe
from quantship.checkpoint.folder import local_folder
from quantship.checkpoint.schemes import PRESETS, Scheme, preset
from quantship.errors import RefusedError
from quantship.model.fusion import fused, plain_linears
from quantship.progress import silent
from quantship.quantization.layout import quantized_layout
from quantship.serving import VLLM
from quantship.serving.architectures import ARCHITECTURES
from quantship.serving.config_rules import weights_of
from quantship.serving.repaired import aligned_layout
from quantship.serving.repairs import repairs
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import CURRENT

from support.hollow import write_hollow
from support.random_models import MISTAKEN, described, random_dense, random_storage

pytestmark = pytest.mark.slow

SHARES, MODELS, CASES = 4, 4, 9  # of the types; of each type; of each model. Over 1,000 in all.
SEED = os.environ.get("ORACLE_SEED", "0")
FIXTURES = Path(__file__).parents[1] / "fixtures"
GPUS = (80, 90, 100)
WHOLE_TILES = {
    **{"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128},
    **{"intermediate_size": 4096, "moe_intermediate_size": 2048, "num_local_experts": 8},
}
# Where we refuse what vLLM loads. docs/sharding.md gives the reasons.
STRICTER = (
    "vpm.",  # MiniCPM-V's tower, which vLLM is not asked to load
    *("do not fill words", "takes groups of", "one group a row", "reorders these rows"),
    *("neither divide", "linear-attention key heads", "do not fill blocks", "never ties"),
    *("experts need", "W4AFP8's tiles", "one group of heads"),
)


@dataclass(frozen=True)
class Case:
    folder: Path
    checker: ShardChecker
    ranks: int
    capability: int

    @property
    def flags(self):
        flags = ["--tensor-parallel-size", str(self.ranks), *self.checker.flags(self.ranks)]
        return flags + ["--language-model-only"] * (self.checker.model_type == "minicpmv")

    @property
    def problems(self):
        return self.checker.problems(self.ranks)


def judged(model, folder, ranks, rng):
    """Read the model back from its files, and choose a GPU that has all its kernels."""
    checker = ShardChecker(describe(local_folder(write_hollow(model, folder))), CURRENT)
    names = {packing.scheme.preset for packing in checker.model.packings}
    is_old = names <= {"W4A16", "W8A16"}
    return Case(
        folder, checker, ranks, 80 if is_old else 90 if "W4AFP8" in names else rng.choice(GPUS)
    )


def exports(names, work):
    """Yield our own layout of each scheme, with and without experts, at each size."""
    rng = random.Random(SEED)
    for model_type in ("llama", "qwen3_moe"):
        dense = described(model_type, **WHOLE_TILES)
        for name, ranks in itertools.product(names, (1, 2, 4, 8)):
            scheme = preset(name, dense.dtype)
            model = quantized_layout(dense, "compressed-tensors", scheme, kv_cache=ranks == 2)
            case = judged(model, work / f"{model_type}-{name}-{ranks}", ranks, rng)
            assert not case.problems, case.folder
            assert "--enable-expert-parallel" not in case.flags
            yield case


def written_by_others(share):
    """Yield what llm-compressor and ModelOpt really wrote."""
    folders = sorted([*FIXTURES.glob("llmcompressor-*"), *FIXTURES.glob("modelopt-*")])
    for folder in folders[share::SHARES]:
        checker = ShardChecker(describe(local_folder(folder)), CURRENT)
        yield from (Case(folder, checker, ranks, 90) for ranks in (1, 2))


def cases_of(model_type, work):
    """Yield seeded cases and, for those that we refuse, one of our repairs."""
    rng = random.Random(f"{SEED} {model_type}")
    for size in range(MODELS):
        dense = random_dense(rng, model_type, flips_tie=not size)
        # A sound one, so that no fault of the model itself hides behind another.
        sound = quantized_layout(dense, "compressed-tensors", Scheme(4, 32, True))
        yield judged(sound, work / f"{model_type}-{size}", 1, rng)
        for number in range(CASES):
            folder, ranks = (
                work / f"{model_type}-{size}-{number}",
                rng.choice([1, 2, 2, 3, 4, 4, 8]),
            )
            model = random_storage(rng, dense)
            try:
                case = judged(model, folder, ranks, rng)
            except RefusedError:  # wrong targets can promise zero points that a layer lacks
                assert model.label == MISTAKEN, folder
                continue
            checker = case.checker
            assert case.problems or not checker.unknown, folder
            if model.label != MISTAKEN:  # ours are right, even with no headers to look at
                codes = {problem.code for problem in checker.streaming_problems()}
                assert not codes & {"skip-list", "targets"}, folder
            yield case
            if case.problems and (ways := repairs(checker, [ranks])):
                repaired = aligned_layout(checker, rng.choice(ways))
                case = judged(repaired, work / f"{folder.name}-repaired", ranks, rng)
                assert not case.problems, folder
                yield case


def ask_vllm(cases, work):
    files = [work / "cases.json", work / "answers.json"]
    files[0].write_text(json.dumps([(str(c.folder), c.flags, c.capability) for c in cases]))
    oracle = Path(__file__).parents[1] / "support" / "oracle.py"
    subprocess.run([VLLM.program("python", silent), "-P", oracle, *files], check=True)
    return json.loads(files[1].read_text())


def refusal_in(answer, case):
    """It is a refusal too if vLLM leaves a weight or a scale unloaded, or misreads a scheme."""
    if answer["refusal"]:
        return answer["refusal"]
    unloaded, model = answer["unloaded"], case.checker.model
    if not case.checker.tracks_weights() and "gpt_oss" not in case.folder.name:
        alarms = ".experts." if "granitemoehybrid" in case.folder.name else "_bias$|input.*_scale$"
        unloaded = [name for name in unloaded if not re.search(alarms, name)]
    is_warned = any("takes scales of 1" in warning for warning in case.checker.warnings)
    if unloaded := unloaded + ([] if is_warned else answer["unloaded_cache_scales"]):
        return f"not loaded: {unloaded[:2]}"
    if answer["fp8_cache"] != model.kv_cache:
        return "the cache is not as declared"
    taken = Counter((block, group_scheme(group)) for block, group in answer["schemes"])
    if taken and (misread := schemes_held(case.checker) - taken):
        return f"misread: {[(block, scheme.label) for block, scheme in misread]}"
    return None


def schemes_held(checker):
    """Count the schemes in the tensors of each block's modules, as vLLM fuses them."""
    held, packed = Counter(), checker.model.packed
    for number, block in enumerate(checker.structure.blocks):
        for names in (*fused(plain_linears(block)).values(), *(m.linears for m in block.mixtures)):
            held.update({(number, weights_of(packed[name])) for name in names if name in packed})
    return held


@pytest.mark.sweep(1)
@pytest.mark.parametrize("share", range(SHARES))
def test_we_never_accept_what_vllm_refuses_nor_repair_into_it(tmp_path, share):
    types = list(ARCHITECTURES)[share::SHARES]
    cases = [case for model_type in types for case in cases_of(model_type, tmp_path)]
    cases += exports(list(PRESETS)[share::SHARES], tmp_path)
    cases += written_by_others(share)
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
            said = refusal or str(case.problems[0])
            wrong.append((case.folder.name, case.capability, case.flags[1:], said))
    repaired = sum("repaired" in case.folder.name for case in cases)
    print(f"{len(cases)} cases, {repaired} of them repairs", tally, *wrong, sep="\n")
    assert not wrong
    assert accepted >= set(types)
    assert min(tally["both refuse"], tally["both accept"]) > len(cases) / 6
