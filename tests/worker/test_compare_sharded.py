import pickle

import pytest
import sharded_cases
import torch

from benchmarks.sharding_faults import on_ranks
from torchrig.features.accuracy.sharded.outputs import ranks_that_join

SUM_MISSING = "a sum over ranks is missing"


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_ranks(2, sharded_cases.run_all, folder)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.fixture
def outcome_of(by_rank):
    def look_up(name):
        first, second = (outcomes[name] for outcomes in by_rank)
        assert not isinstance(first, str), first
        assert repr(first) == repr(second)
        return first

    return look_up


def test_a_missing_sum_is_named_and_its_healthy_twin_is_sound(tmp_path):
    on_ranks(2, sharded_cases.run_one_pair, tmp_path)
    outcomes = pickle.loads((tmp_path / "0.pickle").read_bytes())
    diagnosis, site = outcomes["no sum forward"]
    assert diagnosis.culprits == [site]
    assert outcomes["by hand"].ok and outcomes["by hand"].complete


@pytest.mark.parametrize(
    "name",
    [
        "by hand",
        "DTensor",
        "DDP",
        "FSDP2",
        "by_hand_in_bfloat16",
        "fsdp_in_mixed_precision",
        "compiled_dtensors",
        "fsdp_over_dtensors",
        "dtensors_between_modules",
        "sum_made_by_the_parent",
        "ddp_with_own_batches",
        "ddp_against_itself",
        "averaged by hand",
        "stated",
        "zero projection",
    ],
)
@pytest.mark.slow
def test_a_healthy_split_is_checked_whole_with_no_alarm(outcome_of, name):
    diagnosis = outcome_of(name)
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)


@pytest.mark.parametrize(
    ("fault", "direction", "ranks", "symptom"),
    [
        ("no sum forward", "forward", (0, 1), SUM_MISSING),
        ("no sum backward", "backward", (0, 1), SUM_MISSING),
        ("a second sum backward", "backward", (0, 1), "2 times too large"),
        ("a mean for a sum", "forward", (0, 1), "2 times too small"),
        ("bias added on every rank", "forward", (0, 1), "adds the bias"),
        ("a rank holds its neighbour's shard", "forward", (1,), ""),
        ("fused QKV split in one piece", "forward", (0, 1), ""),
        ("a shared weight's gradient is not summed", "backward", (0, 1), SUM_MISSING),
        ("a replica has drifted by 1%", "forward", (1,), "replicas disagree"),
    ],
)
@pytest.mark.slow
def test_a_fault_in_a_split_by_hand_is_named_with_its_shape(
    outcome_of, fault, direction, ranks, symptom
):
    diagnosis, site = outcome_of(fault)
    assert diagnosis.culprits == [site] and diagnosis.complete, str(diagnosis)
    verdict = diagnosis.faults[0]
    assert (verdict.direction, verdict.ranks) == (direction, ranks)
    assert symptom in verdict.symptom


@pytest.mark.parametrize(
    ("name", "culprit", "words"),
    [
        ("ddp_that_sums", "", "2 times too large"),
        ("ddp_that_never_syncs", "", "sum over ranks is missing"),
        ("fsdp_that_does_not_divide", "blocks.0", "2 times too large"),
        ("fsdp_with_a_faulty_layer_on_one_rank", "blocks.0.norm2", "on rank 1:"),
        ("one weight not averaged", "head", "head.weight"),
        ("masks_that_differ_between_replicas", "blocks.0.drop", "another random state"),
    ],
)
@pytest.mark.slow
def test_a_fault_among_replicas_is_named(outcome_of, name, culprit, words):
    diagnosis = outcome_of(name)
    assert diagnosis.culprits == [culprit], str(diagnosis)
    assert words in str(diagnosis)


@pytest.mark.parametrize(
    ("name", "culprit"),
    [("zero projection with no sum", "blocks.0.attention"), ("behind a zero gate", "blocks.0.mlp")],
)
@pytest.mark.slow
def test_a_wrong_split_that_zero_weights_hide_is_named(outcome_of, name, culprit):
    diagnosis = outcome_of(name)
    assert diagnosis.culprits == [culprit] and diagnosis.complete, str(diagnosis)
    assert "sum over ranks is missing" in diagnosis.faults[0].symptom


@pytest.mark.slow
def test_a_shard_that_its_values_do_not_place_is_unchecked_until_it_is_stated(outcome_of, by_rank):
    unclear = outcome_of("unclear")
    assert unclear.ok and not unclear.complete
    assert "`shards`" in unclear.missed[0].reason
    assert all(
        "0.weight cannot be cut as stated" in outcomes["stated wrongly"] for outcomes in by_rank
    )


@pytest.mark.slow
def test_one_rank_can_compare_a_plain_model_by_itself(by_rank):
    assert "has the shape [3, 2], not [3, 4]" in str(by_rank[0]["on_one_rank_alone"])


@pytest.mark.parametrize(("halves", "ranks"), [((0, 1, 0, 1), [2, 3]), ((0, 0, 1, 1), [1, 3])])
def test_split_logits_are_joined_along_their_own_axis_of_a_mesh(halves, ranks):
    logits = torch.arange(8.0).view(2, 4)
    parts = [logits.chunk(2, 1)[half] for half in halves]
    assert list(ranks_that_join(parts, 3, 1, logits)) == ranks


def test_uneven_shards_of_the_logits_are_all_joined():
    logits = torch.arange(10.0).view(2, 5)
    parts = list(logits.split([2, 1, 1, 1], 1))
    assert list(ranks_that_join(parts, 3, 1, logits)) == [0, 1, 2, 3]
