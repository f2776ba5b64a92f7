import pickle

import mixed_batch_cases
import pytest
import torch
from torch import nn

import torchrig
from benchmarks import mixed_batches
from benchmarks.sharding_faults import on_ranks
from torchrig.core.errors import RigError
from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.sharded.joined_batch import JoinedBatch, Share


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    on_ranks(2, mixed_batch_cases.run_all, folder)
    by_rank = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]

    def look_up(name):
        first, second = (outcomes[name] for outcomes in by_rank)
        assert not isinstance(first, str), first
        assert repr(first) == repr(second)
        return first

    return look_up


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "towers, unequal shares",
        "towers in bfloat16",
        "by default, None",
        "two_plain_batch_norms",
        "towers_with_equal_inputs_on_all_ranks",
        "experts under_ddp",
        "experts averaged_in_hooks",
        "experts divided by FSDP2",
        "an_expert_with_no_tokens_on_one_rank",
        "both gather",
        "joined under DDP",
        "joined under FSDP2",
        "joined_and_tensor_parallel",
        "a loss on each rank",
        "a loss weighted by samples",
        "bfloat16 weights",
        "bfloat16 everything",
        "a_policy_that_casts_only_the_output",
        "healthy twin: gathered keys taken to be in order",
        "healthy twin: tokens returned in the wrong order",
    ],
)
def test_a_healthy_candidate_is_checked_whole_with_no_alarm(outcome_of, name):
    diagnosis = outcome_of(name)
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "culprit", "words"),
    [
        *((fault, site, "") for fault, (site, _) in mixed_batches.FAULTS.items()),
        ("summed experts under_ddp", "1", "2 times too large"),
        ("summed experts averaged_in_hooks", "1", "2 times too large"),
        ("experts not divided by FSDP2", "1", "2 times too large"),
        ("only the reference gathers", "contrast", "forward"),
        ("joined with a plain BatchNorm", "1", "6 + 9 samples"),
        ("a mean of unequal means", "criterion", "forward"),
        ("joined_with_a_fault_between_modules", "0", "very call is sound alone"),
        ("bfloat16 weights, another GELU", "1", "faulty in float32"),
        ("bfloat16 everything, another GELU", "1", "faulty in float32"),
        ("a_policy_beside_dtensors", "0", "faulty in float32"),
    ],
)
def test_a_fault_is_named(outcome_of, name, culprit, words):
    diagnosis = outcome_of(name)
    assert diagnosis.culprits == [culprit], str(diagnosis)
    assert words in str(diagnosis)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["experts under_ddp", "joined under FSDP2", "a loss on each rank"])
def test_the_end_to_end_table_holds_the_averaged_gradients(outcome_of, name):
    rows = [row for row in outcome_of(name).end_to_end if row.kind == "parameter gradient"]
    assert rows and max(row.relative for row in rows) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("fault", mixed_batches.FAULTS)
def test_by_default_a_fault_on_the_joined_batch_too_keeps_the_first_diagnosis(outcome_of, fault):
    diagnosis = outcome_of(f"by default, {fault}")
    site, _ = mixed_batches.FAULTS[fault]
    assert "contrast" in diagnosis.culprits
    assert any(f"either: {site} (" in note for note in diagnosis.notes), diagnosis


@pytest.mark.slow
def test_the_layers_that_depend_on_their_ranks_batch_are_named(outcome_of):
    assert "In 1, 5, a sample" in str(outcome_of("two_plain_batch_norms"))
    assert "In 1, a sample" in str(outcome_of("joined with a plain BatchNorm"))
    assert "BatchNorm" not in str(outcome_of("experts under_ddp").notes)


@pytest.mark.slow
def test_on_request_each_rank_is_judged_on_its_own_batch_and_the_other_way_is_named(outcome_of):
    diagnosis = outcome_of("towers_on_their_own_batches")
    assert sorted(diagnosis.culprits) == ["contrast", "norm"]
    assert 'pass batch="joined"' in str(diagnosis)


@pytest.mark.slow
def test_a_reference_that_gathers_gives_the_same_answer_every_time(outcome_of):
    first, second = outcome_of("no_gradient_through_a_gather_twice")
    assert repr(first) == repr(second)
    assert first.culprits == ["contrast"]
    assert first.faults[0].error == pytest.approx(0.5) and first.faults[0].explained < 1e-5


@pytest.mark.slow
def test_a_replay_that_fails_on_one_rank_stops_before_its_collective_on_the_other(outcome_of):
    assert "already holds NaN" in outcome_of("one_rank_cannot_replay").missed[0].reason


@pytest.mark.slow
def test_inputs_that_cannot_be_joined_are_refused_on_all_ranks(outcome_of):
    causes = ["pad them", "no samples", "single number", "one-process", "reference raises"]
    for cause, message in zip(causes, outcome_of("refusals"), strict=True):
        assert cause in message


def test_a_joined_batch_needs_ranks_and_a_live_reference(tmp_path):
    arguments = nn.Linear(2, 2), None, torch.ones(3, 2)
    with pytest.raises(RigError, match="no process group"):
        torchrig.compare(*arguments, batch="joined")
    with pytest.raises(RigError, match="save or against"):
        torchrig.compare(*arguments, batch="joined", save=tmp_path)
    with pytest.raises(ValueError, match='"own" or "joined"'):
        torchrig.compare(*arguments, batch=8)


@pytest.mark.parametrize(
    ("whole", "shapes", "share"),
    [
        ((5, 4), [(2, 4), (3, 4)], Share(0, 2, 3)),
        ((7, 5), [(7, 2), (7, 3)], Share(1, 2, 3)),  # the sequence comes first
        ((35, 4), [(14, 4), (21, 4)], Share(0, 14, 21)),  # samples and tokens in one dimension
        ((5, 5), [(5, 5), (5, 5)], None),  # every rank has gathered all of it
    ],
)
def test_a_ranks_share_lies_where_the_ranks_sizes_add_up(whole, shapes, share):
    batch = JoinedBatch(PeerRanks(), [0, 1], 1, [2, 3], ((), {}))
    assert batch.share(torch.Size(whole), [torch.Size(each) for each in shapes]) == share


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "module"),
    [
        ("gathered keys taken to be in order", "core"),
        ("tokens returned in the wrong order", "experts"),
    ],
)
def test_a_fault_in_split_tokens_or_experts_is_placed(outcome_of, kind, module):
    assert [name.rpartition(".")[2] for name in outcome_of(kind).culprits] == [module]


@pytest.mark.parametrize(
    ("how", "own"),
    [("sequence", [4, 5, 6, 7, 12, 13, 14, 15]), ("zigzag", [2, 3, 4, 5, 10, 11, 12, 13])],
)
def test_a_rank_has_its_tokens_of_each_flattened_sequence(how, own):
    batch = JoinedBatch(PeerRanks(), [0, 1], 1, [4, 4], ((), {}), how)
    share = batch.share(torch.Size([16]), [torch.Size([8])] * 2)
    assert share.of(torch.arange(16)).tolist() == own
