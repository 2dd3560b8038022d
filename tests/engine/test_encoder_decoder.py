from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, T5GemmaConfig

from regraft.core.errors import ModelError
from regraft.core.tokens import Tokens, as_record, from_record, sequence_for_targets
from regraft.engine.encoder_decoder import EncoderDecoder
from regraft.engine.engine import Engine
from regraft.engine.layout import partition
from regraft.engine.logits.logprobs import LanguageHead
from regraft.engine.replay import checkpointing_options

import tiny
from gradients import assert_same_gradients, gradients_of


def target(source, labels, start=1):
    return replace(sequence_for_targets((start, *labels), range(1, len(labels) + 1)), source=Tokens(tuple(source)))


def batch(start=1):
    """Sources of 30, 9 and 17 tokens. Equal targets follow different sources, and two of one source begin alike."""
    long, short, middle = range(10, 40), range(50, 59), range(70, 87)
    pairs = [(long, (5, 6, 7, 8)), (short, (5, 6, 7, 8)), (long, (5, 6, 9, 9, 9, 4)), (middle, (11,)), (long, (12, 13))]
    return [target(source, labels, start) for source, labels in pairs]


def head_of(network, **options):
    return LanguageHead(network, Engine(EncoderDecoder(network), **options))


@pytest.mark.parametrize("kind", tiny.ENCODER_DECODERS)
@pytest.mark.parametrize("way", ["whole", "replayed", "recomputed", "padded"])
def test_the_loss_and_its_gradient_are_those_of_transformers_with_labels(kind, way):
    network = tiny.network(kind, AutoModelForSeq2SeqLM)
    sequences = batch(network.config.decoder_start_token_id)
    expected = []
    for sequence in sequences:
        output = network(input_ids=torch.tensor([sequence.source.ids]), labels=torch.tensor([sequence.labels]))
        expected.append(output.loss * len(sequence.labels))
    sum(expected).backward()
    expected_gradients = gradients_of(network)
    network.zero_grad()

    head = head_of(network, force_padded=way == "padded", max_tokens=20 if way == "replayed" else None)
    assert head.engine.verdict.path == ("padded" if way == "padded" else "unpadded")
    if way == "recomputed":
        enable = getattr(network, "activation_checkpointing_enable", None) or network.gradient_checkpointing_enable
        enable(checkpointing_options(network.device))
    head.engine.prepare_for_training()
    network.train()
    losses = -head.logprobs(sequences).sum((1, 2))
    losses.sum().backward()
    torch.testing.assert_close(losses, torch.stack(expected))
    assert_same_gradients(gradients_of(network), expected_gradients)


@pytest.mark.parametrize("kind", tiny.ENCODER_DECODERS)
def test_each_source_token_and_each_distinct_target_token_is_computed_once(kind, monkeypatch):
    monkeypatch.setattr("regraft.engine.engine.CPU_SLACK", 1000)  # All in one call.
    head = head_of(network := tiny.network(kind, AutoModelForSeq2SeqLM))
    engine, counts = head.engine, {"encoder": set(), "decoder": set()}
    for name, found in counts.items():
        for layer in getattr(engine.trunk.network, name).modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_hook(lambda _, args, out, found=found: found.add(args[0][..., 0].numel()))
    engine.tokens = engine.padded_tokens = 0
    head.logprobs(batch(network.config.decoder_start_token_id))
    sources, targets = 30 + 9 + 17, (4 + 3 + 1) + 4 + 1
    assert counts == {"encoder": {sources}, "decoder": {sources, targets}}  # Cross-attention projects the sources.
    assert (engine.tokens, engine.padded_tokens) == (sources + targets, 5 * (30 + 6))


def test_a_head_that_caps_its_logits_by_the_decoders_config_is_the_models_own():
    stack = tiny.SIZES | tiny.GROUPED | {"final_logit_softcapping": 0.5}
    network = AutoModelForSeq2SeqLM.from_config(T5GemmaConfig(encoder=stack, decoder=stack, vocab_size=320)).eval()
    sequence = batch(start=2)[0]
    expected = network(input_ids=torch.tensor([sequence.source.ids]), labels=torch.tensor([sequence.labels])).loss
    torch.testing.assert_close(-head_of(network).logprobs(batch(start=2))[0, :4].mean(), expected)


def test_with_dropout_each_target_has_its_own_noise_in_the_source():
    head = head_of(network := tiny.network("t5", AutoModelForSeq2SeqLM, dropout=0.1))
    head.engine.prepare_for_training()
    for mode, tokens in ((True, 3 * 30 + 9 + 17 + 17), (False, 56 + 13)):
        network.train(mode)
        head.engine.tokens = 0
        head.logprobs(batch())
        assert head.engine.tokens == tokens


def test_a_long_source_is_not_padded_beside_short_ones():
    engine = Engine(EncoderDecoder(tiny.network("t5", AutoModelForSeq2SeqLM)), force_padded=True)
    sequences = [target([5 + i] * (150 if i < 2 else 10), (7, 8)) for i in range(10)]
    engine.map(sequences, lambda hidden: [states[0] for states in hidden.each()])
    assert engine.tokens == sum(sequence.size for sequence in sequences)


@pytest.mark.parametrize("shares", [False, True])
def test_ranks_are_balanced_by_sources_too(shares):
    sequences = [target([5] * 60, (7, 8)), *(target([6 + i] * 18, (7, 8)) for i in range(3))]
    assert sorted(map(sorted, partition(sequences, 2, shares))) == [[0], [1, 2, 3]]


def test_the_targets_of_one_source_stay_on_one_rank():
    sequences = [target([source] * 40, (label, 8)) for source, count in ((5, 3), (6, 1)) for label in range(count)]
    assert partition(sequences, 2, True) == [[0, 1, 2], [3]]


def test_a_source_over_the_table_of_positions_is_refused():
    head = head_of(tiny.network("bart", AutoModelForSeq2SeqLM))
    with pytest.raises(ModelError, match="161 tokens is over the model's limit of 160"):
        head.logprobs([target([5] * 161, (7,))])


def test_a_record_keeps_the_source_and_one_without_is_as_it_was():
    assert from_record(*as_record(batch()[0])) == batch()[0]
    assert as_record(Tokens((1, 2), reads=(1,), labels=(3,))) == ((1, 2), 0, (1,), (3,), False)
