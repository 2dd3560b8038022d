"""Finds what a row's positives and negatives name in a corpus: a text, an id, a file, a page, a passage or a quote."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from regraft.core.media import Content
from regraft.core.progress import log
from regraft.data.cells import BadRow, ensure_list
from regraft.data.formats.documents import DOCUMENT_READERS
from regraft.data.formats.passage_ids import PassageId, parse_passage_id, passage_digest
from regraft.data.media.contents import SUFFIXES, is_empty
from regraft.data.store import Store, text_hash
from regraft.retrieval.corpus import Entry
from regraft.retrieval.index.manifest import Manifest, is_index
from regraft.retrieval.quotes import find_quotes, words

# The kinds of file that are not read are here too, so that a label which names one is refused.
OTHER_SUFFIXES = ("doc", "docx", "ppt", "pptx", "xls", "xlsx", "csv", "odt", "odp", "rtf", "epub")
FILE_SUFFIXES = (*DOCUMENT_READERS, *OTHER_SUFFIXES, *(suffix[1:] for kind in SUFFIXES.values() for suffix in kind))
FILE_NAME = re.compile(rf"(?P<file>.{{1,1000}}\.(?:{'|'.join(FILE_SUFFIXES)})(?:\.gz)?)(?P<place> ?#\S*)?", re.I)
PAGE = re.compile(r"#(?:p|page=)([0-9]{1,9})", re.IGNORECASE)
NUMBER = re.compile(r"[0-9a-f]*[0-9][0-9a-f]*")
QUOTATION_MARKS = "\"'`“”‘’«»"  # noqa: RUF001
NAME_WORDS = 6  # What ends in a file's suffix is a sentence if it has more words than this.
SAMPLE_SIZE, MANY_PASSAGES = 1000, 20
LASTING_LABELS = "Label it by its file, or by a quote from it"


class Label(NamedTuple):
    """One relevant unit, however many passages it covers."""

    passages: tuple[int, ...]  # Their indices in a corpus.
    quote: str = ""  # Two quotes are two labels, even where one passage holds both.


def unquoted(label: Content) -> str:
    return label.strip().strip(QUOTATION_MARKS) if isinstance(label, str) else ""


def file_name(label: Content) -> re.Match[str] | None:
    """Its parts, if it looks like a file's name. A few words in quotation marks are a quote."""
    count = len((bare := unquoted(label)).split(maxsplit=NAME_WORDS))
    is_name = count == 1 or (count <= NAME_WORDS and bare == str(label).strip())
    return FILE_NAME.fullmatch(bare) if is_name else None


