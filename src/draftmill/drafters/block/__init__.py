"""DFlash, DFlash2 and DSpark: one backbone that drafts a whole block in one pass, with three heads."""
