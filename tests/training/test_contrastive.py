import torch

from regraft.data.label_set import infer_label_set
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.labels import LABELLED_TEXTS
from regraft.data.shapes.reader import read_examples
from regraft.training.contrastive import ClassBatches, supervised_contrastive


def test_the_loss_is_the_mean_over_anchors_and_their_positives():
    vectors, labels = torch.randn(6, 4), [0, 0, 0, 1, 1, 2]
    logits = 7 * torch.cosine_similarity(vectors[:, None], vectors[None], dim=-1)
    losses = []
    for anchor in range(5):  # The last has no positive.
        others = [i for i in range(6) if i != anchor]
        positives = [i for i in others if labels[i] == labels[anchor]]
        losses.append((logits[anchor, others].logsumexp(0) - logits[anchor, positives]).mean())
    membership = torch.eye(3, dtype=torch.bool)[labels]
    torch.testing.assert_close(supervised_contrastive(vectors, membership, 7), torch.stack(losses).mean())


def test_every_row_of_a_batch_gets_a_positive():
    rows = [{"text": text, "label": label} for text, label in zip("abcd", ["top_up", "refund"] * 2, strict=True)]
    data = read_examples(rows, [LABELLED_TEXTS], ReadingSettings(), "train")
    for use_names, added in ((True, ["refund", "top up"]), (False, ["d", "c"])):
        inputs, membership = ClassBatches(data, infer_label_set(data), use_names).complete([0, 1], step=1)
        assert inputs == ["a", "b", *added]
        assert membership.argmax(1).tolist() == [1, 0, 0, 1]
