"""Telling which of a store's recipes this one is, so that it gets its own latest drafters and no other's."""

import os
from contextlib import suppress
from pathlib import Path

from draftmill.errors import DamagedRecordError, RecipeError
from draftmill.recipe import Recipe
from draftmill.runtime.hashing import digest
from draftmill.store import Store
from draftmill.store.files import S3_SCHEME
from draftmill.store.pointers import Identity, read_identity, read_latest, recipe_names, write_identity


def name_in(store: Store, recipe: Recipe) -> str:
    """Gives the name under which the store knows the recipe, or will know it. It writes nothing.

    A `name` in the recipe settles that. Otherwise the same file is the same recipe, and so are the same keys.
    """
    own = _identity_of(store, recipe)
    usual = recipe.name
    if own.is_named:
        return usual
    names = sorted(recipe_names(store.files), key=lambda name: name != usual)
    recorded = {name: identity for name in names if (identity := read_identity(store.files, name))}
    known = {name: other for name, other in recorded.items() if name == usual or not other.is_named}
    for name, other in known.items():
        if set(own.places) & set(other.places):
            if other.model != own.model and not _share_data(own, other):
                raise _ask_for_a_name(store, name)
            return name
    for name, other in known.items():
        is_a_checkout = name == usual and (other.model, other.datasets) == (own.model, own.datasets)
        if other.digest == own.digest and (is_a_checkout or not _are_two_files(own, other)):
            return name
    for name, other in known.items() if usual not in names else ():  # It may have been renamed, and then edited.
        if other.places and not _still_has_its_file(other) and other.model == own.model and _share_data(own, other):
            raise _ask_for_a_name(store, name)
    if usual not in names or (usual not in known and _fits_pointer(store, usual, own)):
        return usual
    for name, other in known.items():
        if usual in (name, name.rpartition("-")[0]) and _share_data(own, other) and not _are_two_files(own, other):
            raise _ask_for_a_name(store, name)
    return f"{usual[:56]}-{digest(own.places or own.digest)[:6]}"


def register(store: Store, name: str, recipe: Recipe) -> None:
    """Records the recipe as it is now. A copy of another file's keys leaves the name to that file."""
    own = _identity_of(store, recipe)
    other = read_identity(store.files, name)
    is_copy = other and not own.is_named and _still_has_its_file(other) and not set(own.places) & set(other.places)
    if not is_copy:
        write_identity(store.files, name, own)


def _identity_of(store: Store, recipe: Recipe) -> Identity:
    origin = recipe.origin
    folder = store.files.uri()
    places = [origin.file] if origin.file else []
    if origin.file and "://" not in origin.file and not folder.startswith(S3_SCHEME):
        places.append(os.path.relpath(origin.file, Path(folder).resolve()))
    datasets = [key for dataset in recipe.datasets for key in (dataset.name, digest(dataset.source))]
    return Identity(
        is_named=origin.is_named, places=places, digest=origin.digest, model=recipe.target.model, datasets=datasets
    )


def _fits_pointer(store: Store, name: str, own: Identity) -> bool:
    """Judges by the pointer alone, which is all that an earlier release stored of a recipe."""
    with suppress(DamagedRecordError):  # Reading it for the run then names the damage.
        parts = read_latest(store.files, name).values()
        datasets = {dataset for part in parts for dataset in part.datasets}
        if datasets and datasets.isdisjoint(own.datasets):
            if any(part.model == own.model for part in parts):
                raise _ask_for_a_name(store, name)
            return False
    return True


def _share_data(one: Identity, other: Identity) -> bool:
    return not set(one.datasets).isdisjoint(other.datasets)


def _are_two_files(own: Identity, other: Identity) -> bool:
    return bool(own.places) and _still_has_its_file(other)


def _still_has_its_file(identity: Identity) -> bool:
    return any("://" in place or os.path.isfile(place) for place in identity.places[:1])  # noqa: PTH113


def _ask_for_a_name(store: Store, name: str) -> RecipeError:
    return RecipeError(
        f"name: {store.files.uri()} has a recipe called {name}, and this one may be an edit of it, or another. "
        f"Give it `name: {name}` to go on with that one's drafters, or else a name of its own"
    )
