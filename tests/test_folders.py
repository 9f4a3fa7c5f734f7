import tempfile

import pytest

from draftmill.runtime.folders import scratch_folder

pytestmark = pytest.mark.slow


def test_a_killed_runs_scratch_is_cleared_and_a_live_ones_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "draftmill-scratch-killed/content/spool").mkdir(parents=True)
    with scratch_folder() as live, scratch_folder() as other:
        assert set(tmp_path.iterdir()) == {live.parent, other.parent}
    assert list(tmp_path.iterdir()) == []
