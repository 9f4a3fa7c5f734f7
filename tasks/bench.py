"""The task that serves drafters beside plain decoding, and times them."""

from collections.abc import Sequence
from typing import Any

from prefect import task

from draftmill.evaluation.servers import Servers
from draftmill.stages.bench import Contender, bench
from draftmill.tasks.stages import finished, task_options
from draftmill.workspace import Workspace


class Contest:
    """It is a plain class, so that Prefect doesn't search it for futures or copy it."""

    def __init__(self, servers: Servers, contenders: Sequence[Contender], asked_at: str | None = None) -> None:
        self.servers = servers
        self.contenders = contenders
        self.asked_at = asked_at


@task(**task_options("bench"))
def bench_task(workspace: Workspace, contest: Contest) -> Any:
    workspace.engine.release()
    workspace.checker.release()
    return finished(bench(workspace.store, contest.servers, contest.contenders, contest.asked_at))
