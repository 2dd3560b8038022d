"""Real processes, on gloo over loopback. However a run is laid out, it must be the run of one process."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import cloudpickle
import pytest
import torch
from safetensors.torch import load_file

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.core.errors import RunError, SettingsError
from regraft.engine.parallel import sharding
from regraft.engine.parallel.settings import ParallelSettings
from regraft.engine.parallel.world import local_shard
from regraft.training.parallel.launch import launch

import tiny
from recipes import TASKS, recipe
from runs import assert_same_curve, close, curve

LAYOUTS = {
    "two": {"workers": 2},
    "three": {"workers": 3},
    "fsdp": {"workers": 2, "strategy": "fsdp"},
    "fsdp3": {"workers": 3, "strategy": "fsdp"},
    "tensor": {"workers": 2, "tensor": 2},
    "sequence": {"workers": 2, "sequence": 2},
    "sequence4": {"workers": 4, "sequence": 4},
    "sequence-fsdp": {"workers": 4, "sequence": 2, "strategy": "fsdp"},
    "both": {"workers": 4, "tensor": 2, "strategy": "fsdp"},
}
LORA = {"adapter.rank": 2}


def assert_same_run(settings, *layouts):
    expected = regraft.train(output="alone", **settings)
    steps, evaluations = tiny.read_metrics(Path("alone"))
    for layout in layouts:
        found = regraft.train(output=layout, parallel=LAYOUTS[layout], **settings)
        layout_steps, layout_evaluations = tiny.read_metrics(Path(layout))
        assert_same_curve(layout_steps, steps)
        assert layout_evaluations[-1]["eval"] == pytest.approx(evaluations[-1]["eval"], rel=1e-4, abs=1e-4)
        assert samples(layout) == samples("alone")
        assert found.drift(expected.source.manifest["check"]) < 1e-3


def samples(run):
    path = Path(run, "samples.jsonl")
    return path.exists() and [json.loads(line)["completion"] for line in path.read_text().splitlines()]


QUICK = {
    "embed": "three",
    "rerank": "two",
    "reward": "fsdp",
    "tabular": "two",
    "sft": "tensor",
    "dpo": "three",
    "kto": "two",
    "distill": "fsdp",
    "ppo": "fsdp",
    "grpo": "two",
    "classify": "two",
}


@pytest.mark.parametrize("task", QUICK)
def test_every_task_follows_the_curve_of_one_process(backbone, task):
    assert_same_run(recipe(task, backbone), QUICK[task])


@pytest.mark.thorough
@pytest.mark.parametrize("task", TASKS)
def test_so_it_does_in_the_other_layouts(backbone, task):
    assert_same_run(recipe(task, backbone), *sorted({"two", "three", "fsdp", "tensor"} - {QUICK.get(task)}))


@pytest.mark.parametrize("task", ["reward", pytest.param("ppo", marks=pytest.mark.thorough)])
def test_so_does_an_adapter_on_a_sharded_base_in_several_micro_batches(backbone, task):
    assert_same_run(recipe(task, backbone, "qwen3") | LORA | {"train.max_tokens": 60, "train.max_steps": 3}, "both")


@pytest.mark.thorough
def test_so_do_replays_recomputation_and_weights_that_a_plan_leaves_whole(backbone):
    settings = recipe("embed", backbone, "qwen3") | {"train.max_tokens": 60, "train.recompute": True}
    assert_same_run(settings, "fsdp3", "tensor")


@pytest.mark.thorough
def test_so_does_a_blend_with_the_starting_weights(backbone):
    assert_same_run(recipe("embed", backbone) | {"train.blend": 0.5}, "fsdp")


def test_so_do_two_columns_on_one_sharded_backbone(backbone):
    rows = [{"review": r["review"], "title": r["animal"] + " of mine", "liked": r["liked"]} for r in tiny.table(17)]
    settings = {"data.train": rows, "data.eval": rows, "types.title": "text", "train.max_tokens": 60}
    assert_same_run(recipe("tabular", backbone) | settings, "fsdp")


@pytest.mark.parametrize(
    ("task", "kind", "layout"),
    [
        ("dpo", "gemma2", "sequence4"),  # With a window, a cap, shared prompts, and fewer heads of keys than processes.
        pytest.param("sft", "gpt_oss", "sequence", marks=pytest.mark.thorough),  # Each process has its heads' sinks.
        pytest.param("embed", "llama", "sequence", marks=pytest.mark.thorough),
        pytest.param("grpo", "gpt2", "sequence-fsdp", marks=pytest.mark.thorough),
    ],
)
def test_so_does_a_row_that_is_split_between_processes(backbone, task, kind, layout):
    settings = {"train.max_steps": 2, "train.max_tokens": 60, "train.recompute": task == "dpo"}
    assert_same_run(recipe(task, backbone, kind) | settings, layout)


def test_so_does_qlora_with_fsdp(backbone):
    assert_same_run(recipe("sft", backbone) | LORA | {"model.quantize": "nf4", "train.max_steps": 2}, "fsdp")


def test_so_does_a_hybrid_with_fsdp(backbone):
    settings = {"train.max_steps": 2, "train.recompute": True}
    assert_same_run(recipe("grpo", backbone, "qwen3_5_text") | settings, "fsdp")


def test_so_do_the_unpadded_path_and_its_sampling(backbone):
    assert_same_run(recipe("grpo", backbone, "bloom"), "two")


def test_so_does_an_encoder_and_a_checkpoint_in_half_precision(backbone):
    assert_same_run(recipe("rerank", backbone) | {"model": backbone("bert")}, "fsdp")
    settings = recipe("sft", backbone, "gemma3_text", dtype=torch.bfloat16)
    assert_same_run(settings | {"overwrite": True}, "fsdp")


@pytest.mark.thorough
def test_so_does_ppo_from_a_trained_adapter_with_a_critic_of_its_own(backbone):
    regraft.train(output="sft", **recipe("sft", backbone) | LORA)
    settings = recipe("ppo", backbone)
    assert_same_run(settings | {"model": "sft", "critic.name": settings["rewards"][1]}, "fsdp", "tensor")


@pytest.mark.parametrize(("task", "layouts"), [("embed", ["two", None, "three"]), ("sft", ["tensor", "fsdp3", None])])
@pytest.mark.thinned(2)
def test_a_checkpoint_does_not_depend_on_the_layout(backbone, task, layouts):
    settings = recipe(task, backbone) | {"train.schedule": "constant", "train.warmup": 0}
    regraft.train(output="alone", **settings | {"train.max_steps": 6})
    for steps, layout in zip((2, 4, 6), layouts, strict=True):
        regraft.train(output="moved", parallel=LAYOUTS.get(layout, {}), **settings | {"train.max_steps": steps})
    assert_same_curve(tiny.read_metrics(Path("moved"))[0], tiny.read_metrics(Path("alone"))[0])
    found, expected = (load_file(f"{run}/model/model.safetensors") for run in ("moved", "alone"))
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def test_a_sharded_checkpoint_has_each_number_once_in_no_pickle_and_damage_is_seen(backbone, caplog):
    caplog.set_level("INFO", "regraft")
    settings = recipe("sft", backbone) | {"output": "run", "train.save_every": 2, "train.keep_checkpoints": 2}
    expected = regraft.train(parallel=LAYOUTS["fsdp3"], **settings).state_dict()
    files = sorted(Path("run/checkpoints/step-000004/training/shards").iterdir())
    assert [path.suffix for path in files] == [".safetensors"] * 3
    sizes = [sum(tensor.numel() for name, tensor in load_file(path).items() if "exp_avg/" in name) for path in files]
    assert sum(sizes) == sum(tensor.numel() for tensor in expected.values())
    assert min(sizes) > 0.3 * sum(sizes)
    files[1].write_bytes(files[1].read_bytes()[:-4] + b"1234")
    shutil.rmtree("run/model")
    torch.testing.assert_close(regraft.train(**settings).state_dict(), expected, atol=2e-4, rtol=0)
    assert "Passing over" in caplog.text and "after step 2" in caplog.text


def held_by_last(settings, world):
    """How many of the input embeddings' numbers the last process holds, and for how many it has moments."""
    loop = prepare(make_recipe(None, settings), world)
    loop.train()
    [(name, table)] = [pair for pair in loop.stepper.optimizer.parameters.items() if "embed_tokens" in pair[0]]
    moments = loop.stepper.tensors()[f"exp_avg/{name}"]
    return world.all_gather([local_shard(tensor).numel() / table.numel() for tensor in (table, moments)])[-1]


