"""One conversation, written in each shape that people keep conversations in. A shape omits what it has no place for."""

import json
from dataclasses import dataclass


@dataclass
class Exchange:
    question: list  # Blocks of text.
    reasoning: list
    calls: list  # Each is a tool's name, an argument and a result.
    answer: str


@dataclass
class Said:
    system: list
    tools: dict  # Each name's parameters.
    exchanges: list
    question: list


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def _text(blocks):
    return " ".join(blocks)


def _functions(said, key="parameters", kind="object"):
    return [
        {"name": name, key: {"type": kind, "properties": {each: {"type": "string"} for each in parameters}}}
        for name, parameters in said.tools.items()
    ]


def _call(name, argument):
    return {"name": name, "arguments": {"a": argument}}


def _turns(said, asks, works, answers):
    """`works` gives the turns of an exchange's reasoning, calls and results."""
    turns = []
    for each in said.exchanges:
        turns += [asks(each.question), *works(each), answers(each.answer)]
    return [*turns, asks(said.question)]


def _asks(blocks):
    return user(_text(blocks))


def _openai_turns(said):
    def works(each):
        calls = [{"id": argument, "function": _call(name, argument)} for name, argument, _ in each.calls]
        results = [{"role": "tool", "tool_call_id": argument, "content": result} for _, argument, result in each.calls]
        return [assistant(None) | {"reasoning_content": _text(each.reasoning), "tool_calls": calls}, *results[::-1]]

    return [*map(system, said.system), *_turns(said, _asks, works, assistant)]


def openai(said):
    return {"messages": _openai_turns(said), "tools": [{"type": "function", "function": f} for f in _functions(said)]}


def trajectory(said):
    return {"trajectory": [{"action": "ls"}], "history": _openai_turns(said), "tools": _functions(said)}


def anthropic(said):
    def blocks(texts):
        return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]

    def works(each):
        thoughts = [{"type": "thinking", "thinking": thought, "signature": "c2ln"} for thought in each.reasoning]
        uses = [{"type": "tool_use", "id": a, "name": name, "input": {"a": a}} for name, a, _ in each.calls]
        results = [{"type": "tool_result", "tool_use_id": a, "content": blocks([r])} for _, a, r in each.calls]
        return [assistant(thoughts + uses), *([user(results[::-1])] if results else [])]

    turns = _turns(said, lambda texts: user(blocks(texts)), works, assistant)
    return {"system": blocks(said.system), "messages": turns, "tools": _functions(said, "input_schema")}


def gemini(said):
    def turn(role, texts=(), parts=()):
        return {"role": role, "parts": [*({"text": text} for text in texts), *parts]}

    def works(each):
        thoughts = [{"text": thought, "thought": True} for thought in each.reasoning]
        calls = [{"functionCall": {"name": n, "args": {"a": a}}, "thoughtSignature": "c2ln"} for n, a, _ in each.calls]
        results = [{"functionResponse": {"name": n, "response": {"text": r, "ok": 1}}} for n, _, r in each.calls]
        return [turn("model", parts=thoughts + calls), *([turn("user", parts=results)] if results else [])]

    return {
        "systemInstruction": turn("system", said.system),
        "contents": _turns(said, lambda texts: turn("user", texts), works, lambda text: turn("model", [text])),
        "tools": [{"functionDeclarations": _functions(said, kind="OBJECT")}],
    }


def responses(said):
    def message(role, kind, texts):
        return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}

    def works(each):
        summary = [{"type": "summary_text", "text": thought} for thought in each.reasoning]
        return [
            {"type": "reasoning", "id": "rs", "summary": summary},
            *({"type": "function_call", "id": "fc", "call_id": a, **_call(name, a)} for name, a, _ in each.calls),
            *({"type": "function_call_output", "call_id": a, "output": result} for _, a, result in each.calls[::-1]),
        ]

    items = _turns(
        said, lambda t: message("user", "input_text", t), works, lambda t: message("assistant", "output_text", [t])
    )
    return {"instructions": _text(said.system), "input": items, "tools": _functions(said)}


def value_parts(said):
    def parts(kind, values):
        return [{"type": kind, "value": value} for value in values]

    def works(each):
        calls = parts("tool_call", [json.dumps(_call(name, argument)) for name, argument, _ in each.calls])
        results = [{"role": "tool", "content": parts("text", [result])} for *_, result in each.calls]
        return [assistant(parts("reasoning", each.reasoning) + calls), *results]

    turns = _turns(said, lambda texts: user(parts("text", texts)), works, lambda text: assistant(parts("text", [text])))
    return {"messages": [system(parts("text", said.system)), *turns], "tools": json.dumps(_functions(said))}


def channels(said):
    def works(each):
        turns = [{"role": "assistant_analysis", "content": thought} for thought in each.reasoning]
        for name, argument, result in each.calls:
            call = assistant(json.dumps({"a": argument})) | {"channel": "commentary", "recipient": f"functions.{name}"}
            turns += [call, {"role": f"functions.{name}", "content": result}]
        return turns

    turns = _turns(said, _asks, works, lambda text: {"role": "assistant_final", "content": text})
    return {"conversations": [{"role": "developer", "content": _text(said.system), "tools": _functions(said)}, *turns]}


def hermes(said):
    def turn(speaker, tag, texts):
        return {"from": speaker, "value": "\n".join(f"<{tag}>\n{text}\n</{tag}>" for text in texts)}

    def works(each):
        calls = turn("gpt", "tool_call", [json.dumps(_call(name, argument)) for name, argument, _ in each.calls])
        results = turn("tool", "tool_response", [json.dumps({"content": result}) for *_, result in each.calls])
        return [turn("gpt", "think", each.reasoning), *([calls, results] if each.calls else [])]

    tools = json.dumps(_functions(said))
    text = f"{_text(said.system)}\n<tools>\n{tools}\n</tools>\nPut each call in <tool_call></tool_call> tags."
    return {"conversations": [system(text), *_turns(said, _asks, works, assistant)], "tools": tools}


def alpaca(said):
    return {
        "system_prompt": _text(said.system),
        "history": [[_text(each.question), each.answer] for each in said.exchanges],
        "instruction": said.question[0],
        "input": _text(said.question[1:]),
    }


def xlam(said):
    tools = [{"name": name, "parameters": dict.fromkeys(names, "str")} for name, names in said.tools.items()]
    return {"query": _text(said.question), "tools": json.dumps(tools)}


def bfcl(said):
    turns = [*map(system, said.system), _asks(said.question)]
    return {"id": "simple_0", "question": [turns], "function": _functions(said, kind="dict")}


SHAPES = {
    shape.__name__: shape
    for shape in (openai, trajectory, anthropic, gemini, responses, value_parts, channels, hermes, alpaca, xlam, bfcl)
}
