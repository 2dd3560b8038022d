"""An encoder-decoder's sources and targets, beside what its tokenizer and transformers make of them."""

import string

import pytest
import torch
import transformers
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import regraft
from regraft.core.errors import DataError, SettingsError

import tiny
from runs import close, train
from tiny_agents import add

PROMPT, COMPLETION = "where is the cat", "the cat is in the barn"
PIECES = ["▁", *string.ascii_letters, *":.?!"]
SIZES = tiny.ENCODER_DECODERS["bart"] | {"bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 2}


@pytest.fixture
def load(backbone):
    return lambda kind="t5", **settings: regraft.load(tiny.encoder_decoder(backbone, kind), **settings)


def unigram(specials):
    return [*((token, 0.0) for token in specials), *((piece, -1.0) for piece in PIECES)]


def flan(folder="flan"):
    """As Flan-T5: a tokenizer that lacks braces and line breaks, and an output layer that is not tied."""
    tokenizer = transformers.T5Tokenizer(vocab=unigram(["<pad>", "</s>", "<unk>"]), extra_ids=0)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0, "max_position_embeddings": None}
    network = tiny.network("t5", AutoModelForSeq2SeqLM, vocab_size=len(tokenizer), tie_word_embeddings=False, **ids)
    network.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(network.shared.weight))
    network.save_pretrained(folder)
    tokenizer.model_max_length = 48
    tokenizer.save_pretrained(folder)
    return folder


def translator(kind):
    """NLLB's language token comes before the text, and mBART's after it."""
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    if kind == "mbart":
        tokenizer = transformers.MBartTokenizer(vocab=unigram(specials))
    else:
        vocab = {token: index for index, token in enumerate([*specials, *PIECES])}
        tokenizer = transformers.NllbTokenizer(vocab=vocab, merges=[], extra_special_tokens=["en_XX", "de_DE"])
    tiny.network(kind, AutoModelForSeq2SeqLM, **SIZES).save_pretrained(kind)
    tokenizer.save_pretrained(kind)
    return kind


def plain_loss(folder, prompt=PROMPT, completion=COMPLETION, **languages):
    batch = AutoTokenizer.from_pretrained(folder, **languages)(prompt, text_target=completion, return_tensors="pt")
    batch.pop("token_type_ids", None)
    return AutoModelForSeq2SeqLM.from_pretrained(folder)(**batch).loss.item()


def loss(model, prompt=PROMPT, completion=COMPLETION):
    return regraft.evaluate(model, [{"prompt": prompt, "completion": completion}])["loss"]


def texts(model, sequence):
    return [model.backbone.tokenizer.decode(ids) for ids in (sequence.source.ids, sequence.ids, sequence.labels)]


@pytest.mark.parametrize("kind", tiny.ENCODER_DECODERS)
def test_the_loss_is_that_of_transformers_on_the_tokenizers_labels(load, kind):
    model = load(kind)
    close(loss(model), plain_loss(model.source.name))


def test_a_forced_bos_is_trained_and_is_given_to_the_sampler(backbone):
    network = tiny.network("bart", AutoModelForSeq2SeqLM)
    network.generation_config.forced_bos_token_id = 2
    network.save_pretrained("forced")
    tiny.tokenizer("bert").save_pretrained("forced")
    model = regraft.load("forced")
    [prompt], [answer] = model.dialogues.prompts([PROMPT]), model.dialogues.answer(PROMPT, COMPLETION)
    assert prompt.ids == answer.ids[:2] == (0, 2)
    assert prompt.source == answer.source
    close(loss(model), plain_loss("forced"))


@pytest.mark.parametrize(("kind", "decoder_prompt"), [("m2m_100", "</s>de_DE"), ("mbart", "de_DE")])
def test_a_translator_needs_its_languages_and_keeps_them(kind, decoder_prompt):
    folder, languages = translator(kind), {"source_language": "en_XX", "target_language": "de_DE"}
    with pytest.raises(SettingsError, match=r"model\.target_language"):
        regraft.load(folder)
    with pytest.raises(SettingsError, match="has no language"):
        regraft.load(folder, **languages | {"target_language": "xx_YY"})
    model = regraft.load(folder, **languages)
    close(loss(model), plain_loss(folder, src_lang="en_XX", tgt_lang="de_DE"))
    model.save("saved")
    close(loss(regraft.load("saved")), loss(model))
    close(plain_loss("saved"), loss(model))
    [prompt], tokenizer = model.dialogues.prompts([PROMPT]), model.backbone.tokenizer
    assert "".join(tokenizer.convert_ids_to_tokens(prompt.ids)) == decoder_prompt
    generated = AutoModelForSeq2SeqLM.from_pretrained("saved").generate(torch.tensor([prompt.source.ids]), max_length=4)
    assert tuple(generated[0, : len(prompt)].tolist()) == prompt.ids


