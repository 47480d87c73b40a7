"""A message's content, sorted into text and images, reasoning, tool calls and their results."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from quantship.data.columns import Fields, as_list, first_filled, is_false, normalized_fields
from quantship.data.media import source_in, unsupported
from quantship.data.tools import Call, read_calls
from quantship.errors import refusal

Part = dict[str, Any]

# Where trainers say, of a message or of a part, whether it is trained on.
WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training", "trainable")
REASONING = ("reasoning_content", "reasoning", "thinking")

_WORDS = ("text", "value", "content")
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("thinking", "reasoning", "redacted_thinking"), "reasoning"),
    **dict.fromkeys(("tool_use", "tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "tool_response"), "result"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}


@dataclass
class Content:
    parts: list[Part] = field(default_factory=list)  # an image's part has its `source`, if any
    reasoning: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    results: list[Fields] = field(default_factory=list)  # each is a message of a tool's
    trained: list[bool | None] = field(default_factory=list)  # for each part that was given


def is_trained(fields: Mapping[str, Any]) -> bool | None:
    """Whether a message or a part counts in training, if it says."""
    weights = [fields[key] for key in WEIGHTS if fields.get(key, "") != ""]
    return not any(map(is_false, weights)) if weights else None


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def read_content(given: Any, what: str, place: str) -> Content:
    """Read text, a number, or parts in any trainer's spelling. `what` names their message."""
    if isinstance(given, str) or type(given) in (int, float):
        return Content([text_part(str(given))])
    content, is_openai = Content(), True
    for each in as_list(given) if given is not None else ():
        part = normalized_fields(each) if isinstance(each, dict) else {}
        _add(content, part, what, place)
        content.trained.append(is_trained(part))
        is_openai &= "value" not in part and "content" not in part and is_trained(part) is None
    if not is_openai or content.reasoning or content.calls:
        content.parts = _run_together(content.parts)
    return content


def read_result(given: Any, what: str, place: str) -> Content:
    """Read what a tool returned. Unless that is text or parts, the model sees it as JSON."""
    kinds = (isinstance(each, dict) and each.get("type") for each in as_list(given))
    is_parts = isinstance(given, list) and given and all(str(kind) in _KINDS for kind in kinds)
    if not (is_parts or isinstance(given, str | None)):
        given = json.dumps(given, ensure_ascii=False, default=str)
    return read_content(given, what, place)


def _add(content: Content, part: Fields, what: str, place: str) -> None:
    # With no type, its one key says what it is. With more keys, it is some other object.
    keys = [key for key in part if key not in WEIGHTS]
    named = part.get("type") or (keys[0] if len(keys) == 1 and keys[0] in _KINDS else "")
    words = part.get(first_filled(part, _WORDS), "" if part.keys() & _WORDS else None)
    match _KINDS.get(str(named)):
        case "text" if isinstance(words, str) or type(words) in (int, float):
            content.parts.append(text_part(str(words)))
        case "image":
            content.parts.append({"type": "image", "source": source_in(part)})
        case "reasoning":  # Mistral's is itself in parts, and a redacted one has no words
            thought = read_content(part.get(first_filled(part, REASONING), words), what, place)
            content.reasoning += (each.get("text", "") for each in thought.parts)
        case "call":
            content.calls += read_calls(part.get("tool_call") or words or part, what, place)
        case "result":
            answered = part.get("tool_use_id") or part.get("tool_call_id")
            content.results.append(
                {"role": "tool", "tool_call_id": answered, "content": words or ""}
            )
        case "video" | "audio" as kind:
            raise unsupported(kind, what, place)
        case None if str(named).isidentifier() and len(str(named)) <= 30:
            remedy = "Give it text, images, reasoning, tool calls or their results."
            raise refusal(f"{what} has a part of the unknown type `{named}`", place, remedy)
        case _:
            remedy = (
                "Give its content as text or as parts. `columns` can name a field of an object."
            )
            raise refusal(f"{what} lacks a role or content", place, remedy)


def _run_together(parts: list[Part]) -> list[Part]:
    """Join neighbouring texts as trainers do. vLLM puts a line break between OpenAI's parts."""
    joined: list[Part] = []
    for part in parts:
        if joined and "text" in part and "text" in joined[-1]:
            joined[-1] = text_part(joined[-1]["text"] + part["text"])
        else:
            joined.append(part)
    return joined
