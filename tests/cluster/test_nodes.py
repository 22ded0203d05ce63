import pytest

from keblm_ray.cluster.nodes import Node, launch_node_types, missing_node_types
from keblm_ray.errors import StageError


def test_one_node_does_not_stand_for_two_kinds():
    kinds = [Node(16, 0), Node(96, 8)]
    assert missing_node_types(kinds, [Node(0, 0), Node(192, 8)]) == [Node(16, 0)]
    assert missing_node_types(kinds, [Node(192, 8), Node(16, 0)]) == []


def test_a_kind_of_node_that_never_comes_is_named(monkeypatch):
    class OutOfQuota:
        autoscales, asked = True, ()

        def live_nodes(self):
            return [Node(16, 0)]

        def request_workers(self, bundles):
            self.asked += (bundles,)

    monkeypatch.setattr("keblm_ray.cluster.nodes.MINUTES_TO_LAUNCH", 0.01)
    with pytest.raises(StageError, match="has not launched a node with 96 CPU and 8 GPU"):
        launch_node_types(
            cluster := OutOfQuota(), [Node(0, 0), Node(16, 0), Node(96, 8), Node(96, 8)]
        )
    assert (cluster.asked[0], cluster.asked[-1]) == ([{"CPU": 16}, {"CPU": 96, "GPU": 8}], [])