def test_a_language_is_refused_where_it_has_no_effect(load):
    with pytest.raises(SettingsError, match="no effect"):
        load(target_language="de_DE")


def test_each_reply_of_a_chat_has_the_chat_before_it_as_its_source(load):
    model, chat = load("bart"), tiny.chat("a", "the cat", "b", "the dog")
    first, second = (texts(model, sequence) for sequence in model.dialogues.answer(chat[:1], chat[1:]))
    assert first == ["<s>User: a\n\nAssistant:</s>", "</s><s>the cat", "<s>the cat</s>"]
    assert second[::2] == ["<s>User: a\n\nAssistant: the cat</s>\n\nUser: b\n\nAssistant:</s>", "<s>the dog</s>"]
    assert model.backbone.tokenizer.decode(model.dialogues.prompts([chat[:3]])[0].source.ids) == second[0]


def test_a_reply_ends_with_the_token_that_ends_its_templates_turn(backbone):
    template = tiny.CHAT_TEMPLATE.replace("</s>", "<turn>").replace("<turn>{{ m.role }}", "{{ m.role }}")
    options = {"chat_template": template.replace("<turn>assistant", "assistant")}
    model = regraft.load(tiny.encoder_decoder(backbone, "t5", tokenizer_options=options))
    [sequence] = model.dialogues.answer(tiny.chat("a"), tiny.chat("a", "the cat")[1:])
    assert texts(model, sequence)[::2] == ["user\na<turn>\nassistant\n</s>", "the cat<turn>"]
    assert sequence.labels[-1] in model.end_tokens


def test_a_prefill_begins_the_target_and_is_not_trained(load):
    model, chat = load("bart"), tiny.chat("a", "the cat")
    [prompt] = model.dialogues.prompts([chat])
    [answer] = model.dialogues.answer(chat, [{"role": "assistant", "content": " is in"}])
    assert texts(model, prompt)[:2] == ["<s>User: a\n\nAssistant:</s>", "</s><s>the cat"]
    assert (answer.source, answer.ids[: len(prompt)]) == (prompt.source, prompt.ids)
    assert texts(model, answer)[2] == " is in</s>"


def test_a_source_and_a_target_each_have_the_whole_limit(load):
    model, text = load("bart"), "the" + " cat" * 157
    [sequence] = model.dialogues.answer(text, text)
    assert (len(sequence.source), len(sequence.labels), sequence.truncated) == (160, 160, False)
    close(loss(model, text, text), plain_loss(model.source.name, text, text))
    for pair, part in (((text + " cat", "a"), "The prompt"), (("a", text + " cat"), "The answer")):
        with pytest.raises(DataError, match=f"{part} .* does not fit the context of 160 tokens"):
            model.dialogues.answer(*pair)


def test_with_a_limit_training_cuts_and_inference_refuses(load):
    model, text = load(max_length=24), "the" + " cat" * 40
    [sequence] = model.dialogues.answer(text, text)
    assert texts(model, sequence)[::2] == ["the" + " cat" * 22 + "</s>", "the" + " cat" * 23]  # No EOS in mid-text.
    assert sequence.truncated
    [prompt] = model.dialogues.prompts([tiny.chat(text, "a", "the dog")], may_truncate=True)
    assert (texts(model, prompt)[0], prompt.truncated) == ("User: the dog\n\nAssistant:</s>", True)
    with pytest.raises(DataError, match="does not fit"):
        model.generate([text])


def test_without_a_table_of_positions_training_may_widen_the_context():
    folder, rows = flan(), [{"prompt": "a" * 70, "completion": "b"}]
    with pytest.raises(DataError, match=r"context of 48 tokens.*may also be higher"):
        train(folder, rows, task="sft")
    train(folder, rows, task="sft", model__max_length=80)
    assert regraft.load("run").max_length == 80


