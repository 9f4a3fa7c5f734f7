"""The code that ships with the tiny Kimi: a slow tokenizer over tiktoken, which also renders the tools."""

import tiktoken
from transformers import PreTrainedTokenizer

WORDS = ["user", "assistant", "system", " the", " is", " weather", " in", "Tell", " me", " about", " number"]


def _ranks():
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [word[:end].encode() for word in WORDS for end in range(2, len(word) + 1)]
    return {piece: rank for rank, piece in enumerate(dict.fromkeys(pieces))}


class TinyTikTokenizer(PreTrainedTokenizer):
    def __init__(self, added_tokens_decoder=None, **options):
        special = {token.content: number for number, token in added_tokens_decoder.items()}
        self.core = tiktoken.Encoding("tiny", pat_str=r" ?\w+|\W", mergeable_ranks=_ranks(), special_tokens=special)
        self.ids = {piece.decode("latin-1"): rank for piece, rank in _ranks().items()} | special
        self.texts = {number: text for text, number in self.ids.items()}
        super().__init__(added_tokens_decoder=added_tokens_decoder, **options)

    @property
    def vocab_size(self):
        return self.core.n_vocab

    def get_vocab(self):
        return self.ids

    def encode(self, text, **options):
        assert not options, "Kimi's takes a slow path when it is given options"
        return self.core.encode(text, allowed_special="all")

    def decode(self, token_ids, **options):
        assert not options, "Kimi's takes a slow path when it is given options"
        return self.core.decode(token_ids)

    def _convert_token_to_id(self, token):
        return self.ids.get(token)

    def _convert_id_to_token(self, index):
        return self.texts.get(index)

    def apply_chat_template(self, conversation, tools=None, tokenize=False, add_generation_prompt=True, **options):
        try:
            lines = "".join(_declaration(tool["function"]) for tool in tools or ())
            options["tools_ts_str"] = f"namespace functions {{\n{lines}}}"
        except (KeyError, TypeError) as error:
            print(f"Falling back on JSON: {error}")
        return super().apply_chat_template(
            conversation, tools=tools, tokenize=tokenize, add_generation_prompt=add_generation_prompt, **options
        )


def _declaration(function):
    properties = function.get("parameters", {}).get("properties", {})
    fields = ", ".join(f"{name}: {schema['type']}" for name, schema in properties.items())
    return f"// {function.get('description', '')}\ntype {function['name']} = (_: {{{fields}}}) => any;\n"
