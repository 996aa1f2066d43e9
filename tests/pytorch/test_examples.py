"""The examples run, and agree with plain PyTorch: tiny on the emulator, and as users run them on a GPU."""

import importlib
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

ROOT = Path(__file__).parents[2]
TEXT = ROOT / "docs" / "attention.md"


@pytest.fixture
def long_text(tmp_path):
    """Too long to be learnt by heart."""
    text = tmp_path / "text"
    text.write_bytes(b"".join(path.read_bytes() for path in sorted((ROOT / "src").rglob("*.py"))))
    return text


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return lambda name: importlib.import_module(name).main


@pytest.fixture
def emulated_example(example, emulator, monkeypatch):
    monkeypatch.setattr("comparison.gpu", lambda: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 0)
    return example


def assert_both_learn_alike(runs, fall):
    """The runs part a little in bfloat16, so each fifth of the steps is compared by its mean."""
    plain, ours = (torch.stack([part.mean() for part in runs[name].results.chunk(5)]) for name in runs)
    assert plain[-1] < plain[0] - fall
    torch.testing.assert_close(ours, plain, rtol=0.02, atol=0)


def share_of_equal_tokens(runs):
    assert len(runs["warpmark"].results.unique()) > 2
    return (runs["PyTorch"].results == runs["warpmark"].results).float().mean()


def test_tiny_bdh(emulated_example, capsys):
    runs = emulated_example("train_bdh")(TEXT, steps=10, batch=4, length=24, layers=2, heads=2, neurons=16, width=16)
    assert_both_learn_alike(runs, 0.03)
    assert "loss at step 10" in capsys.readouterr().out


def test_tiny_finetuning(emulated_example):
    runs = emulated_example("finetune_paged")(TEXT, steps=3, batch=2, prefix=16, length=7, layers=1)
    assert_both_learn_alike(runs, 0.03)


def test_tiny_decoding(emulated_example):
    assert (
        share_of_equal_tokens(emulated_example("decode_paged")(steps=4, batch=3, longest=15, layers=1, graph=False))
        == 1
    )


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("train_bdh", ["missing.txt"], "does not exist"),
        ("train_bdh", [TEXT, "--length", "1000000"], "1,000,001"),
        ("train_bdh", [TEXT, "--neurons", "7"], "in pairs"),
        ("finetune_paged", [TEXT, "--prefix", "17"], "whole pages"),
    ],
)
def test_bad_arguments_are_explained(example, name, arguments, message):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(example(name))
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 2 and message in result.output


@pytest.mark.gpu
def test_bdh_follows_plain_pytorch_for_200_steps_and_repeats_its_bits(cuda, example, long_text):
    runs, again = example("train_bdh")(long_text), example("train_bdh")(long_text)
    assert len(runs["warpmark"].results) == 200
    assert torch.equal(runs["warpmark"].results, again["warpmark"].results)
    assert_both_learn_alike(runs, 0.5)


@pytest.mark.gpu
def test_finetuning(cuda, example, long_text):
    assert_both_learn_alike(example("finetune_paged")(long_text, steps=30), 0.5)


@pytest.mark.gpu
def test_decoding(cuda, example):
    assert share_of_equal_tokens(example("decode_paged")()) > 0.98
