"""Drafters guess the target's next tokens; the target verifies them."""

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.protocol import Draft, Drafter, DraftSession, Verifier
from draftmill.drafters.verify import speculate

__all__ = ["Acceptance", "Draft", "DraftSession", "Drafter", "Verifier", "speculate"]
