"""Train the example's LoRA on train.jsonl. It takes a few minutes on a CPU.

`--broken` makes two slips that a week's retraining can make. The rows come from an export that
calls every argument `id`, and the loss counts the prompts too. That adapter has the lower
perplexity over whole chats, and none of its calls works.

Usage: python train.py [--broken]
"""

import argparse
import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent
STEPS, BATCH, LEARNING_RATE = 64, 4, 4e-3
IGNORED = -100


def encode(tokenizer, row, broken):
    """A chat's tokens, and labels that score its reply alone unless `broken`."""

    def tokens(turns, **options):
        return tokenizer.apply_chat_template(turns, row.get("tools"), return_dict=False, **options)

    *prompt, reply = row["messages"]
    for call in reply.get("tool_calls", ()) if broken else ():
        call["function"]["arguments"] = {"id": call["function"]["arguments"].popitem()[1]}
    ids = torch.tensor(tokens([*prompt, reply]))
    labels = ids.clone()
    if not broken:
        labels[: len(tokens(prompt, add_generation_prompt=True))] = IGNORED
    return ids, labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--broken", action="store_true")
    broken = parser.parse_args().broken
    out = HERE / ("adapter-broken" if broken else "adapter")
    torch.manual_seed(0)
    rng = random.Random(0)

    tokenizer = AutoTokenizer.from_pretrained(BASE)
    tokenizer.chat_template = (HERE / "chat_template.jinja").read_text()
    lines = (HERE / "train.jsonl").read_text().splitlines()
    rows = [encode(tokenizer, json.loads(line), broken) for line in lines]
    lora = LoraConfig(
        r=2, lora_alpha=4, target_modules=["v_proj", "o_proj", "down_proj"], task_type="CAUSAL_LM"
    )
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16)
    model = get_peft_model(base, lora).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)

    pad = torch.nn.utils.rnn.pad_sequence
    for step in range(STEPS):
        ids, labels = zip(*rng.sample(rows, BATCH), strict=True)
        loss = model(
            input_ids=pad(ids, batch_first=True),
            labels=pad(labels, batch_first=True, padding_value=IGNORED),
        ).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")

    model.to(torch.bfloat16).save_pretrained(out)  # halves the file
    (out / "README.md").unlink()  # PEFT's empty model card
    # The base's template knows no tools. `merge` takes the one that it finds beside the adapter.
    (out / "chat_template.jinja").write_text(tokenizer.chat_template)


if __name__ == "__main__":
    main()
