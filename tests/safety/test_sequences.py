"""Random sequences of commands, for two recipes with one file name on one store."""

import json
import random
import shutil

import pytest

from tests.support.history import QUICK, WEAK, fine_tuned, id_in, other_recipe, weights_in
from tests.support.project import Project

COMMANDS = ("run", "weak run", "weak run", "follow", "promote", "pin", "gc", "gc", "publish", "new weights", "new data")


class User:
    """What one recipe's owner may expect of the store."""

    def __init__(self, file, ask):
        self.file, self._ask = file, ask
        self.keys, self.latest, self.latest_keys = [*QUICK], None, None
        self.made = {}

    def ask(self, name, *arguments, more=()):
        return self._ask(name, self.file, *arguments, keys=[*self.keys, *more])

    @property
    def weights(self):
        return [key for key in self.keys if key.startswith("target.")]

    def train(self, name, *arguments, more=()):
        earlier, has_same_weights = self.latest, self.latest_keys == self.weights
        result = self.ask(name, *arguments, more=more)
        if not any(stage["stage"] == "train" for stage in result["stages"]):
            assert has_same_weights
            return
        new = id_in(result)
        self.made[new] = self.weights, weights_in(next(s["uri"] for s in result["stages"] if s["stage"] == "export"))
        if not result["no_better"]:
            self.latest, self.latest_keys = new, self.weights
        if not has_same_weights:
            assert self.latest == new
        elif self.latest != earlier:
            assert self.ask("compare", earlier, new)["drafters"][1]["difference"]["verdict"] != "worse"
        assert weights_in(result["drafter"]) == self.made[self.latest][1]


@pytest.mark.parametrize("seed", [1, 2])
def test_the_latest_stands_and_nothing_that_is_needed_is_lost(validated, ask, command, tiny_model, seed):
    project, draw, pinned = validated, random.Random(seed), {}
    other = other_recipe(project, training={"epochs": 3, "draft_vocab_size": 64, "batch_tokens": 200, "held_out": 0.2})
    users = [User(project.recipe_file, ask), User(other, ask)]
    for user in users:
        user.train("run")
    for step, action in enumerate([*draw.sample(COMMANDS, len(COMMANDS)), "gc"]):
        user, out = draw.choice(users), project.folder / f"out-{step}"
        stored = {row["id"] for row in user.ask("runs")}
        own = sorted(each for each in stored & user.made.keys() if user.made[each][0] == user.weights)
        match action:
            case "run":
                user.train("run", more=[f"training.seed={step}"])
            case "weak run":
                user.train("run", more=[*WEAK, f"training.seed={step}"])
            case "follow":
                Project.write_prompts(project, "sums", 25 + step)
                user.train("follow", *["--only-if-better"] * draw.randrange(2))
            case "new weights":
                user.keys = [*QUICK, f"target.model={fine_tuned(tiny_model, out, 0.1)}"]
                user.train("run", more=WEAK)
            case "new data":
                user.ask("run", "--until", "validate", more=["generation.max_new_tokens=8"])
            case "promote":
                user.latest = user.ask("promote", draw.choice(own))["id"]
            case "pin":
                pinned[user.ask("pin", draw.choice(own))["id"]] = user
            case "gc":
                user.ask("gc", "--delete")
                for drafter, owner in [*pinned.items(), *((each.latest, each) for each in users)]:
                    ask("evaluate", owner.file, "--id", drafter, keys=[*QUICK, *owner.made[drafter][0]])
            case "publish":
                assert user.ask("publish", out)["id"] == user.latest
                assert command("publish", draw.choice(users).file, out)[0] == 2
                assert weights_in(out) == user.made[user.latest][1]
                shutil.rmtree(out)
        for each in users:
            assert [row["id"] for row in each.ask("runs") if row["latest"]] == [each.latest], json.dumps([step, action])