def _path_key(path: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/")).casefold()


class LabelFinder:
    """A corpus's passages by text, by id and by file."""

    def __init__(self, corpus: Store[Entry], source: Any) -> None:
        self.corpus, self.text_hashes = corpus, list[int]()
        self._by_text: dict[int, int] = {}
        self._by_id: dict[str, list[int]] = {}
        self._by_file: dict[str, list[tuple[PassageId, int]]] = {}
        self._table_rows: list[int] = []
        self._has_passages = False
        for index, entry in enumerate(corpus):
            entry_id, text = str(entry.id), entry.text
            self.text_hashes.append(text_hash(text))
            if is_empty(text):
                continue
            self._by_text.setdefault(self.text_hashes[index], index)
            self._by_id.setdefault(entry_id, []).append(index)
            passage = parse_passage_id(entry_id)
            if FILE_NAME.fullmatch(file := passage.file if passage else entry_id):
                self._by_file.setdefault(file, []).append((passage or PassageId(file, None, 1), index))
                self._has_passages |= passage is not None
            else:
                self._table_rows.append(index)
        self._by_name: dict[str, list[tuple[str, str]]] = {}  # By a path's last part: its key, and the path.
        for file, passages in self._by_file.items():
            passages.sort(key=lambda passage: (passage[0].page or 0, passage[0].number))
            self._by_name.setdefault(posixpath.basename(_path_key(file)), []).append((_path_key(file), file))
        paths = [Path(name).expanduser() for name in ensure_list(source) if isinstance(name, str | Path)]
        paths = [Path(Manifest.read(path).corpus_folder) if is_index(path) else path for path in paths]
        folders = [path.parent if FILE_NAME.fullmatch(path.name) else path for path in paths]
        self._folders = {_path_key(path.name) for folder in folders for path in (folder, folder.resolve())}
        self._digests: dict[str, dict[str, list[int]]] = {}
        self._completed: dict[str, str] = {}

    def find(
        self, labels: Iterable[Content], positives: Mapping[Content, None]
    ) -> tuple[dict[Content, Label], dict[Content, str]]:
        """The labels that were found, and why others are refused. The rest are texts to add to the corpus."""
        found: dict[Content, Label] = {}
        problems: dict[Content, str] = {}
        texts, ids = list[str](), list[str]()
        for label in labels:
            try:
                if (index := self._by_text.get(text_hash(label))) is not None and not self._is_file(label):
                    found[label] = Label((index,))
                elif isinstance(label, str) and (passages := self._with_id(label) or self._in_file(label)):
                    found[label] = Label(tuple(passages))
                    ids.append(label)
                elif isinstance(label, str):
                    texts.append(label)
            except BadRow as error:
                problems[label] = str(error)
        if self._completed:
            message = "%d labels lack their file's folder, so %r is taken as %r, the only file of that name."
            log.warning(message, len(self._completed), *next(iter(self._completed.items())))
        if not self._has_passages:
            problem = f"is not an id of the corpus, whose first is {self.corpus[0].id!r:.60}" if texts else ""
            problems |= dict.fromkeys(self._like_ids(texts, ids), problem)
            texts = [text for text in texts if text not in problems]
        quotes = self._quotes(texts, [text for text in texts if text in positives])
        found |= {quote: Label(tuple(passages), "".join(words(quote))) for quote, passages in quotes.items()}
        if self._has_passages:
            problem = "is no file of the corpus, and no passage holds it. A quote must have the document's own words"
            problems |= {text: problem for text in texts if text not in quotes}
        return found, problems

    def _is_file(self, label: Content) -> bool:
        """A file's name means the file, even if a passage holds nothing but that name."""
        return self._has_passages and label in self._by_file

    def _with_id(self, label: str) -> list[int]:
        # A column of numbers that has a gap is read as floats.
        return self._by_id.get(label.strip()) or self._by_id.get(re.sub(r"^(\d+)\.0$", r"\1", label), [])

    def _in_file(self, label: str) -> list[int]:
        """The passages of the file, page or passage that it names, or none if it is no such name."""
        if not (name := FILE_NAME.fullmatch(unquoted(label))):
            return []
        if (file := self._file(name["file"])) is None:
            if not file_name(label) or (" " in name[0] and not self._by_file):
                return []
            hint = ". If it is a quote, put it in quotation marks" if " " in name[0] else ""
            raise BadRow(f"is not in the corpus, which has no such file. An id there is {self.corpus[0].id!r}{hint}")
        passages, place = self._by_file[file], (name["place"] or "").strip()
        if not place:
            return [index for _, index in passages]
        if page := PAGE.fullmatch(place):
            if on_page := [index for passage, index in passages if passage.page == int(page[1])]:
                return on_page
            raise BadRow(f"is not in the corpus: {file} has no page {page[1]} with any text")
        if not (wanted := parse_passage_id(file + place.lower())):
            raise BadRow(f"is no page or passage of {file}. {LASTING_LABELS}")
        if wanted.digest:
            if same_text := self._with_digest(file, wanted.digest):
                return same_text
            raise BadRow(f"is no passage of {file} now: the file or data.passage_length has changed. {LASTING_LABELS}")
        if whole := self._by_id.get(str(wanted)):
            return whole
        raise BadRow(f"gives only a passage's place, whose text depends on data.passage_length. {LASTING_LABELS}")

    def _file(self, path: str) -> str | None:
        """The corpus's file at this path, which may have the corpus's folder in front, or lack its own."""
        if path in self._by_file:
            return path
        parts = (key := _path_key(path)).split("/")
        inside = ["/".join(parts[i + 1 :]) for i, part in enumerate(parts[:-1]) if part in self._folders]
        namesakes = self._by_name.get(parts[-1], [])
        files = [file for wanted in (key, *inside) for file_key, file in namesakes if file_key == wanted]
        if len(files) == 1:
            return files[0]
        files = files or [file for file_key, file in namesakes if file_key.endswith(f"/{key}")]
        if len(files) > 1:
            raise BadRow(f"could be {files[0]} or {files[1]}. Give its path within the corpus's folder")
        if files:
            self._completed[path] = files[0]
        return next(iter(files), None)

    def _with_digest(self, file: str, digest: str) -> list[int]:
        if file not in self._digests:
            by_digest = self._digests[file] = {}
            for passage, index in self._by_file[file]:
                by_digest.setdefault(passage.digest or passage_digest(str(self.corpus[index].text)), []).append(index)
        return self._digests[file].get(digest, [])

    def _like_ids(self, texts: list[str], ids: list[str]) -> list[str]:
        """Those that differ from one of the table's ids only in numbers, or are as short as ids among labels by id."""
        most_words = max(len(label.split()) for label in ids) if texts and len(ids) >= len(texts) else 0
        single_words = {text: NUMBER.sub("0", text.strip().lower()) for text in texts if len(text.split()) == 1}
        forms = {NUMBER.sub("0", entry_id.lower()) for entry_id in self._by_id} if single_words else set()
        return [text for text in texts if single_words.get(text) in forms or len(text.split()) <= most_words]

    def _quotes(self, texts: list[str], positives: list[str]) -> dict[str, list[int]]:
        """A table may be only distractors, and hold a positive by chance. So half of them must be there."""
        documents = [[index for _, index in passages] for passages in self._by_file.values()]
        documents += ([index] for index in self._table_rows)
        if self._has_passages:
            quotes = find_quotes(texts, self.corpus, documents)
        else:
            quotes = find_quotes(sample := positives[:SAMPLE_SIZE], self.corpus, documents)
            if not quotes or len(quotes) < len(sample) / 2:
                return {}
            quotes |= find_quotes((text for text in texts if text not in quotes), self.corpus, documents)
            log.info("%d labels are read as quotes from the rows of the corpus.", len(quotes))
        if common := [quote for quote, passages in quotes.items() if len(passages) > MANY_PASSAGES]:
            message = "%d quotes are each in over %d passages, any of which counts as found: %.60r. Quote more."
            log.warning(message, len(common), MANY_PASSAGES, common[0])
        return quotes
