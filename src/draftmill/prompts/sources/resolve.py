"""The kind of source that a dataset names."""

from draftmill.prompts.sources.disk import DiskSource
from draftmill.prompts.sources.files import Source
from draftmill.recipe import DatasetSettings
from draftmill.recipe.datasets import HUB_SCHEME


def resolve_source(dataset: DatasetSettings) -> Source:
    """Finds the files or the commit, and reads no rows. The remote kinds are slow to import."""
    if dataset.source.startswith(HUB_SCHEME):
        from draftmill.prompts.sources.hub import HubSource

        return HubSource(dataset)
    if "://" in dataset.source:
        from draftmill.prompts.sources.s3 import S3Source

        return S3Source(dataset)
    return DiskSource(dataset)
