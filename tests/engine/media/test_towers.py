"""A trained tower's gradient under replays, and a frozen one's cached features as what they depend on changes."""

import pytest
import torch
from transformers import LlavaModel

import regraft
from regraft.engine import engine
from regraft.engine.media import towers
from regraft.models.settings import AdapterSettings

from gradients import assert_same_gradients
from runs import first_update, nudge
from tiny_media import IMAGE, media_file


def settings_for(folder):
    rows = [
        {"images": [media_file("image", s) for s in seeds], "text": "a cat"} for seeds in ([0, 1, 2], [3, 0], [5, 6])
    ]
    return {"task": "sft", "model": folder, "data.train": rows}


@pytest.mark.thinned(8)
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("adapter", [{"adapter.rank": 2, "adapter.dropout": 0.3}, {"model.dropout": 0.2}])
def test_a_replayed_tower_has_the_gradient_of_one_that_is_not(multimodal, monkeypatch, kind, recompute, adapter):
    """DPO couples its sequences, so within a replayed micro-batch each tower is replayed again."""
    settings = settings_for(multimodal(kind)) | adapter | {"model.train_towers": True, "train.max_tokens": 20}
    rows = [
        {"images": row["images"], "prompt": "what", "chosen": "a cat", "rejected": "bad"}
        for row in settings["data.train"]
    ]
    settings |= {"task": "dpo", "data.train": rows}
    replays, replay = {towers: 0, engine: 0}, towers.run_with_replay

    def gradients(run, **extra):
        for module in replays:
            monkeypatch.setattr(module, "run_with_replay", lambda *given, module=module: run(module, *given))
        torch.manual_seed(0)
        return first_update(**settings | extra)[1]

    def counting(module, work, device):
        replays[module] += 1
        return replay(work, device)

    found = gradients(counting, **{"train.recompute": recompute})

    assert all(replays.values())
    assert any(gradient.any() for name, gradient in found.items() if "visual" in name or "vision" in name)
    assert_same_gradients(found, gradients(lambda module, work, device: work()))


def logprob(model):
    [(_, completion)] = model.completions([{"image": media_file("image", 0)}], max_new_tokens=1)
    return completion.sample.full_logprobs[0]


def test_an_adapted_tower_or_another_precision_gets_no_cached_features(multimodal, monkeypatch):
    folder = multimodal("llava")
    logprob(regraft.load(folder))
    trained = regraft.load(folder, training=True, train_towers=True)
    trained.prepare_for_training(AdapterSettings(rank=2))
    nudge(trained)
    trained.save("adapter")
    models = trained, regraft.load("adapter"), regraft.load(folder, precision="bf16")

    found = list(map(logprob, models))

    monkeypatch.setattr(towers, "cached_features", lambda identity, media, compute, on_disk: compute())
    assert found == list(map(logprob, models))


def test_features_that_are_added_to_a_trained_embedding_follow_it(multimodal, monkeypatch):
    """As Molmo's are."""
    features = LlavaModel.get_image_features

    def with_placeholder(self, *args, **kwargs):
        output = features(self, *args, **kwargs)
        row = self.get_input_embeddings()(self.ids)[self.ids == IMAGE][0]
        output.pooler_output = [tokens + row for tokens in output.pooler_output]
        return output

    forward = LlavaModel.forward

    def noting_ids(self, input_ids=None, **kwargs):
        self.ids = input_ids
        return forward(self, input_ids, **kwargs)

    model = regraft.load(multimodal("llava"), training=True)
    model.prepare_for_training()
    monkeypatch.setattr(LlavaModel, "get_image_features", with_placeholder)
    monkeypatch.setattr(LlavaModel, "forward", noting_ids)
    before, table = logprob(model), model.backbone.network.get_input_embeddings().weight
    with torch.no_grad():
        table[IMAGE] += torch.randn_like(table[IMAGE])

    assert logprob(model) != pytest.approx(before, abs=1e-3)
    [prompt] = [c.prompt for _, c in model.completions([{"image": media_file("image", 0)}], max_new_tokens=1)]
    model.engine.map([prompt], lambda hidden: [states[-1, 0, :1] for states in hidden.each()]).sum().backward()
    assert table.grad[IMAGE].any()
