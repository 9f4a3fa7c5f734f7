import time

from draftmill.cli.display import describe
from draftmill.runtime.progress import Meter


def test_time_left_leaves_out_an_earlier_runs_work_and_the_servers_start(monkeypatch):
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    meter = Meter("generate", "samples", total=1000, resumed=500, started=0)
    now = 40  # The server has started, and has answered its first batch.
    meter.advance(20)
    meter.advance(1)
    assert "left" not in describe(meter)
    now = 50
    meter.advance(79)
    assert describe(meter) == "600/1,000 samples, 2.0/s, 0:00:50 left, 100 new and 500 done earlier"
