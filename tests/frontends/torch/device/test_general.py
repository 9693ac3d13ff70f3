"""Recordings that differ only in sizes share a program."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import transformers

import hilo
from tests.support.torch_device import assert_same, counting, to_cpu, to_device


def compiles_for(function, shapes):
    with counting() as counts:
        for shape in shapes:
            x = torch.randn(shape)
            assert_same(function(to_device(x)), function(x))
    assert not counts.fallbacks
    return counts.compiles


def test_the_second_size_gets_a_program_for_all():
    def function(x):
        scores = (x @ x.mT).softmax(-1)
        return torch.cat([scores[:, 1:], scores[:, -1:]], 1).flatten().cumsum(0), x.mean((0, 1))

    assert compiles_for(function, [(3, 7, 4), (5, 12, 4), (2, 9, 4), (8, 5, 4), (6, 31, 4)]) == 2
    assert str(hilo.metrics().compile_log[-1].reason).endswith("now for any size")


def test_a_wrong_guess_is_found_out():
    """The first two suggest that one side is twice the other."""
    assert compiles_for(lambda x: x.t().reshape(-1).sinh(), [(6, 3), (8, 4), (5, 7), (9, 4), (6, 11)]) == 3


def test_sizes_that_operators_compute():
    def function(x):
        y = F.max_pool2d(F.conv2d(x, torch.ones(2, 2, 3, 3, device=x.device), stride=2), 2)
        return y + y.flip(-1)

    assert compiles_for(function, [(1, 2, 9, n) for n in (21, 38, 16, 55, 28, 30, 47)]) <= 3


def test_sizes_that_are_negative_or_come_before_their_factor():
    def function(x):
        n = len(x) // 2
        return x.view(n, 2).sum(1) + torch.arange(0, -n, -1, device=x.device)

    assert compiles_for(function, [(14,), (22,), (10,), (18,)]) == 2


def test_a_condition_on_sizes_is_kept():
    def function(x):
        table = torch.arange(40.0, device=x.device)
        return table[: x.numel()].view(x.shape) + x[:, :6].sum(), F.adaptive_avg_pool1d(x, 3)

    compiles_for(function, [(2, 4), (2, 5), (2, 9), (2, 6), (2, 13)])


def test_writes_at_a_moving_position(device):
    rows = torch.zeros(9, 5).to(device)
    with counting() as counts:
        for i in range(9):
            rows[i] += i / 2
            hilo.sync()
    assert rows[:, 0].tolist() == [i / 2 for i in range(9)] and counts.compiles <= 3


def test_an_integer_that_is_not_a_size():
    x = torch.randn(2, 3, 4, 5, 6)
    for dim in (2, 3, 4):
        assert_same(to_device(x).softmax(dim), x.softmax(dim))


def fine_tune(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize("count", [6, pytest.param(200, marks=pytest.mark.sweep)])
def test_fine_tuning_on_mixed_lengths(count, device):
    options = {"dim": 16, "hidden_dim": 24, "n_heads": 2, "n_layers": 1, "vocab_size": 50}
    config = transformers.DistilBertConfig(**options, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    model, batches = transformers.DistilBertForSequenceClassification(config), []
    for length in random.Random(0).choices(range(5, 60), k=count):
        ids, mask = torch.randint(50, (3, length)), torch.arange(length) < torch.tensor([[length], [3], [4]])
        batches.append({"input_ids": ids, "attention_mask": mask.long(), "labels": torch.randint(2, (3,))})
    expected = list(fine_tune(copy.deepcopy(model), batches))
    with counting() as counts:
        assert_same(list(fine_tune(model.to(device), to_device(batches))), expected)
    assert counts.compiles <= 6 and not counts.fallbacks, counts.reasons


@pytest.mark.parametrize("cache", [None, "static"])
def test_generation_stops_compiling(cache, device):
    options = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**options, vocab_size=50, eos_token_id=None)).eval()
    prompt, compiles = torch.randint(50, (1, 4)), []

    def note(ids, scores):
        compiles.append(hilo.metrics().compiles)
        return scores

    options = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": cache, "logits_processor": [note]}
    expected = copy.deepcopy(model).generate(prompt, **options)
    with counting() as counts:
        assert torch.equal(to_cpu(model.to(device).generate(prompt.to(device), **options)), expected)
    assert compiles[-7] == hilo.metrics().compiles and not counts.fallbacks, counts.reasons
