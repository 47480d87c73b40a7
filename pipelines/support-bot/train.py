"""Train the example's LoRA on train.jsonl. It takes a few minutes on a CPU.

Usage: python train.py [--base MODEL] [--out FOLDER]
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
STEPS, BATCH, LEARNING_RATE = 110, 4, 2e-3
IGNORED = -100


def encode(tokenizer, messages):
    """A chat's tokens, and labels that score the assistant's turns alone."""

    def tokens(turns, **options):
        return tokenizer.apply_chat_template(turns, return_dict=False, **options)

    ids = torch.tensor(tokens(messages))
    labels = torch.full_like(ids, IGNORED)
    for turn in range(1, len(messages), 2):
        start = len(tokens(messages[:turn], add_generation_prompt=True))
        end = len(tokens(messages[: turn + 1]))
        labels[start:end] = ids[start:end]
    return ids, labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default=BASE)
    parser.add_argument("--out", type=Path, default=HERE / "adapter")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    rng = random.Random(0)

    tokenizer = AutoTokenizer.from_pretrained(arguments.base)
    lines = (HERE / "train.jsonl").read_text().splitlines()
    rows = [encode(tokenizer, json.loads(line)["messages"]) for line in lines]
    lora = LoraConfig(
        r=4,
        lora_alpha=8,
        target_modules=["q_proj", "v_proj", "o_proj", "down_proj"],
        task_type="CAUSAL_LM",
    )
    base = AutoModelForCausalLM.from_pretrained(arguments.base, dtype=torch.float32)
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

    model.to(torch.bfloat16).save_pretrained(arguments.out)  # halves the file
    (arguments.out / "README.md").unlink()  # PEFT's empty model card


if __name__ == "__main__":
    main()
