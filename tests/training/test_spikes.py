"""`training.skip_gradient_spikes`."""

import shutil

import pytest

from open_llama.training.spikes import GradientSpikes
from tests.support import FSDP2, mostly_slow, weights
from tests.support.runs import go_back, history

# On rank 0 alone, the loss of step 13 is a thousand times too large.
SPIKE = """
from open_llama.training.trainer import MixtureTrainer
compute = MixtureTrainer.compute_loss
def spiked(self, *args, **kwargs):
    here = (self.state.global_step, self.args.process_index) == (12, 0)
    return compute(self, *args, **kwargs) * (1000 if here else 1)
MixtureTrainer.compute_loss = spiked
"""


def skipped(norms, stage_starts=()):
    spikes = GradientSpikes(5, stage_starts)
    return [step for step, norm in enumerate(norms) if spikes.is_spike(step, norm)]


def test_only_a_norm_far_above_the_recent_ones_is_skipped():
    assert skipped([1] * 20 + [5, 5.1, 0.001, 1, float("inf"), 60]) == [21, 25]
    assert skipped([1] * 9 + [100]) == []


def test_a_lasting_rise_is_soon_accepted_and_at_once_in_a_new_stage():
    norms = [1] * 100 + [20] * 100
    assert skipped(norms) == list(range(100, 125))
    assert skipped(norms, stage_starts={0, 100}) == []


@pytest.mark.device
@pytest.mark.parametrize("launch", mostly_slow([{}, {"ranks": 2, "env": FSDP2}, {"ranks": 2}]), ids=str)
def test_a_spike_changes_no_weight_on_any_rank_and_a_resume_skips_it_too(trilingual, forks, two_ranks, launch, device):
    trilingual.training.update(max_steps=15, save_steps=1, eval_strategy="no", skip_gradient_spikes=10)
    forks.run(trilingual.path, *two_ranks, before=SPIKE, **launch)
    assert [line["skipped_steps"] for line in trilingual.metrics("loss")] == [0] * 12 + [1] * 3
    assert weights("out/checkpoint-13") == weights("out/checkpoint-12") != weights("out/checkpoint-14")
    shutil.copytree("out", "resumed")
    go_back("resumed", 11)
    forks.run(trilingual.path, *two_ranks, "training.output_dir=resumed", before=SPIKE, **launch)
    assert trilingual.metrics("loss", "resumed")[-1]["skipped_steps"] == 1
    if device == "cpu":
        assert weights("resumed") == weights("out") and history(trilingual, "resumed") == history(trilingual, "out")
