"""A check of the shop's own, for the `run` step: a call that is streamed must arrive whole."""

import json
import os
import sys
from pathlib import Path
from urllib.request import Request, urlopen

row = json.loads(Path(__file__).with_name("heldout.jsonl").read_text().splitlines()[0])
*prompt, reply = row["messages"]
body = {
    "model": os.environ["QUANTSHIP_MODEL"],
    "messages": prompt,
    "tools": row["tools"],
    "temperature": 0,
    "max_tokens": 48,
    "stream": True,
}
url = f"{os.environ['OPENAI_BASE_URL']}/chat/completions"
request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
with urlopen(request) as stream:
    events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]

calls = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls") or ()]
arguments = "".join(call["function"].get("arguments") or "" for call in calls)
if json.loads(arguments or "null") != reply["tool_calls"][0]["function"]["arguments"]:
    sys.exit(f"The streamed arguments were {arguments!r}.")
print(json.dumps({"chunks": len(calls)}))  # the last line becomes the step's metrics
