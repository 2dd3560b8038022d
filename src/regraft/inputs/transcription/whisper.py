"""The tokens with which Whisper's targets begin: any context, the start, the language, the task, and no timestamps."""

from collections.abc import Mapping
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from regraft.core.errors import DataError, SettingsError
from regraft.engine.media.encoders import DETECTED_LANGUAGE
from regraft.inputs.tokenizer import Ids

WHISPER_OPTIONS = ("language", "task")
TASKS = ("transcribe", "translate")
MULTILINGUAL_VOCABULARY = 51_865  # The English models' is smaller. Old configs say it in no other way.


def is_whisper(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "predict_timestamps")


class WhisperOpening:
    def __init__(self, network: Any, tokenizer: Any, options: Mapping[str, Any]) -> None:
        """`options` win over the checkpoint's. Its generation config and tokenizer are set to agree."""
        generation, vocabulary = network.generation_config, tokenizer.get_vocab()
        is_multilingual = getattr(generation, "is_multilingual", network.config.vocab_size >= MULTILINGUAL_VOCABULARY)
        self.start, self.context_start = vocabulary["<|startoftranscript|>"], vocabulary["<|startofprev|>"]
        self._no_timestamps = vocabulary["<|notimestamps|>"]
        codes = [code for code in LANGUAGES if f"<|{code}|>" in vocabulary] if is_multilingual else []
        self.language_ids = {code: vocabulary[f"<|{code}|>"] for code in codes}
        self._task_ids = {task: vocabulary[f"<|{task}|>"] for task in TASKS}
        try:
            self.language, self.task = self._resolve(self._stored_options(network) | dict(options))
        except DataError as error:
            raise SettingsError(f"model.processor.{error}") from None

        generation._from_model_config = False  # Or transformers would drop the keys below on loading.
        generation.is_multilingual, generation.return_timestamps = is_multilingual, False
        generation.decoder_start_token_id, generation.no_timestamps_token_id = self.start, self._no_timestamps
        if is_multilingual:
            generation.language, generation.task, generation.forced_decoder_ids = self.language, self.task, None
            generation.lang_to_id = {f"<|{code}|>": token_id for code, token_id in self.language_ids.items()}
            generation.task_to_id = self._task_ids
        tokenizer.language, tokenizer.task = (self.language, self.task) if is_multilingual else (None, None)
        tokenizer.set_prefix_tokens(predict_timestamps=False)

    def ids(self, options: Mapping[str, Any]) -> Ids:
        """From the start token on. `options` are one row's, which win over the model's."""
        if unknown := options.keys() - set(WHISPER_OPTIONS):
            raise DataError(f"{min(unknown)} has no effect on this model, which takes {' and '.join(WHISPER_OPTIONS)}.")
        given = {key: value for key, value in options.items() if value is not None}
        language, task = self._resolve({"language": self.language, "task": self.task} | given)
        if not self.language_ids:
            return self.start, self._no_timestamps
        language_id = self.language_ids[language] if language else DETECTED_LANGUAGE
        return self.start, language_id, self._task_ids[task], self._no_timestamps

    def language_name(self, token_id: int) -> str:
        """In English, as OpenAI's API gives it. `token_id` follows the start token."""
        return str(LANGUAGES[next((code for code, known in self.language_ids.items() if known == token_id), "en")])

    def _stored_options(self, network: Any) -> dict[str, Any]:
        """The checkpoint's language and task, from where transformers takes them."""
        stored = {key: getattr(network.generation_config, key, None) for key in WHISPER_OPTIONS}
        if any(stored.values()):
            return stored
        forced = (getattr(config, "forced_decoder_ids", None) for config in (network.generation_config, network.config))
        forced_ids = {token_id for _, token_id in next(filter(None, forced), ())}
        choices = {"language": self.language_ids, "task": self._task_ids}
        return {key: name for key, ids in choices.items() for name in ids if ids[name] in forced_ids}

    def _resolve(self, options: Mapping[str, Any]) -> tuple[str | None, str]:
        """The language's code, or None if it is to be detected, and the task. Errors begin with the option's name."""
        language, task = options.get("language"), options.get("task") or "transcribe"
        if language is not None:
            name = "no" if language is False else str(language).lower().strip("<|>")  # YAML reads Norwegian's as false.
            language = TO_LANGUAGE_CODE.get(name, name)
        if not self.language_ids:
            if language not in (None, "en") or task != "transcribe":
                problem = (
                    f"language cannot be {language!r:.40}" if task == "transcribe" else f"task cannot be {task!r:.40}"
                )
                raise DataError(f"{problem}, since this model only transcribes English.")
            return "en", task
        if language is not None and language not in self.language_ids:
            raise DataError(
                f"language must be one of the model's, and {language!r:.40} is not: {', '.join(self.language_ids)}."
            )
        if task not in TASKS:
            raise DataError(f"task must be {' or '.join(TASKS)}, not {task!r:.40}.")
        return language, task
