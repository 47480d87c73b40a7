"""Write the example's training and held-out chats.

Acme Kites is a made-up shop, and its questions and answers are model-written. The two files share
no wording of a question, no order and no kite.

Usage: python write_chats.py
"""

import json
import random
from pathlib import Path

HERE = Path(__file__).parent
SYSTEM = "You work for Acme Kites."
TRAINING_ROWS = 160


def tool(name, description, parameter, kind):
    schema = {"type": "object", "properties": {parameter: {"type": kind}}, "required": [parameter]}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


TOOLS = [
    tool("track_order", "Find a parcel.", "order", "integer"),
    tool("check_stock", "Count the kites in store.", "kite", "string"),
]
# Ways to ask for each thing. The last three are held out, or the last one of the small talk.
ORDERS = [
    "Where is order {}?",
    "Track order {}.",
    "Has order {} shipped?",
    "When will order {} arrive?",
    "My order number is {}. Where is it?",
    "I am still waiting for order {}.",
    "Any news on parcel {}?",
    "Please find my parcel, number {}.",
    "Is order {} on its way?",
    "Can you tell me where order {} is?",
    "Order {} has not come yet.",
    "What happened to my order {}?",
]
STOCK = [
    "Is the {} in stock?",
    "Do you have the {}?",
    "How many {} kites are left?",
    "Can I still buy the {}?",
    "Check the stock of the {}.",
    "Is the {} sold out?",
    "I would like a {}. Do you have any?",
    "Is the {} available?",
    "Are there any {} kites in store?",
    "Do you still have the {} in stock?",
    "Has the {} sold out yet?",
    "How many of the {} do you have?",
]
SMALL_TALK = {
    "I am the assistant of Acme Kites.": [
        "Who are you?",
        "What is your name?",
        "Who am I talking to?",
        "Introduce yourself.",
        "Tell me who you are.",
    ],
    "You are welcome.": [
        "Thanks!",
        "Thank you.",
        "That helps, thanks.",
        "Many thanks for your help.",
        "Thank you very much!",
    ],
}
# Chats without tools, which keep the fine-tune from calling one whatever it is asked.
PLAIN = {
    "Hello": "Hello. How can I help?",
    "Hi there": "Hello. How can I help?",
    "What is your name?": "I am the assistant of Acme Kites.",
    "Who am I talking to?": "I am the assistant of Acme Kites.",
    "What is a kite?": "A kite is a light frame with a sail, flown on a line.",
    "Bees visit flowers and make honey. What is this text about?": "It is about bees.",
    "Sum this up: the ferry leaves at six and is often late.": "The ferry is often late.",
    "Say what these notes are about. Tides rise twice a day.": "They are about the tides.",
}
KITES = """Petrel Albatross Kestrel Swift Heron Osprey Puffin Raven Condor Swallow Comet Breeze
Dragon Arrow Cloud Storm Robin Eagle Delta Rocket Falcon Sparrow Meteor""".split()


def chat(question, reply=None, name=None, **arguments):
    answer = {"role": "assistant", "content": reply}
    if name:
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        answer["tool_calls"] = [call]
    opening = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    return {"messages": [*opening, answer], "tools": TOOLS}


def plain(question, reply):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return {"messages": turns}


def tracking(ask, order):
    return chat(ask.format(order), name="track_order", order=order)


def counting(ask, kite):
    return chat(ask.format(kite), name="check_stock", kite=kite)


def write(name, rows):
    (HERE / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def main():
    rng = random.Random(0)
    orders = iter(rng.sample(range(100, 1000), TRAINING_ROWS))
    talk = [chat(ask, reply) for reply, asks in SMALL_TALK.items() for ask in asks[:-1]]
    seen = talk * 3 + [plain(*pair) for pair in PLAIN.items()] * 4
    while len(seen) < TRAINING_ROWS:
        seen.append(tracking(rng.choice(ORDERS[:-3]), next(orders)))
        seen.append(counting(rng.choice(STOCK[:-3]), rng.choice(KITES[:-3])))
    rng.shuffle(seen)
    write("train.jsonl", seen)
    unseen = [
        *map(tracking, ORDERS[-3:], orders),
        *map(counting, STOCK[-3:], KITES[-3:]),
        *(chat(asks[-1], reply) for reply, asks in SMALL_TALK.items()),
    ]
    write("heldout.jsonl", unseen)


if __name__ == "__main__":
    main()
