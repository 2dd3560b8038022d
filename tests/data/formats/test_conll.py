import gzip
from pathlib import Path

import pytest

from regraft import DataError
from regraft.data.shapes.entities import TagReadingSettings, read_tagged

FILES = {
    "eng.train": "-DOCSTART- -X- -X- O\n\n#1 NN I-NP O\nAda NNP I-NP I-PER\nKing NNP I-NP I-PER\n\n\nran VBD I-VP O\n",
    "wnut.conll": "#1\tO\r\nAda\tB-PER\r\nKing\tI-PER\r\n\t\r\nran\tO",
    "spaces.txt": "\ufeff# id 7 domain=en\n#1 _ _ O\nAda _ _ B-PER\nKing _ _ I-PER\n\n# id 8\nran _ _ O\n\n",
    "tag_first.bio": "O\t#1\nB-PER\tAda\nI-PER\tKing\n\nO\tran\n",
    "germeval.tsv": "#\ta\t[b]\n1\t#1\tO\tO\n2\tAda\tB-PER\tO\n3\tKing\tI-PER\tB-LOC\n\n1\tran\tO\tO\n",
    "train.txt.gz": "# newdoc\n#1 O\nAda B-PER\nKing L-PER\n\nran O\n",
}


def read(name, **settings):
    return list(read_tagged(name, TagReadingSettings(**settings), "train"))


@pytest.mark.parametrize("name", FILES)
def test_the_usual_layouts_give_the_same_sentences(name):
    Path(name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(FILES[name].encode()))
    assert [(row.text, row.spans) for row in read(name)] == [("#1 Ada King", [(3, 11, "PER")]), ("ran", [])]


def test_conllu_gives_parts_of_speech_within_its_own_text_and_another_column_can_be_picked():
    words = ["1-2\tAda's\t_\t_\t_", "1\tAda\tada\tPROPN\tNNP", "2\t's\tbe\tAUX\tVBZ", "2.1\tx\tx\tX\tX"]
    Path("a.conllu").write_text("# sent_id = 1\n# text = Ada's\n" + "".join(w + "\t_\t0\troot\t_\t_\n" for w in words))
    [row], [other] = read("a.conllu"), read("a.conllu", columns={"tags": "column_5"})
    assert (row.text, row.spans, other.tags) == ("Ada's", [(0, 3, "PROPN"), (3, 5, "AUX")], ["NNP", "VBZ"])


def test_a_tsv_file_with_a_header_is_a_table():
    Path("a.tsv").write_text("tokens\ttags\nAda ran\tB-PER O\n\nBo\tB-PER\n")
    assert [row.text for row in read("a.tsv")] == ["Ada ran", "Bo"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Ada B-PER\nran O\n\nfar\n", "line 4: read as CoNLL, it has 1 columns where other lines have 2"),
        ("Ada ran far\n", "is not CoNLL"),
        ("Ada\nran\n", "no column for tags"),
        ("\n", "has no rows"),
    ],
)
def test_a_file_that_is_not_tagged_conll_says_so(content, message):
    Path("a.txt").write_text(content)
    with pytest.raises(DataError, match=message):
        read("a.txt")
