"""A transformers model with its tokenizer, its adapter and the engine that runs it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import GenerationConfig

from regraft.core.errors import ModelError, SettingsError
from regraft.engine.cpu.linear import use_int8
from regraft.engine.cpu.lora import use_quick_lora
from regraft.engine.cpu.matmul import use_onednn_matmuls
from regraft.engine.cpu.norms import use_quick_norms
from regraft.engine.devices import DTYPES, default_precision
from regraft.engine.engine import Engine
from regraft.engine.parallel import sharding
from regraft.engine.parallel.world import World
from regraft.engine.replay import checkpointing_options
from regraft.inputs.limits import LENGTH_CAP
from regraft.models.adapters import lora as adapters
from regraft.models.adapters import saved as saved_adapters
from regraft.models.adapters.experts import use_lean_adapters
from regraft.models.adapters.quantize import dequantize, keep_published, published_quantization, quantize, round_weights
from regraft.models.embedders.sentence_format import angle_config
from regraft.models.loading.chat_templates import named_template, use_template
from regraft.models.loading.load_report import LoadReport, damage_message, grouped
from regraft.models.loading.network import (
    head_names,
    load_network,
    needing_only_text,
    quiet_transformers,
    refuse_missing,
    text_part,
    tower_weights,
    trunk_of,
)
from regraft.models.loading.offline import refuse_gaps
from regraft.models.loading.source import Source
from regraft.models.loading.tokenizer import (
    find_tokenizer,
    has_tokenizer,
)
from regraft.models.loading.vocabulary import make_rows
from regraft.models.saving.card import without_paths
from regraft.models.saving.source_files import copy_code, copy_licences, copy_processor, restore_config
from regraft.models.saving.weights import narrowable, save_network
from regraft.models.settings import AdapterSettings, ChatSettings, ModelSettings

# The kinds of model that someone else's adapter was trained as, by its `task_type`. Any other is an embedder.
ADAPTER_KINDS = {"SEQ_CLS": ("rerank", "reward"), "CAUSAL_LM": ("policy",)}


@dataclass(frozen=True)
class Placement:
    """Where a model runs and what for, as opposed to what it computes."""

    world: World
    force_padded: bool = False
    max_tokens: int | None = None
    precision: str | None = None  # Training's, which overrides `model.precision`.
    training: bool = False  # Only then may a head or a token be new.
    new_adapter: bool = False  # Training will attach one, so the weights stay frozen.
    chats: bool = False  # The training data is chats, whose template ends each input.
    merged: bool = False  # Fold any adapter into plain weights.
    inspecting: bool = False  # What the ledger would refuse is only noted there.
    trust_remote_code: bool = False  # As the user said of the model that this one serves.
    adapter: AdapterSettings | None = None  # As training asks. A saved adapter that differs becomes part of the base.

    @property
    def device(self) -> torch.device:
        return self.world.device


class NetworkSpec(NamedTuple):
    """What a kind of model wants built from a checkpoint."""

    kind: str
    config: Any
    auto: Any  # One of transformers' Auto classes.
    bidirectional: bool | None = None


class Backbone(nn.Module):
    @quiet_transformers()
    def __init__(self, source: Source, settings: ModelSettings, placement: Placement, spec: NetworkSpec) -> None:
        super().__init__()
        self.source = source
        # For the models that serve this one: a teacher, a retriever, a reward.
        trust = placement.trust_remote_code or settings.trust_remote_code
        self.placement = replace(
            placement, precision=placement.precision or settings.precision, trust_remote_code=trust
        )
        self.precision = placement.precision or settings.precision or default_precision(placement.device)
        refuse_gaps(source, spec.kind, not settings.tokenizer)
        self.tokenizer, self.tokenizer_source = find_tokenizer(source, settings)
        inherited = _has_adapter_of(source, spec.kind)
        asked = placement.adapter if placement.training else None
        self._replaces_adapter = inherited and asked is not None and adapters.differs(asked, source)
        continued = inherited and not self._replaces_adapter
        template, tokens = named_template(getattr(settings, "chat_template", None), settings.trust_remote_code)
        tokens = [token for token in tokens if placement.training and token not in self.tokenizer.get_added_vocab()]
        stacked, published = source.lineage[:-1], published_quantization(spec.config)
        quantized = settings.quantize or (
            _quantization(source) if inherited and source.manifest else published or "none"
        )
        frozen = inherited or placement.new_adapter or not placement.training
        if quantized != "none" and not frozen:
            mend = ", or model.quantize=none to train a copy in full precision" * (quantized == published)
            raise SettingsError(f"A model.quantize={quantized} base is frozen. To train it, set adapter.rank{mend}.")
        self.experts = (not continued or _reached_experts(source)) if settings.experts is None else settings.experts
        self.quantize = "none" if placement.merged else quantized
        self.base = source.base if continued and source.base and not placement.merged else source
        self.adapter_targets: list[str] | None = source.manifest.get("adapter_targets") if continued else None
        self._adapted: list[Any] = []  # In a list, or it would be a second parent of the same weights.

        bidirectional = getattr(spec.config, "is_causal", True) is False
        if bidirectional:
            spec.config.is_causal = True  # The engine opens the attention, once it knows that this is a decoder.
        dtype = DTYPES[self.precision if frozen else "fp32"]
        world = placement.world
        _check_sharding(world, spec.config, quantized, bool(continued and source.adapter.get("use_dora")))
        self.load_report, self.auto = LoadReport(), spec.auto
        self.stored_dtype: torch.dtype | None = None  # For saving, if it is not the one that it runs in.
        self.load_report.note_files(source, spec.kind)
        self.load_report.settle(source, settings.unused, not placement.inspecting)
        keeps = frozen and not (placement.merged or stacked[continued:]) and quantized == (published or quantized)
        # In the type that they are stored in, weights stay mapped from their files until each layer is sharded.
        mapped = world.sharded and not (stacked[continued:] or published or quantized != "none")
        if placement.training and frozen:
            for place in self.base.lineage:
                _ = place.identity  # Of the files as they are loaded, whatever becomes of them before saving.
        self._load(spec, settings, dtype, mapped=mapped, packed=keeps)
        scoring = head_names(self.network) if adapters.peft_task(self.network) == "SEQ_CLS" else []
        heads = {weight for name in scoring for weight in self.network.get_submodule(name).float().parameters()}
        self._fit_vocabulary(stacked)
        for adapter in reversed(stacked[continued:]):
            self._attach(adapter, _quantization(adapter), _reached_experts(adapter), merge=True)
        rows = len(self.network.get_input_embeddings().weight)
        self.new_token_ids = self._add_tokens([*settings.new_tokens, *tokens], placement.training)
        new_rows = len(self.network.get_input_embeddings().weight) - rows
        self.untrained_token_ids: list[int] = []  # Never trained in the base, so an adapter trains their rows too.
        self.template_options: dict[str, Any] = {}
        if isinstance(settings, ChatSettings):
            saved = source.manifest.get("settings", {}).get("chat_template_kwargs") if template is None else None
            self.template_options = (saved or {}) | settings.chat_template_kwargs
            use_template(self.tokenizer, template, self.template_options)
        self._attach(source if continued else None, quantized, self.experts, placement.merged, new_rows)
        self.load_report.settle(source, settings.unused, not placement.inspecting)
        if world.sharded:
            is_adapted = inherited or placement.new_adapter
            sharding.shard(
                self.network, trunk_of(self.network), dtype, DTYPES[self.precision], world, heads, is_adapted
            )
        elif not getattr(self.network, "is_quantized", False):
            self.network.to(placement.device)
        self.network.eval()
        self._use_quick_layers()
        with needing_only_text(source, self.network, world.size > 1):
            self.engine = Engine(
                trunk_of(self.network),
                force_padded=placement.force_padded or self.network.config.is_encoder_decoder,
                bidirectional=bidirectional if spec.bidirectional is None else spec.bidirectional,
                autocast=None if self.precision in ("fp32", "int8") else DTYPES[self.precision],
                max_tokens=placement.max_tokens,
                world=world,
            )
        if self.precision == "int8":  # After the probe, whose tolerances are for exact products.
            use_int8(self.engine.trunk)

    @property
    def peft_model(self) -> Any | None:
        """PEFT's view of the network, if it has an adapter."""
        return self._adapted[0] if self._adapted else None

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer_source.name

    @property
    def device(self) -> torch.device:
        return self.engine.trunk.device

    def refuse_damage(self) -> None:
        """Once missing weights have been looked for, since their names say more."""
        if self.load_report.damaged and not self.placement.inspecting:
            raise ModelError(damage_message(self.load_report.damaged[0]))

    def max_length(self, asked: int | None, recorded: int | None) -> int:
        limit = self.engine.trunk.max_positions
        if asked and limit and asked > limit:
            raise SettingsError(f"model.max_length={asked} is over this model's limit of {limit} tokens.")
        usual = recorded or min(self.tokenizer.model_max_length, LENGTH_CAP)
        return asked or int(min(usual, limit or usual))

    def prepare_for_training(self, asked: AdapterSettings, recompute: bool = False) -> AdapterSettings:
        """Attach the adapter, if one is asked for and none is there. Returns the adapter settings in force."""
        if self._replaces_adapter and asked.rank is None:
            asked = asked.updated({"rank": self.source.adapter["r"]})
        settings = adapters.resolve(asked, self.peft_model, self.adapter_targets)
        self.prepared_with, world = (asked, recompute), self.placement.world
        _check_sharding(world, self.network.config, self.quantize, settings.kind == "dora")
        earlier, was_training, rows = (
            self.peft_model,
            self.network.training,
            (self.new_token_ids, self.untrained_token_ids),
        )
        if earlier is None and settings.rank:
            self._adapted = [adapters.attach_fresh(self.network, settings, *rows, self.experts)]
            self.adapter_targets = list(settings.targets) if settings.targets else None
        elif earlier is not None:
            self._adapted = [adapters.with_token_rows(earlier, *rows)]
            if asked.dropout is not None:
                adapters.set_dropout(self.peft_model, asked.dropout)
        if self.peft_model is not earlier:
            self.network.train(was_training)
            self._use_quick_layers()
            sharding.shard_adapters(self.engine.trunk.network, world)
        # Its reversible layers get no gradient unless their input does.
        if self.network.config.model_type == "reformer":
            self.network.enable_input_require_grads()
        for parameter in tower_weights(self.network):
            parameter.requires_grad_(False)
        for parameter in self.network.parameters():
            if parameter.requires_grad and parameter.dtype != torch.float32:
                parameter.data = parameter.data.float()
        if recompute and not self.engine.trunk.gradient_checkpointing:
            if not self.network.supports_gradient_checkpointing:
                raise SettingsError(f"train.recompute: a {self.network.config.model_type} model cannot do that.")
            enable = getattr(self.network, "activation_checkpointing_enable", None)  # transformers has renamed it.
            (enable or self.network.gradient_checkpointing_enable)(checkpointing_options(self.device))
        self.engine.prepare_for_training()
        return settings

    @quiet_transformers()
    def attach(self, adapter: Source) -> None:
        """For inference, on a network that has none."""
        adapted, _, unread = saved_adapters.attach_saved(self.network, adapter)
        if unread:
            raise ModelError(f"The adapter has weights that this model has no place for, such as {min(unread)}.")
        self._adapted = [adapted]
        self._use_quick_layers()

    def drop_idle_adapter(self) -> None:
        """Take off an adapter that was just attached, and so changes nothing yet but the speed."""
        if self.peft_model is not None and self.base == self.source:
            self._adapted.pop().unload()

    def round_to(self, precision: str) -> None:
        """It is then saved in that type, and runs as it did on the values that it is saved with."""
        self.stored_dtype = DTYPES[precision]
        for weight in narrowable(self.network):
            weight.data = weight.data.to(self.stored_dtype).to(weight.dtype)

    def compatibility_warnings(self) -> list[str]:
        """What an adapter's folder cannot tell other libraries."""
        needs = {
            "attends both ways": self.engine.decoder and not self.engine.causal,
            "has a quantized base": self.quantize != "none",
            "has added tokens": bool(self.new_token_ids),
            "stands on another adapter": bool(self.base.adapter),
        }
        found = " and ".join(reason for reason, applies in needs.items() if applies and self.peft_model)
        return [f"This model {found}, so other libraries need `regraft export`, not its adapter."] if found else []

    @quiet_transformers()
    def write(self, folder: Path, final: Path) -> dict[str, Any]:
        """Write the weights into `folder`, which will be named `final`. Returns the manifest's part on them."""
        copy_licences(self.source, folder)
        if self.peft_model is None:
            if self.quantize != "none":
                raise ModelError("A quantized model with no adapter has nothing of its own to save.")
            save_network(self.network, folder, self.stored_dtype, self.source.lineage[-1])
            restore_config(folder, type(self.network.config), self.source)
            if self.network.config.sub_configs:
                copy_processor(self.source, folder)
            copy_code(self.source, folder)
            base = {"name": without_paths(self.base.name), "revision": self.base.revision}
            return {"base": base, "published_dtype": self.source.published_dtype}
        base = self.base.reference(final)
        config = self.peft_model.peft_config["default"]
        config.base_model_name_or_path, config.revision = base.get("copy", self.base.name), self.base.revision
        self.peft_model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
        return {"base": base, "adapter_targets": self.adapter_targets, "experts": self.experts}

    def _load(self, spec: NetworkSpec, settings: ModelSettings, dtype: torch.dtype, mapped: bool, packed: bool) -> None:
        """The whole weights under any adapters. Those that are published quantized stay so if `packed`."""
        whole, trust = self.source.lineage[-1], settings.trust_remote_code
        self._rounded_as = published_quantization(
            spec.config
        )  # The kind of quantization whose values the weights have.
        self.network, missing, unexpected = load_network(
            whole,
            spec.auto,
            spec.config,
            "auto" if mapped else dtype,
            trust,
            self.placement.device,
            settings.hub_kernels,
        )
        generation = self.source.adapter and self.source.manifest and self.source.json("generation_config.json")
        if generation and self.network.can_generate():  # An adapter ends its replies as it was trained to.
            self.network.generation_config = GenerationConfig.from_dict(generation)
        self.load_report.note_network(whole, self.network, unexpected, trust)
        if getattr(self.network, "is_quantized", False) and not packed:
            dequantize(self.network, whole.name, dtype)
        elif self._rounded_as:
            keep_published(self.network, dtype)
        head = (*(f"{name}." for name in head_names(self.network)), "pooler.")
        refuse_missing(whole, {name for name in missing if not name.startswith(head)})
        self.untrained_head = missing if self.network.base_model is not self.network else set()

    def _use_quick_layers(self) -> None:
        use_lean_adapters(self.network)
        if not self.placement.world.sharded:
            use_quick_lora(self.network)
            use_onednn_matmuls(self.network)
            use_quick_norms(self.network)

    def _attach(self, adapter: Source | None, quantized: str, experts: bool, merge: bool, new_rows: int = 0) -> None:
        """Make the base what `adapter` was trained on, and then attach it or fold it in."""
        layers = text_part(trunk_of(self.network))
        if merge and quantized not in ("none", self._rounded_as):
            round_weights(layers, quantized, experts)
        elif not (merge or quantized == "none" or getattr(self.network, "is_quantized", False)):
            quantize(self.network, layers, quantized, self.placement.device, experts, self.placement.world.fsdp)
        if adapter is None:
            return
        if merge:
            saved_adapters.untie(self.network, adapter)
        adapted, given, unread = saved_adapters.attach_saved(self.network, adapter, new_rows)
        self.untrained_head -= given
        self.load_report.tensors_used += len(given) - len(unread)
        self.load_report.not_understood += grouped(unread)
        if merge:
            saved_adapters.merge(adapted, adapter)
            self._rounded_as = None
        else:
            self._adapted = [adapted]

    def _fit_vocabulary(self, stacked: list[Source]) -> None:
        table = self.network.get_input_embeddings().weight
        if self.tokenizer.vocab_size > len(table):
            raise ModelError(
                f"The tokenizer of {self.tokenizer_name} has {len(self.tokenizer)} tokens and the model only "
                f"{len(table)}, so they do not belong together. Name the right one with model.tokenizer=NAME."
            )
        if stacked:  # An adapter may bring tokens, with only their rows or with the whole table.
            brought = (
                tensor for adapter in stacked for name, tensor in adapter.adapter_tensors.items() if "lora_" not in name
            )
            sizes = [len(t) for t in brought if t.shape[1:] == table.shape[1:] and len(t) >= len(self.tokenizer)]
            if sizes and max(sizes) < len(table):
                self.network.resize_token_embeddings(max(sizes))
            # A base's own tokenizer may have a token more than its table, and a new row would change every softmax.
            added = (
                own.adapter.get("trainable_token_indices") if own.manifest else has_tokenizer(own) for own in stacked
            )
            make_rows(self.network, [], max(sizes, default=len(self.tokenizer) * any(added)))

    def _add_tokens(self, tokens: list[str], trainable: bool) -> list[int]:
        if not tokens:
            return []
        known = len(self.tokenizer)
        if self.tokenizer.add_tokens(tokens) and len(self.tokenizer) > known and not trainable:
            raise SettingsError("model.new_tokens can be added only when training.")
        make_rows(self.network, list(range(known, len(self.tokenizer))), len(self.tokenizer))
        return sorted(set(self.tokenizer.convert_tokens_to_ids(tokens)))


