"""From users' files to the token ids that the target sees. See docs/reference/prompts.md."""