def test_a_row_with_no_prompt_is_refused(backbone):
    folder = tiny.encoder_decoder(backbone, "t5")
    for task, row in (("sft", {"text": "the cat"}), ("dpo", {"chosen": "the cat", "rejected": "the dog"})):
        with pytest.raises(DataError, match=r"Row 1: .* has no prompt"):
            train(folder, [row], task=task)


def test_a_target_that_the_tokenizer_cannot_write_is_refused_before_the_first_step(caplog):
    rows = [{"prompt": "a", "completion": "b\nc"}] * 9 + [{"prompt": "c", "completion": "{d}"}]
    with pytest.raises(DataError, match=r"Row 10: The tokenizer has no token for \['\{', '\}'\]"):
        train(flan(), rows, task="sft", train__max_steps=1)
    assert caplog.text.count("reads a line break as a space") == 1


def test_one_message_names_the_unwritable_characters_of_all_rows():
    rows = [{"prompt": "a", "completion": text} for text in ("b", "c<", "{d", "e{")]
    with pytest.raises(DataError, match=r"Row 2: .* for \['\{', '<'\].* in 3 of 4 rows"):
        train(flan(), rows, task="sft")


def test_a_pair_of_transcripts_is_split_after_the_last_header_that_they_share(load):
    dialogues, prompt = load().dialogues, "Human: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
    assert dialogues.answers("", prompt + " I do", prompt + " I go") == dialogues.answers(prompt, " I do", " I go")


def test_new_rows_of_large_embeddings_start_as_far_apart_as_the_old_ones():
    model = regraft.load(flan(), training=True, new_tokens=["{", "}"])
    table = model.backbone.network.get_input_embeddings().weight
    assert table.std() > 0.5 and (table[-1] - table[-2]).norm() > 0.5 * (table[10] - table[11]).norm()


def test_a_special_token_may_lack_its_row(backbone):
    folder = tiny.encoder_decoder(backbone, "bart")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"mask_token": tokenizer.convert_ids_to_tokens(tiny.VOCABULARY - 1)})
    network = AutoModelForSeq2SeqLM.from_pretrained(folder)
    network.resize_token_embeddings(tiny.VOCABULARY - 1)
    for part in (tokenizer, network):
        part.save_pretrained("short")
    model = regraft.load("short")
    assert tokenizer.vocab_size == tiny.VOCABULARY and model.generate(["a"], max_new_tokens=2)
    with pytest.raises(DataError, match="not of the model"):
        model.generate([f"a {tokenizer.mask_token}"])


def test_what_it_cannot_read_in_a_prompt_is_named_once(caplog):
    regraft.load(flan()).dialogues.prompts(["a {b", "c {d"])
    assert caplog.text.count("no token for ['{'], so the model cannot read") == 1


def test_tools_are_refused_where_it_cannot_write_a_call():
    with pytest.raises(DataError, match="The model cannot write a tool call"):
        train(flan(), [{"prompt": "a"}], task="grpo", tools=[add], rewards=[lambda completions: [0] * len(completions)])


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.thinned(2)
def test_new_tokens_let_it_write_them_and_leave_its_output_layer_alone(rank):
    folder, row = flan(), {"prompt": "a", "completion": "{b c\nd}"}
    settings = {"model__new_tokens": ["{", "}", "\n"], "adapter__rank": rank, "train__learning_rate": 1e-4}
    model, _ = train(folder, [row], task="sft", train__max_steps=2, **settings)
    [sequence] = model.dialogues.answer(*row.values())
    assert "".join(model.backbone.tokenizer.convert_ids_to_tokens(sequence.labels)) == "{▁b▁c\n▁d}</s>"
    regraft.export(model, "merged")
    close(plain_loss("merged", *row.values()), loss(model, *row.values()))
    before, after = map(AutoModelForSeq2SeqLM.from_pretrained, (folder, "merged"))
    torch.testing.assert_close(after.lm_head.weight[:-3], before.lm_head.weight, atol=1e-3, rtol=0)
    start = regraft.load(folder, training=True, new_tokens=settings["model__new_tokens"]).backbone.network
    for name in ("lm_head.weight", "decoder.embed_tokens.weight"):
        assert 0 < (after.get_parameter(name)[-2] - start.get_parameter(name)[-2]).abs().max() < 1e-3
