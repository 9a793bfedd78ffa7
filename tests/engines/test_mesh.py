import pytest
import torch
from vlm_grpo.distributed.inference_copy import InferenceCopy
from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.distributed.world import World
from vlm_grpo.models.device import Placement

from tests.support.running import Parts


class RankOfEight(World):
    size = 8

    def __init__(self, rank):
        self.rank = rank


@pytest.mark.parametrize(
    ("ranks_per_copy", "axes"), [(None, {"shard": 8}), (16, {"shard": 8}), (2, {"replicate": 4, "shard": 2})]
)
def test_every_rank_of_a_sharded_mesh_has_its_own_groups(ranks_per_copy, axes):
    mesh = Mesh.sharded(RankOfEight(5), ranks_per_copy)
    assert (mesh.axes, mesh.data_size, mesh.data_rank) == (axes, 8, 5)


def test_consecutive_ranks_form_a_team_and_keep_their_own_groups():
    mesh = Mesh.sharded(RankOfEight(5), None, sequence_size=2)
    assert (mesh.team(2), mesh.data_size, mesh.data_rank) == (range(4, 6), 8, 5)


def test_a_mesh_that_leaves_out_ranks_is_refused():
    with pytest.raises(ValueError, match="8 ranks"):
        Mesh.sharded(RankOfEight(0), 3)


@torch.no_grad()
def test_the_inference_copy_runs_only_while_its_weights_are_gathered(tiny):
    policy = Parts(tiny("qwen3_vl"), "generated@2", env="maze").policy
    copy = InferenceCopy(policy, Placement(torch.device("cpu"), torch.float32, None))
    head, states = copy.model.get_output_embeddings(), torch.ones(1, policy.head.in_features)
    with copy.gathered(head, policy.runner.weight):
        assert torch.equal(head(states), policy.head(states))
        with pytest.raises(RuntimeError, match="not gathered"):
            copy.model.model.language_model.norm(states)
    with pytest.raises(RuntimeError, match="not gathered"):
        head(states)
