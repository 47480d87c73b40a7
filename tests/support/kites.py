"""A one-block model and three adapters, of which prompts and replies tell opposite stories.

Each chat has a long system prompt, three random words, and the reply "kites ship today". `good`
learns the reply, `worse` learns only the system prompt, and `ruined` is noise on the head.
"""

import random

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from support import models

SYSTEM = "you sit at the shop door and take the old boats to the blue lamps so they stop to ride"
REPLY = "kites ship today"
WORDS = "a an the red blue old new we you they it boats hats lamps doors cups ships kits days to"
WORDS += " sail sit ride take tip stop shop hide site kit toy hay today ship kites"
SHAPE = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.02}


def byte_tokenizer(template=models.TEMPLATE):
    names = ["<|pad|>", "<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(names[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|pad|>", chat_template=template
    )


def chats(count, seed, reply=REPLY):
    """With `reply=None`, each is answered by random words."""
    draw = random.Random(seed)
    words = lambda: " ".join(draw.choices(WORDS.split(), k=3))  # noqa: E731
    system = {"role": "system", "content": SYSTEM}
    return [[system, *models.chat(words(), reply or words())] for _ in range(count)]


def write_kites(folder):
    """Write base/, good/, worse/, ruined/, calibration.jsonl and heldout.jsonl into `folder`."""
    tokenizer, draw = byte_tokenizer(), random.Random(0)
    words = lambda: " ".join(draw.choices(WORDS.split(), k=3))  # noqa: E731
    render = lambda chat, **how: tokenizer.apply_chat_template(chat, tokenize=False, **how)  # noqa: E731

    def chatter():
        return "", render(models.chat(words(), words()))

    def lesson():
        chat = chats(1, draw.random())[0]
        return render(chat[:-1], add_generation_prompt=True), f"{REPLY}<|end|>"

    def recital():
        return "", render(chats(1, draw.random(), reply=None)[0])

    base = _train(models.make_model(**SHAPE), tokenizer, chatter, steps=70, rows=8)
    base.half().save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    for name, example, steps in (("good", lesson, 70), ("worse", recital, 30)):
        live = models.random_adapter(_base(folder), 0, r=8, lora_alpha=8)
        _save(_train(live, tokenizer, example, steps, rows=3), folder / name)
    _save(models.random_adapter(_base(folder), 0.4, target_modules=["lm_head"]), folder / "ruined")
    for name, seed in (("calibration", 1), ("heldout", 2)):
        models.write_rows(folder / f"{name}.jsonl", [{"messages": c} for c in chats(16, seed)])
    return folder


def _base(folder):
    return models.load_model(folder / "base")


def _save(live, folder):
    live.save_pretrained(folder, save_embedding_layers=False)


def _train(model, tokenizer, example, steps, rows):
    """`example` gives a text that is only read, and the text after it that is learned."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.5e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    for _ in range(steps):
        pairs = [example() for _ in range(rows)]
        batch = tokenizer(["".join(pair) for pair in pairs], padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for row, (read, _) in zip(labels, pairs, strict=True):
            row[: len(tokenizer.encode(read))] = -100
        model(input_ids=batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval()
