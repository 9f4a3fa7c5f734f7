"""The drafter families that a recipe may name. They are listed by import path, so checking a recipe needs no torch."""

from importlib.metadata import entry_points

DEFAULT_FAMILY = "eagle3"
NGRAM = "ngram"
"""The baseline. It is not trained, and so it is no family."""
MTP = "mtp"
"""The head that some targets come with. It is served beside a run's drafters, and never trained."""

DRAFTER_FAMILIES = {
    "eagle3": "draftmill.drafters.eagle3.family:Eagle3Family",
    "dspark": "draftmill.drafters.block.family:DSparkFamily",
    "dflash": "draftmill.drafters.block.family:DFlashFamily",
    "dflash2": "draftmill.drafters.block.family:DFlash2Family",
}
for _installed in entry_points(group="draftmill.families"):
    if _installed.name != NGRAM:
        DRAFTER_FAMILIES.setdefault(_installed.name, _installed.value)


def register_family(name: str, import_path: str) -> None:
    """Lets recipes name a family from outside draftmill. `import_path` is `package.module:Class`."""
    if name == NGRAM or DRAFTER_FAMILIES.setdefault(name, import_path) != import_path:
        raise ValueError(f"there is already a drafter family called {name}")