@pytest.mark.parametrize("tied", [False, True])
def test_fsdp_shards_embeddings_or_where_they_are_tied_their_moments(backbone, tied):
    settings = recipe("sft", backbone, tie_word_embeddings=tied) | {"train.max_steps": 3}
    regraft.train(output="alone", **settings)
    shares = in_workers(partial(held_by_last, settings | {"output": "run"}), "fsdp3")
    assert shares == pytest.approx([1 if tied else 1 / 3, 1 / 3], abs=0.02)
    assert_same_curve(*(tiny.read_metrics(Path(run))[0] for run in ("run", "alone")))


def sent_before_the_end(settings, world):
    """The share of all the reduced numbers that was on its way before the embeddings' last gradient was made."""
    events, reduce = [], torch.distributed.all_reduce
    loop = prepare(make_recipe(None, settings), world)
    weights = list(loop.stepper.optimizer.parameters.values())
    loop.stepper.model.backbone.network.get_input_embeddings().weight.register_hook(lambda _: events.append(None))

    def noting(numbers, **options):
        events.append(numbers.numel())
        return reduce(numbers, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("regraft.engine.parallel.world.BUCKET_SIZE", 500)
        patch.setattr(torch.distributed, "all_reduce", noting)
        loop.train()
    end, count = len(events) - events[::-1].index(None), sum(tensor.numel() for tensor in weights)
    layers = sum(tensor.numel() for name, tensor in loop.stepper.optimizer.parameters.items() if ".layers." in name)
    return sum(filter(None, events[:end])) / layers, sum(filter(None, events)) / count, events.count(None)


@pytest.mark.parametrize("task", ["embed", "dpo"])  # Replays of one part, and several parts.
def test_gradients_are_reduced_once_and_during_the_last_backward_pass(backbone, task):
    settings = recipe(task, backbone) | {"train.max_steps": 1, "train.max_tokens": 30, "data.eval": None}
    regraft.train(output="alone", **settings)
    early, times, passes = in_workers(partial(sent_before_the_end, settings | {"output": "run"}), "two")
    assert early > 0.9 and 1 <= times < 1.1 and passes > 1
    assert_same_curve(*(tiny.read_metrics(Path(run))[0] for run in ("run", "alone")))


def in_workers(work, layout):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    return launch(work, ParallelSettings(**LAYOUTS[layout]), "cpu")


def test_with_fsdp_bf16_follows_one_process(backbone):
    settings = recipe("sft", backbone, "gpt2") | {"train.precision": "bf16", "train.max_steps": 2}
    for output, layout in (("alone", {}), ("fsdp", LAYOUTS["fsdp"])):
        regraft.train(output=output, parallel=layout, **settings)
    found, expected = (curve(tiny.read_metrics(Path(run))[0]) for run in ("fsdp", "alone"))
    assert found == pytest.approx(expected, rel=2**-7)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
@pytest.mark.thinned(2)
def test_with_fsdp_sampling_may_fetch_for_each_token(backbone, kind):
    def crowding(record):
        """Runs in the first worker, which then finds no room for the gathered layers."""
        sharding.free_memory = lambda device: 0

    settings = recipe("grpo", backbone, kind) | {"train.max_steps": 2}
    regraft.train(output="alone", **settings)
    regraft.train(output="fsdp", parallel=LAYOUTS["fsdp"], callbacks=[crowding], **settings)
    assert_same_curve(*(tiny.read_metrics(Path(run))[0] for run in ("fsdp", "alone")))


def test_no_prefix_is_computed_twice_and_python_objects_reach_the_workers(backbone):
    settings = recipe("grpo", backbone) | {"rewards": [lambda completions: list(map(len, completions))]}
    settings["data.train"] = [{"prompt": f"{animal} " * 9} for animal in tiny.ANIMALS]
    for name, workers in (("alone", 1), ("two", 2)):
        regraft.train(output=name, parallel={"workers": workers}, **settings)
    alone, two = ([step["tokens"] for step in tiny.read_metrics(Path(name))[0]] for name in ("alone", "two"))
    assert two == pytest.approx(alone, rel=0.02)


@pytest.mark.parametrize("layout", ["three", "fsdp"])
@pytest.mark.thinned(2)
def test_eval_predict_and_mine_give_every_row_once(backbone, cli, layout):
    folder, rows, spread = backbone("bert"), tiny.triplets(5), {"task": "embed", "parallel": LAYOUTS[layout]}
    assert regraft.evaluate(folder, rows, **spread) == pytest.approx(regraft.evaluate(folder, rows, task="embed"))
    assert regraft.mine(folder, rows, margin=-1, **spread) == regraft.mine(folder, rows, margin=-1)
    texts = [row["positive"] for row in rows]
    file = tiny.write_jsonl(Path("texts.jsonl"), [{"text": text} for text in texts])
    assert cli("predict", folder, file, "-o", "out.jsonl", "task=embed", f"parallel={LAYOUTS[layout]}")[0] == 0
    written = [json.loads(line)["embedding"] for line in Path("out.jsonl").read_text().splitlines()]
    close(written, regraft.load(folder, task="embed").embed(texts))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gpt2", {"parallel": LAYOUTS["tensor"]}, "no plan"),
        ("llama", {"parallel": {"workers": 3, "tensor": 3}}, "must divide"),
        ("llama", {"parallel": {"workers": 3, "tensor": 2}}, "multiple"),
        ("llama", {"parallel": LAYOUTS["fsdp"], "model.quantize": "int8", **LORA}, "Quantized"),
        ("llama", {"parallel": {"workers": 3, "sequence": 3}}, "must divide"),
        ("bloom", {"parallel": LAYOUTS["sequence"]}, "cannot split this model's rows"),
        ("lfm2", {"parallel": LAYOUTS["sequence"]}, "it has recurrent layers"),
        ("llama", {"parallel": LAYOUTS["tensor"], "adapter.kind": "dora", **LORA}, "DoRA"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_before_step_one(backbone, kind, settings, message):
    with pytest.raises(SettingsError, match=message):
        regraft.train(output="run", **recipe("sft", backbone, kind) | settings)
    assert not Path("run").exists()


def test_a_failing_reward_stops_all_workers_after_a_checkpoint(backbone):
    def second_fails(prompts, calls=[]):  # noqa: B006
        calls.append(1)
        return [1 / (len(calls) < 3)] * len(prompts)

    with pytest.raises(RunError, match="second_fails failed on row"):
        regraft.train(output="run", parallel=LAYOUTS["fsdp"], **recipe("ppo", backbone) | {"rewards": [second_fails]})
    assert Path("run/checkpoints/step-000001").is_dir()
