"""From a row, whatever its shape, to a conversation in OpenAI's form."""
