from draftmill.recipe import STAGES
from draftmill.stages.graph import GRAPH, inputs_of, nodes_to_run
from draftmill.stages.step import Node
from draftmill.store import Store


def test_the_stage_names_and_the_stores_layout_agree_with_the_graph(tmp_path):
    assert tuple(GRAPH) == STAGES
    for stage in GRAPH.values():
        (tmp_path / stage.name / "sums").mkdir(parents=True)
        expected = f"{stage.name}/sums" if stage.per == "dataset" else stage.name
        assert Store(str(tmp_path)).folders_of(stage.name) == [expected]


def test_a_run_has_each_nodes_inputs_before_it_wherever_it_stops(project):
    recipe = project.recipe("drafters=[ngram, eagle3, {name: long, family: eagle3}]")
    for until in STAGES:
        nodes = nodes_to_run(recipe, until)
        assert nodes[-1].stage == until
        assert all(set(inputs_of(recipe, node)) <= set(nodes[:index]) for index, node in enumerate(nodes))
    assert len(nodes) == 2 * 4 + 1 + 2 * 3
    assert [node for node in inputs_of(recipe, nodes[-1]) if node.drafter] == [
        Node("train", drafter="long"),
        Node("export", drafter="long"),
    ]
