"""Drafters guess the target's next tokens; the target verifies them."""

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.speculate import Draft, Drafter, DraftSession, Verifier, speculate

__all__ = ["Acceptance", "Draft", "DraftSession", "Drafter", "Verifier", "speculate"]
