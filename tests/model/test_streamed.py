import pytest
import torch

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import RefusedError
from quantship.evaluation.fidelity import token_log_probabilities
from quantship.model.batches import TokenRow, make_batches
from quantship.model.loader import round_at_random
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace

from support import models

CPU = torch.device("cpu")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", models.TEXT_FAMILIES)
def test_streaming_padded_rows_gives_what_transformers_gives(tmp_path, family, tied):
    window = {"sliding_window": 8} if family in ("mistral", "gemma2", "gemma3_text") else {}
    model = models.make_model(family, tie_word_embeddings=tied, **window)
    folder = models.save_model(model, tmp_path)
    rows = [models.token_rows(1, length, seed=length)[0] for length in (7, 40, 2, 19)]
    streamed = StreamedModel(Checkpoint(folder).dense(), Workspace(CPU, tmp_path))

    whole = models.load_model(folder)
    whole.set_attn_implementation("eager")
    found = token_log_probabilities(streamed, [TokenRow(tuple(row.tolist()), "") for row in rows])
    for row, scores in zip(rows, found, strict=True):
        expected = models.logits(whole, row[None])[0, :-1].log_softmax(-1).gather(1, row[1:, None])
        torch.testing.assert_close(
            torch.tensor([*scores.values()]), expected[:, 0], atol=1e-4, rtol=1e-4
        )


def test_tensors_that_do_not_fit_the_config_are_refused(tmp_path):
    folder = models.save_model(models.make_model(), tmp_path)
    models.edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.raises(RefusedError, match=r"model\.layers\.1\..* not absent"):
        StreamedModel(Checkpoint(folder).dense(), Workspace(CPU, tmp_path))


def test_random_rounding_keeps_an_update_that_plain_rounding_erases():
    torch.manual_seed(0)
    base = torch.randn(200, 500).bfloat16().float()
    update = base.abs() * torch.randn_like(base).sign() * 2**-11

    def kept(rounded):
        return ((rounded - base) * update).sum() / update.square().sum()

    assert kept((base + update).bfloat16()) == 0
    assert kept(round_at_random(base + update, torch.bfloat16)) == pytest.approx(1, abs=0.05)
    assert torch.equal(round_at_random(base, torch.bfloat16), base.bfloat16())


def test_batches_are_bounded_and_large_ones_are_hardly_padded():
    rows = [TokenRow((1,) * length, "") for length in range(20, 1000, 7)]
    batches = make_batches(rows, CPU, 16384)
    assert sorted(n for batch in batches for n in batch.numbers) == list(range(len(rows)))
    assert max(batch.ids.numel() for batch in batches) <= 16384
    assert sum(b.ids.numel() for b in batches) < 1.15 * sum(len(row.ids) for row in rows)
