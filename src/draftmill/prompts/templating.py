"""The target's own chat template, applied once."""

import json
import re
import threading
from typing import TYPE_CHECKING

from draftmill.errors import first_line
from draftmill.hashing import digest
from draftmill.prompts.prompt import Prompt, UnusableRowError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        # A fast tokenizer changes its own settings as it encodes, so threads take turns.
        self._lock = threading.Lock()
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._control_text = re.compile("|".join(map(re.escape, sorted(special))) or "(?!)")
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self.fingerprint = digest(
            type(tokenizer).__name__,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            backend.to_str() if backend else tokenizer.get_vocab(),
        )

    def encode(self, prompt: Prompt) -> list[int]:
        texts = [message["content"] for message in prompt.messages] + [json.dumps(prompt.tools, ensure_ascii=False)]
        if found := self._control_text.search("\n".join(texts)):
            raise UnusableRowError(f"the text holds {found.group()}, which the model would read as a control token")
        try:
            text = self._tokenizer.apply_chat_template(
                prompt.messages, tools=list(prompt.tools) or None, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise UnusableRowError(f"the chat template refused the row: {first_line(error)}") from None
        with self._lock:
            # The template has written the BOS, if the model has one.
            return list(self._tokenizer.encode(str(text), add_special_tokens=False, verbose=False))
