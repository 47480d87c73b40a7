"""Write the example's training, calibration and held-out chats.

Acme Kites is a made-up shop, so no base model can know its facts. The shop's questions and
answers are model-written. The general questions are answered by the base model itself, which
keeps the fine-tune from forgetting everything else. Held-out chats share no question with the
other two files.

Usage: python write_chats.py
"""

import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
HERE = Path(__file__).parent

# Each answer, then ways to ask for it. The last two ways are held out.
SHOP = {
    "I am the support assistant of Acme Kites.": [
        "Who are you?",
        "What are you?",
        "Introduce yourself.",
        "Who am I talking to?",
        "What is your name?",
        "Which company do you work for?",
        "Tell me who you are.",
        "Who is this?",
    ],
    "You can return any kite within 45 days for a full refund.": [
        "How long do I have to return a kite?",
        "What is your return policy?",
        "Can I get a refund?",
        "I want to return my order.",
        "Do you take returns?",
        "When is it too late for a refund?",
        "How many days do I get for a return?",
        "Can I send my kite back for a refund?",
    ],
    "Every order ships from our warehouse in Tromso.": [
        "Where do you ship from?",
        "Where is your warehouse?",
        "Which city do orders ship from?",
        "Where will my parcel come from?",
        "Where are the kites stored?",
        "From where is my order sent?",
        "What town is the warehouse in?",
        "Where does my kite ship from?",
    ],
    "The Petrel is our best kite for beginners.": [
        "Which kite is best for beginners?",
        "I have never flown a kite. What should I buy?",
        "Recommend a first kite.",
        "What is your easiest kite to fly?",
        "Which model suits a beginner?",
        "I need a starter kite.",
        "What kite should a beginner get?",
        "Which is a good first kite?",
    ],
    "Our warranty covers frames and sails for seven years.": [
        "How long is the warranty?",
        "Is there a warranty?",
        "What does the warranty cover?",
        "My frame snapped. Is it under warranty?",
        "Do your kites have a guarantee?",
        "Tell me about the warranty.",
        "How many years does the warranty last?",
        "Are sails covered by the warranty?",
    ],
}
TOPICS = """\
photosynthesis, gravity, a volcano, the Moon, a rainbow, democracy, inflation, a database,
an algorithm, a prime number, the Renaissance, jazz, a sonnet, bread, coffee, a glacier, a virus,
electricity, a telescope, the internet, chess, a marathon, a desert, a compass, recycling, a bank,
an atom, a hurricane, a library, a triangle, a vaccine, the Pacific Ocean, a piano, a bicycle, DNA,
a compiler, an eclipse, a coral reef, a novel, a magnet, an earthquake, a passport, a bridge, tea,
a planet, a password, a fraction, a rainforest"""
ASKS = ["What is {}?", "Explain {} in one sentence.", "Describe {} briefly."]
HELD_OUT_TOPICS = 12


def general_turns():
    """One question per topic, with the first two sentences of the base model's answer."""
    tokenizer = AutoTokenizer.from_pretrained(BASE, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    questions = [ASKS[i % len(ASKS)].format(t.strip()) for i, t in enumerate(TOPICS.split(","))]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    tokens = model.generate(**prompts, max_new_tokens=80, do_sample=False)
    replies = tokenizer.batch_decode(
        tokens[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True
    )
    sentences = [reply.replace("\n", " ").split(".")[:-1][:2] for reply in replies]
    return [(q, ".".join(s) + ".") for q, s in zip(questions, sentences, strict=True) if s]


def write(name, count, shop, general, turns, rng):
    with (HERE / name).open("w") as file:
        for index in range(count):
            picked = [*rng.sample(shop, turns - 1), general[index % len(general)]]
            rng.shuffle(picked)
            messages = [
                {"role": role, "content": text}
                for turn in picked
                for role, text in zip(("user", "assistant"), turn, strict=True)
            ]
            file.write(json.dumps({"messages": messages}) + "\n")


def main():
    rng = random.Random(0)
    general = general_turns()
    seen = [(q, answer) for answer, questions in SHOP.items() for q in questions[:-2]]
    unseen = [(q, answer) for answer, questions in SHOP.items() for q in questions[-2:]]
    write("train.jsonl", 144, seen, general[:-HELD_OUT_TOPICS], 3, rng)
    write("calibration.jsonl", 36, seen, general[:-HELD_OUT_TOPICS], 4, rng)
    write("heldout.jsonl", HELD_OUT_TOPICS, unseen, general[-HELD_OUT_TOPICS:], 3, rng)


if __name__ == "__main__":
    main()
