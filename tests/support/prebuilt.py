"""Stores that are built once for all tests, and all of pytest's processes. A test gets a copy."""

import shutil

from filelock import FileLock

from tests.support.project import Project


class Prebuilt:
    """Each method makes the usual project in `folder`, with its store filled up to some stage."""

    def __init__(self, cache, model, request):
        self._cache, self._model, self._request = cache, model, request

    def generated(self, folder):
        return self._copy(folder, "generated", Project, lambda project: project.stages().answered())

    def validated(self, folder):
        return self._copy(folder, "validated", self.generated, lambda project: project.stages().sample_set())

    def finished(self, folder):
        from draftmill.flows.build import build_drafter
        from draftmill.flows.result import RunResult

        def run(project):
            self._request.getfixturevalue("prefect_url")
            (project.folder / "result.json").write_text(build_drafter(project.recipe()).model_dump_json())

        project = self._copy(folder, "finished", self.validated, run)
        result = (self._cache / "finished" / "result.json").read_text()
        project.result = RunResult.model_validate_json(result.replace(str(self._cache / "finished"), str(folder)))
        return project

    def _copy(self, folder, name, earlier, build):
        source = self._cache / name
        with FileLock(self._cache / f"{name}.lock"):
            if not (source / "done").exists():
                source.mkdir(exist_ok=True)
                build(Project(source, self._model) if earlier is Project else earlier(source))
                (source / "done").touch()
        shutil.copytree(source / "store", folder / "store", dirs_exist_ok=True)
        return Project(folder, self._model)
