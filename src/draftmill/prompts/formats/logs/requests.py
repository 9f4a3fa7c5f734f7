"""What a logged request says beside its messages: its sampling, and its switches for the chat template."""

from typing import Any

from draftmill.prompts.formats.fields import first_of, parse_if_nested
from draftmill.prompts.prompt import TemplateArgs
from draftmill.prompts.rows import column_name

_HOLDERS = ("generationconfig", "generation_config", "inferenceconfig", "sampling_params", "extra_body", "options")
SETTINGS_COLUMNS = frozenset({"chat_template_kwargs", "reasoning_effort", "extra_body"})
SAMPLING_COLUMNS = frozenset({*_HOLDERS, "metadata", "temperature", "top_p"} - {"options"})


def with_nested_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Lifts the settings that an API keeps in an object of their own. A peer's token row has them in `metadata`."""
    lifted = fields
    for name in ("metadata", *_HOLDERS):
        held = parse_if_nested(lifted[name]) if name in lifted else None
        if isinstance(held, dict):
            lifted = {column_name(key): value for key, value in held.items() if value is not None} | lifted
    return lifted


def sampling_in(request: dict[str, Any]) -> tuple[float, float] | None:
    settings = with_nested_settings(request)
    if "temperature" not in settings:
        return None
    top_p = first_of(settings, "top_p", "topp")
    try:  # A table has numbers as text.
        temperature, top_p = float(settings["temperature"]), float(1 if top_p is None else top_p)
    except (TypeError, ValueError, OverflowError):
        return None
    return (temperature, top_p) if 0 <= temperature <= 2 and 0 < top_p <= 1 else None


def template_args_in(request: dict[str, Any]) -> TemplateArgs:
    if SETTINGS_COLUMNS.isdisjoint(request) and "reasoning" not in request:
        return ()
    settings = with_nested_settings(request)
    reasoning = settings.get("reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else settings.get("reasoning_effort")
    given = parse_if_nested(settings.get("chat_template_kwargs"))
    arguments = {"reasoning_effort": effort} | (given if isinstance(given, dict) else {})
    return tuple(
        sorted((str(name), value) for name, value in arguments.items() if isinstance(value, str | int | float))
    )
