"""The engine against plain transformers, run one sequence at a time."""

import pytest
import torch

import regraft
from regraft.core.errors import ModelError
from regraft.core.tokens import Tokens
from regraft.engine.engine import Engine

import tiny
from gradients import assert_same_gradients, gradients_of
from plain_engine import LONGEST, assert_equals_plain, every_state, sequences

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", tiny.ARCHITECTURES)
def test_outputs_and_gradients_equal_plain_transformers(kind, device):
    path = "padded" if kind == "convbert" else "unpadded" if kind in tiny.UNPACKABLE else "packed"
    engine = assert_equals_plain(tiny.network(kind).to(device), path)
    assert engine.causal == (kind in (*tiny.DECODERS, *tiny.HYBRIDS, "bloom"))


@pytest.mark.parametrize("kind", ["bert", "roberta", "gpt2", "gemma2"])
@pytest.mark.parametrize(("path", "max_tokens"), [("padded", 4096), ("padded", 64), ("packed", 64)])
def test_any_path_and_budget_gives_the_same(kind, path, max_tokens):
    assert_equals_plain(tiny.network(kind), path, force_padded=path == "padded", max_tokens=max_tokens)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        *((kind, "attention interface") for kind in ("mpnet", "deberta-v2", "bloom")),
        ("t5", "position_bias"),
        ("convbert", "only equal lengths"),
    ],
)
def test_the_probe_rejects_models_that_packing_would_get_wrong(kind, cause):
    verdict = Engine(tiny.network(kind, initializer_range=0.02)).verdict
    assert verdict.path != "packed"
    assert cause in verdict.reason


@pytest.mark.parametrize("path", ["packed", "padded"])
def test_rotary_scaling_that_depends_on_length_is_kept_apart(path):
    rotary = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    network = tiny.network("phi3", rope_parameters=rotary, original_max_position_embeddings=60)
    assert_equals_plain(network, path, force_padded=path == "padded")


def test_chunks_longer_than_the_probe_are_honoured():
    sizes = tiny.GROUPED | {"intermediate_size_mlp": 48, "num_local_experts": 2}
    network = tiny.network("llama4_text", attention_chunk_size=16, attn_temperature_tuning=False, **sizes)
    assert_equals_plain(network, "packed")


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "gpt_neox", "qwen3", "gemma2"])
@pytest.mark.parametrize("path", ["packed", "padded"])
def test_a_bidirectional_decoder_equals_plain_transformers(kind, path):
    plain = tiny.network(kind, is_causal=False)
    plain.set_attn_implementation("eager")
    assert_equals_plain(tiny.network(kind), path, plain, bidirectional=True, force_padded=path == "padded")


@pytest.mark.parametrize("bidirectional", [False, True])
def test_the_last_token_moves_the_first_only_if_bidirectional(bidirectional):
    engine = Engine(tiny.network("llama"), bidirectional=bidirectional)
    first, second = (engine.map([Tokens((5, 6, 7, last))], every_state)[0, 0] for last in (8, 9))
    assert torch.equal(first, second) != bidirectional


def test_a_model_that_cannot_attend_both_ways_says_so():
    with pytest.raises(ModelError, match="cannot attend both ways"):
        Engine(tiny.network("mamba"), bidirectional=True)


@pytest.mark.parametrize("kind", ["bert", "llama", "mistral", "lfm2"])
def test_a_neighbour_does_not_change_a_sequence(kind):
    engine = Engine(tiny.network(kind))
    target = Tokens(tuple(range(50, 62)))
    alone = engine.map([target], every_state)[0]
    for start in (10, 200):
        beside = engine.map([Tokens(tuple(range(start, start + 15))), target], every_state)[1]
        torch.testing.assert_close(beside, alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "albert", "llama", "t5", "mpnet"])
def test_an_earlier_layer_equals_transformers_hidden_state(kind):
    network = tiny.network(kind)
    sequence = sequences()[0]
    expected = network(input_ids=torch.tensor([sequence.ids]), output_hidden_states=True).hidden_states[1][0]
    found = Engine(network).map(sequences(), every_state, layers=[1])[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_layers_past_the_one_read_are_not_computed():
    network = tiny.network("bert")
    engine = Engine(network)
    engine.map(sequences(), every_state, layers=[1])
    calls = []
    network.encoder.layer[1].output.register_forward_hook(lambda *_: calls.append(1))
    engine.map(sequences(), every_state, layers=[1])
    assert not calls


@pytest.mark.parametrize(("dropout", "tokens"), [(0.0, LONGEST + 3 + 40 + 61 + 3), (0.1, 295)])
def test_prefixes_are_computed_once_unless_dropout_is_on(dropout, tokens):
    engine = Engine(tiny.network("llama", dropout=dropout))
    engine.prepare_for_training()
    engine.trunk.network.train()
    engine.map(sequences(), every_state)
    assert engine.tokens == tokens


@pytest.mark.parametrize(("max_tokens", "forwards"), [(4096, 1), (150, 5)])
def test_only_a_batch_over_the_budget_is_replayed(max_tokens, forwards):
    network = tiny.network("bert", dropout=0.1)
    engine = Engine(network, max_tokens=max_tokens)
    engine.prepare_for_training()
    network.train()
    calls = []
    network.embeddings.register_forward_hook(lambda *_: calls.append(1))
    engine.map(sequences(), every_state).sum().backward()
    assert len(calls) == forwards


def test_a_replay_sees_the_dropout_of_the_first_pass(monkeypatch):
    network = tiny.network("bert", dropout=0.3).eval()
    engine = Engine(network, max_tokens=100)
    engine.prepare_for_training()
    network.train()
    batch = sequences()

    def gradient(states):
        network.zero_grad()
        states.pow(3).sum().backward()
        return gradients_of(network)

    torch.manual_seed(1)
    replayed = gradient(engine.map(batch, every_state))
    torch.manual_seed(1)
    spared = []
    monkeypatch.setattr("regraft.engine.engine.run_with_replay", lambda work, device: (spared.append(1), work())[1])
    kept = gradient(engine.map(batch, every_state))
    assert len(spared) > 1
    assert_same_gradients(replayed, kept, 1e-5)


def passes_of(model, sequences):
    """The tokens of each pass that has no graph, and of each that has one, before any backward pass."""
    sizes = {False: [], True: []}

    def read(hidden):
        sizes[torch.is_grad_enabled()].append(len(hidden.states))
        return [states.mean() for states in hidden.each()]

    model.engine.map(sequences, read)
    return sizes[False], sizes[True]


def test_only_what_is_over_the_budget_is_replayed_and_in_small_passes(backbone, monkeypatch):
    model = regraft.load(backbone("bert"), task="embed")
    model.engine.max_tokens = 40
    monkeypatch.setattr("regraft.engine.engine.CPU_PASS", 20)
    sequences = [Tokens((5 + number,) * 10) for number in range(14)]
    assert passes_of(model, sequences[:4]) == ([], [40])
    assert passes_of(model, sequences[:7]) == ([20, 10], [40])
    assert passes_of(model, sequences) == ([20] * 7, [])


def test_a_long_pair_keeps_its_shared_prefix(backbone):
    model = regraft.load(backbone("llama"), task="embed")
    model.engine.max_tokens = 16
    assert passes_of(model, [Tokens((5,) * 20 + (side,) * 4) for side in (6, 7)]) == ([], [28])
