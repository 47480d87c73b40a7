import gc

import pytest
import torch

from quantship.checkpoint.reader import Checkpoint
from quantship.errors import RefusedError
from quantship.evaluation.fidelity import token_log_probabilities
from quantship.model.batches import TokenRow
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace, choose_device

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


def test_activations_spill_past_the_budget_and_give_their_space_back(tmp_path):
    tensors = torch.randn(3, 10, 25)
    workspace = Workspace(CPU, tmp_path, budget=2500)
    kept = [workspace.keep(tensor) for tensor in tensors]
    assert len(list(tmp_path.iterdir())) == 1
    assert torch.equal(torch.stack([fetch() for fetch in kept]), tensors)
    del kept
    gc.collect()
    again = workspace.keep(tensors[0])
    assert not list(tmp_path.iterdir())
    assert torch.equal(again(), tensors[0])


@pytest.mark.parametrize(("available", "expected"), [(True, "cuda"), (False, "cpu")])
def test_auto_takes_cuda_when_there_is_one(monkeypatch, available, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(available))
    assert choose_device("auto").type == expected
    with pytest.raises(RefusedError, match="not available"):
        choose_device("cuda:1")
