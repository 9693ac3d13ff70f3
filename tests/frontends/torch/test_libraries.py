"""Other libraries, and the examples, on pretrained models."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import hilo
from tests.support.torch_device import assert_same, counting, to_device

pytestmark = pytest.mark.sweep
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES = Path(__file__).parents[3] / "examples"


def classifier():
    torch.manual_seed(0)
    options = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "num_hidden_layers": 2}
    return transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, **options)


def test_sentence_transformers():
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(MINILM, device="cpu")
    sentences = ["A short one.", "This sentence is a good deal longer than the first.", "Third."]
    expected = model.encode(sentences)
    with counting() as counts:
        assert_same(model.to(hilo.device()).encode(sentences), expected)
    assert counts.executions and not counts.fallbacks


def test_a_lora_step():
    peft = pytest.importorskip("peft")
    expected = peft.get_peft_model(
        classifier(), peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"])
    )
    model = copy.deepcopy(expected).to(hilo.device())
    batch = {"input_ids": torch.randint(1000, 2000, (4, 10)), "labels": torch.tensor([0, 1, 1, 0])}
    with counting() as counts:
        for each, inputs in ((expected, batch), (model, to_device(batch))):
            each(**inputs).loss.backward()
            torch.optim.SGD(each.parameters(), 1.0).step()
        assert_same(peft.get_peft_model_state_dict(model), peft.get_peft_model_state_dict(expected))
    assert counts.executions and not counts.fallbacks


def test_trainer_through_torch_compile(tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": torch.randint(1000, 2000, (10,)), "labels": i % 2} for i in range(16)]

    def losses(model):
        options = {"max_steps": 4, "per_device_train_batch_size": 4, "logging_steps": 1, "use_cpu": True}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=data)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected, model = losses(classifier()), classifier()
    model.compile(backend="hilo")
    with counting() as counts:
        assert_same(losses(model), expected)
    assert counts.executions >= 8 and not counts.fallbacks


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("route", ["device", "compile"])
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_generation_gives_eagers_tokens(name, route, cache):
    torch.compiler.reset()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt, compiles = (
        transformers.AutoTokenizer.from_pretrained(name)("The capital of France", return_tensors="pt"),
        [],
    )

    def note(ids, scores):
        compiles.append(hilo.metrics().compiles)
        return scores

    options = {"min_new_tokens": 12, "max_new_tokens": 12, "cache_implementation": cache, "logits_processor": [note]}
    expected = copy.deepcopy(model).generate(**prompt, **options, do_sample=False)
    model.compile(backend="hilo") if route == "compile" else model.to(hilo.device())
    with counting() as counts:
        assert model.generate(**prompt.to(model.device), **options, do_sample=False).tolist() == expected.tolist()
    assert counts.executions >= 12 and not counts.fallbacks
    assert compiles[-7] == hilo.metrics().compiles, counts.reasons


@pytest.mark.parametrize(
    ("command", "output"),
    [("fine_tune.py", "4 of 4"), ("fine_tune.py --autocast", "4 of 4"), ("chat.py --tokens 20", "(?i)sky")],
)
def test_example(command, output):
    script, *options = command.split()
    done = subprocess.run([sys.executable, EXAMPLES / script, *options], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert re.search(output, done.stdout) and "fallbacks: 0" in done.stdout
