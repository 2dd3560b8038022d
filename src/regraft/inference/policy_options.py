"""The settings that `eval` and `predict` share for a policy."""

from regraft.data.shapes.prompts import PromptReadingSettings
from regraft.generation.settings import SeededDecoding
from regraft.models.loading.processor import with_media_of
from regraft.models.loading.source import Source
from regraft.models.options import DataOptions


class PolicyOptions(DataOptions):
    data: PromptReadingSettings = PromptReadingSettings()
    rollout: SeededDecoding = SeededDecoding()

    def reading(self, saved: Source) -> PromptReadingSettings:
        """The `data.*` settings, with `template` and `chat` defaulting to those that the model was trained with."""
        trained = saved.manifest.get("prompting", {})
        if self.data.template is not None and trained.get("template"):
            trained = {}
        unset = trained.keys() - self.data.model_fields_set
        return with_media_of(saved, self.data.updated({key: trained[key] for key in unset}))