def _check_sharding(world: World, config: Any, quantized: str, dora: bool) -> None:
    if world.sharded and dora:
        raise SettingsError(
            "DoRA takes the norm of whole weights, so this runs only with parallel.strategy=ddp and parallel.tensor=1."
        )
    if (
        world.sharded
        and quantized != "none"
        and (quantized != "nf4" or world.tensor_parallel or published_quantization(config))
    ):
        raise SettingsError(
            "Quantized weights can be split only by FSDP, in nf4, and from a base that is published unquantized."
        )
    if world.tensor_parallel:
        sharding.check_tp_plan(config, world.tp_size)


def _has_adapter_of(source: Source, kind: str) -> bool:
    """Whether `source` is an adapter of this kind of model. That of any other kind becomes part of the base."""
    if not source.adapter:
        return False
    if source.manifest:
        return bool(source.manifest["kind"] == kind)
    task = None if angle_config(source) else source.adapter.get("task_type")
    return kind in ADAPTER_KINDS.get(str(task), ("embed",))


def _quantization(source: Source) -> str:
    return str(source.manifest.get("settings", {}).get("quantize") or "none")


def _reached_experts(adapter: Source) -> bool:
    """The first release's adapters did not."""
    return bool(adapter.manifest.get("experts", not adapter.manifest))
