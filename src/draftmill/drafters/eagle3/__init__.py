"""EAGLE-3: one decoder layer that drafts from the target's hidden states. See docs/reference/eagle3.md."""
