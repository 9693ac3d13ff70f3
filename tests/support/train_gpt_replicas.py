"""The benchmark's own model and batch size, on every rank, against one eager process on the joined batch."""

import torch

from benchmarks.workloads import TRAINING
from tests.support.torch_replicas import assert_follows_one_process_and_resumes


def _gpt():
    torch.manual_seed(0)
    model, _ = TRAINING["train-gpt"]()
    return model, torch.optim.AdamW(model.parameters(), 1e-3)


def check_train_gpt_follows_one_process_and_resumes(rank, count):
    def batch(step):
        # Few enough tokens to learn from, so that the loss moves.
        return torch.randint(512, (2, 8 * count, 128), generator=torch.Generator().manual_seed(step))

    assert_follows_one_process_and_resumes(_gpt, batch, rank, count)
