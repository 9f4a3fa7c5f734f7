"""The command line in a process of its own, forked from one that has done the imports. They take ten seconds."""

import multiprocessing
import os
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.slow_imports"])


def fork(function, *arguments):
    process = _CONTEXT.Process(target=function, args=arguments)
    process.start()
    return process


class ForkedRun:
    """`draftmill run`, with the parts of `subprocess.Popen` that the tests use."""

    def __init__(self, project, *arguments, prefect_url):
        self._files = [project.folder / name for name in ("stdout", "stderr")]
        words = ["run", str(project.recipe_file), *arguments]
        self._process = fork(_run, words, dict(os.environ), prefect_url, self._files)
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def communicate(self, timeout=None):
        self._process.join(timeout)
        return [file.read_text() for file in self._files]


def _run(words, environment, prefect_url, files):
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    from draftmill.cli import main

    os.environ.update(environment, PREFECT_API_URL=prefect_url)
    for descriptor, file in enumerate(files, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    with temporary_settings(
        {PREFECT_API_URL: prefect_url, PREFECT_API_AUTH_STRING: environment.get("PREFECT_API_AUTH_STRING")}
    ):
        sys.exit(main(words))
