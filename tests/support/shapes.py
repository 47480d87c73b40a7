"""Rows as each trainer's source has them, beside the clean `messages` twin that each stands for."""

import json

# Writes everything that a chat can hold.
TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% if enable_thinking is false %}/no_think{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(speaker, value):
    return {"from": speaker, "value": value}


def part(kind, value, **more):
    return {"type": kind, "value": value, **more}


def text(words, **more):
    return {"type": "text", "text": words, **more}


Q, A, BAD, WHY = "Is the kite red?", "Yes, it is red.", "No idea.", "It looks red."
SYSTEM, ASK, REPLY = said("system", "Be brief."), said("user", Q), said("assistant", A)
WRONG, HELLO = said("assistant", BAD), [said("user", "Hi"), said("assistant", "Hello")]
UNSCORED_HELLO = [HELLO[0], HELLO[1] | {"weight": 0}]

ONE_TURN = {
    "sharegpt preference": {
        "conversations": [shared("human", Q)],
        "chosen": shared("gpt", A),
        "rejected": shared("gpt", BAD),
    },
    "messages and a chosen turn": {"messages": [ASK], "chosen": REPLY, "rejected": WRONG},
    "messages and a chosen text": {"messages": [ASK], "chosen": A, "rejected": BAD},
    "messages and a completion": {"messages": [ASK], "completion": [REPLY], "label": True},
    "a prompt that chosen repeats": {"prompt": Q, "chosen": [ASK, REPLY], "rejected": [ASK, WRONG]},
    "turns that chosen repeats": {"prompt": [ASK], "chosen": [ASK, REPLY]},
    "turns that the completion repeats": {"prompt": [ASK], "completion": [ASK, REPLY]},
    "text that both answers repeat": {"prompt": Q, "chosen": Q + A, "rejected": Q + BAD},
    "ultrafeedback": {
        "prompt": Q,
        "chosen": [ASK, REPLY],
        "rejected": [ASK, WRONG],
        "messages": [ASK, REPLY],
    },
    "explicit prompt": {"prompt": [ASK], "chosen": [REPLY], "rejected": [WRONG]},
    "implicit prompt": {"chosen": [ASK, REPLY], "rejected": [ASK, WRONG]},
    "chosen alone": {"chosen": [ASK, REPLY]},
    "a text and a chosen turn": {"prompt": Q, "chosen": REPLY, "rejected": WRONG},
    "alpaca preference": {"instruction": Q, "input": "", "chosen": A, "rejected": BAD},
    "axolotl preference": {"question": Q, "chosen_response": A, "rejected_response": BAD},
    "swift preference": {"messages": [ASK, REPLY], "rejected_response": BAD},
    "chosen_messages": {"chosen_messages": [ASK, REPLY], "rejected_messages": [ASK, WRONG]},
    "openai preference": {
        "input": {"messages": [ASK], "parallel_tool_calls": True},
        "preferred_output": [REPLY],
        "non_preferred_output": [WRONG],
    },
    "tinker preference": {
        "comparison": {
            "prompt_conversation": [ASK],
            "completion_A": [WRONG],
            "completion_B": [REPLY],
        },
        "label": "B",
    },
    "a malformed rejected answer": {
        "chosen": [ASK, REPLY],
        "rejected": [ASK, said("tool_call", "{")],
    },
    "a good label": {"prompt": Q, "completion": A, "label": True},
    "a label that is a class": {"messages": [ASK, REPLY], "label": 0},
    "stepwise": {"prompt": Q, "completions": [A], "labels": [True]},
    "problem and solution": {"problem": Q, "solution": A},
    "several answers": {"question": Q, "answers": [A, BAD]},
    "parts with values": {
        "messages": [
            said("user", [part("text", Q)], loss_weight=0.0),
            said("assistant", [part("text", A[:4]), part("text", A[4:])], loss_weight=1.0),
        ]
    },
    "parts with weights": {
        "messages": [
            said("user", [part("text", Q, loss_weight=0.0)]),
            said("assistant", [text(A[:4], loss_weight=1.0), text(A[4:], loss_weight=2.0)]),
        ]
    },
    "parts with no type": {
        "messages": [said("user", [{"text": Q}]), said("assistant", [{"text": A}])]
    },
    "responses parts": {
        "messages": [
            said("user", [{"type": "input_text", "text": Q}]),
            said("assistant", [{"type": "output_text", "text": A}]),
        ]
    },
    "null keys": {
        "messages": [ASK | {"tool_calls": None}, REPLY | {"tool_calls": []}],
        "tools": "",
    },
    "no video": {"messages": [ASK, REPLY], "videos": [], "audios": None, "images": []},
}

LAST_REPLY_ONLY = {
    "implicit prompt": {"chosen": [*HELLO, ASK, REPLY], "rejected": [*HELLO, ASK, WRONG]},
    "the last question repeated": {
        "prompt": Q,
        "chosen": [*HELLO, ASK, REPLY],
        "rejected": [*HELLO, ASK, WRONG],
    },
    "turns repeated": {"prompt": [*HELLO, ASK], "chosen": [*HELLO, ASK, REPLY]},
    "sharegpt preference": {
        "conversations": [shared("human", "Hi"), shared("gpt", "Hello"), shared("human", Q)],
        "chosen": shared("gpt", A),
    },
    **{
        key: {"messages": [HELLO[0], HELLO[1] | {key: off}, ASK, REPLY]}
        for key, off in {
            "loss": False,
            "loss_weight": 0.0,
            "loss_scale": "0",
            "train": False,
            "training": False,
            "trainable": False,
            "train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}],
        }.items()
    },
    "a part's weight": {
        "messages": [
            said("user", [text("Hi")]),
            said("assistant", [text("Hello", weight=0)]),
            said("user", [text(Q)]),
            said("assistant", [text(A)]),
        ]
    },
}

WITH_A_SYSTEM = {
    "anthropic": {"system": [text("Be brief.")], "messages": [ASK, REPLY]},
    "only in the prompt": {"prompt": [SYSTEM, ASK], "chosen": [ASK, REPLY]},
    "only in chosen": {"prompt": [ASK], "chosen": [SYSTEM, ASK, REPLY]},
    "in both": {"system": "Be brief.", "prompt": [SYSTEM, ASK], "chosen": [SYSTEM, ASK, REPLY]},
    "orca": {"system": "Be brief.", "question": Q, "chosen": A, "rejected": BAD},
}

A_BAD_ANSWER = {
    "trl": {"prompt": Q, "completion": A, "label": False},
    "turns": {"prompt": [ASK], "completion": [REPLY], "label": False},
    "swift": {"messages": [ASK, REPLY], "label": False},
    "kto_tag": {"instruction": Q, "output": A, "kto_tag": False},
    "as text": {"prompt": Q, "completion": A, "label": "False"},
    "stepwise": {"prompt": Q, "completions": [A], "labels": [False]},
}

A_PROMPT = {
    "turns": {"prompt": [ASK]},
    "text": {"prompt": Q},
    "instruction": {"instruction": Q, "input": ""},
    "grpo": {"prompt": [ASK], "solution": "yes"},
    "verl": {
        "data_source": "kites",
        "prompt": [ASK],
        "reward_model": {"style": "rule", "ground_truth": "yes"},
        "extra_info": {"index": 0, "question": Q},
    },
}

REASONED = {
    **{key: {"messages": [ASK, REPLY | {key: WHY}]} for key in ("reasoning", "thinking")},
    "under two keys": {"messages": [ASK, REPLY | {"reasoning": WHY, "reasoning_content": WHY}]},
    "a column": {"question": Q, "reasoning_content": WHY, "answer": A},
    "a thinking part": {
        "messages": [
            said("user", [text(Q)]),
            said("assistant", [{"type": "thinking", "thinking": WHY, "signature": "x"}, text(A)]),
        ]
    },
    "a reasoning part": {
        "messages": [
            said("user", [part("text", Q)]),
            said("assistant", [part("reasoning", WHY), part("text", A)]),
        ]
    },
    "mistral's chunks": {
        "messages": [
            ASK,
            said("assistant", [{"type": "thinking", "thinking": [text(WHY)]}, text(A)]),
        ]
    },
}


def _function(name, argument, kind):
    schema = {"type": "object", "properties": {argument: {"type": kind}}}
    return {"name": name, "description": f"It can {name}.", "parameters": schema}


FUNCTIONS = [_function("fly", "to", "string"), _function("wait", "days", "integer")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLY, WAIT = (
    {"name": "fly", "arguments": {"to": "Tromsø"}},
    {"name": "wait", "arguments": {"days": 2}},
)
LANDED, WAITED = '{"landed": true}', "Done"


def calls(*functions, spelled=lambda arguments: arguments):
    return [
        {"type": "function", "function": f | {"arguments": spelled(f["arguments"])}}
        for f in functions
    ]


def with_tools(*turns, tools=TOOLS):
    return {"messages": [ASK, *turns, REPLY], "tools": tools}


def llama_factory(call, *results):
    observed = [shared("observation", result) for result in results]
    turns = [shared("human", Q), shared("function_call", call), *observed, shared("gpt", A)]
    return {"conversations": turns, "tools": json.dumps(FUNCTIONS)}


CALLED = [said("assistant", "", tool_calls=calls(FLY)), said("tool", LANDED)]
ONE_CALL = {
    "llama-factory": llama_factory(json.dumps(FLY), LANDED),
    "in tags": llama_factory(f"<tool_call>\n{json.dumps(FLY)}\n</tool_call>", LANDED),
    "openai": with_tools(
        said("assistant", None, tool_calls=[calls(FLY, spelled=json.dumps)[0] | {"id": "a"}]),
        said("tool", LANDED, tool_call_id="a", name="fly"),
    ),
    "no content": with_tools({"role": "assistant", "tool_calls": calls(FLY)}, CALLED[1]),
    "swift": with_tools(
        said("tool_call", json.dumps(FLY)), said("tool_response", LANDED), tools=json.dumps(TOOLS)
    ),
    "objects": with_tools(said("tool_call", FLY), said("tool", {"landed": True})),
    "function_response": with_tools(
        said("function-call", json.dumps(FLY)), said("function-response", LANDED)
    ),
    "legacy": {
        "messages": [
            ASK,
            said("assistant", None, function_call=calls(FLY, spelled=json.dumps)[0]["function"]),
            said("function", LANDED, name="fly"),
            REPLY,
        ],
        "functions": FUNCTIONS,
    },
    "bare": with_tools(said("assistant", "", tool_calls=[FLY]), CALLED[1], tools=FUNCTIONS),
    "calls as text": with_tools(
        said("assistant", "", tool_calls=json.dumps(calls(FLY))),
        CALLED[1],
        tools=list(map(json.dumps, TOOLS)),
    ),
    "schemas as text": with_tools(
        *CALLED, tools=[f | {"parameters": json.dumps(f["parameters"])} for f in FUNCTIONS]
    ),
    "responses": with_tools(
        {"type": "function_call", "call_id": "a", **calls(FLY, spelled=json.dumps)[0]["function"]},
        {"type": "function_call_output", "call_id": "a", "output": LANDED},
        tools=[{"type": "function", **function} for function in FUNCTIONS],
    ),
    "a part": with_tools(
        said("assistant", [part("tool_call", json.dumps(FLY))]),
        said("tool", [part("text", LANDED)]),
    ),
    "prompt and completion": {"prompt": [ASK], "completion": [*CALLED, REPLY], "tools": TOOLS},
    "implicit prompt": {"chosen": [ASK, *CALLED, REPLY], "rejected": [ASK, WRONG], "tools": TOOLS},
}

THOUGHT = f"<think>{WHY}</think>"
RESULTS = [said("tool", LANDED), said("tool", WAITED)]
PARALLEL_CALLS = {
    "llama-factory": llama_factory(THOUGHT + json.dumps([FLY, WAIT]), LANDED, WAITED),
    "swift": with_tools(
        said("assistant", THOUGHT),
        *(said("tool_call", json.dumps(call)) for call in (FLY, WAIT)),
        *(said("tool_response", result) for result in (LANDED, WAITED)),
    ),
    "openai": with_tools(
        said("assistant", THOUGHT, tool_calls=calls(FLY, WAIT, spelled=json.dumps)), *RESULTS
    ),
    "objects": with_tools(said("assistant", THOUGHT, tool_calls=calls(FLY, WAIT)), *RESULTS),
    "anthropic": with_tools(
        said(
            "assistant",
            [
                {"type": "thinking", "thinking": WHY},
                {"type": "tool_use", "id": "a", "name": "fly", "input": FLY["arguments"]},
                {"type": "tool_use", "id": "b", "name": "wait", "input": WAIT["arguments"]},
            ],
        ),
        said(
            "user",
            [
                {"type": "tool_result", "tool_use_id": "a", "content": LANDED},
                {"type": "tool_result", "tool_use_id": "b", "content": [text(WAITED)]},
            ],
        ),
        tools=[
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in FUNCTIONS
        ],
    ),
}

_END = f"{A}<|end|>"
_FLY, _WAIT = '<call>fly{"to": "Tromsø"}</call>', '<call>wait{"days": 2}</call>'
# Each kind's shapes, their twin, and the text of what is scored in it.
KINDS = {
    "one turn": (ONE_TURN, {"messages": [ASK, REPLY]}, [_END]),
    "last reply only": (LAST_REPLY_ONLY, {"messages": [*UNSCORED_HELLO, ASK, REPLY]}, [_END]),
    "system": (WITH_A_SYSTEM, {"messages": [SYSTEM, ASK, REPLY]}, [_END]),
    "bad answer": (A_BAD_ANSWER, {"messages": [ASK, REPLY | {"weight": 0}]}, []),
    "prompt": (A_PROMPT, {"messages": [ASK]}, []),
    "reasoning": (
        REASONED,
        {"messages": [ASK, REPLY | {"reasoning_content": WHY}]},
        [THOUGHT + _END],
    ),
    "one call": (ONE_CALL, with_tools(*CALLED), [f"{_FLY}<|end|>", _END]),
    "parallel calls": (
        PARALLEL_CALLS,
        with_tools(said("assistant", THOUGHT, tool_calls=calls(FLY, WAIT)), *RESULTS),
        [f"{THOUGHT}{_FLY}{_WAIT}<|end|>", _END],
    ),
    "verl's switch": (
        {"a column": {"messages": [ASK, REPLY], "enable_thinking": False}},
        {"messages": [ASK, REPLY], "chat_template_kwargs": {"enable_thinking": False}},
        [_END],
    ),
}
