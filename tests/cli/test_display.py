import time

from draftmill.cli.display import describe
from draftmill.runtime.progress import Meter


def test_rate_and_time_left_leave_out_what_an_earlier_run_did():
    meter = Meter("generate", "samples", total=1000, resumed=500, advanced=100, started=time.monotonic() - 50)
    assert describe(meter) == "600/1,000 samples, 2.0/s, 0:03:20 left, 100 new and 500 done earlier"
