"""These are the simpler tools that a user could take instead of training a language model."""

from collections.abc import Sequence
from tempfile import TemporaryDirectory

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from sio import UserError
from sio.model.sentence_encoder import embed
from sio.prompts.question import Question

_K_MEANS_ITERATIONS = 30
_SETFIT_PAIRS_PER_EXAMPLE = 20


class Reranker:
    """A cross-encoder, which scores how relevant each passage is to a question."""

    def __init__(self, name: str) -> None:
        from sentence_transformers import CrossEncoder  # slow to import

        self._model = CrossEncoder(name)

    def rank(self, question: str, passages: Sequence[str]) -> list[int]:
        """Returns the passages' indices, with the most relevant first."""
        ranking = self._model.rank(question, list(passages), show_progress_bar=False)
        return [int(entry["corpus_id"]) for entry in ranking]


def unit_embeddings(encoder: str, texts: Sequence[str]) -> np.ndarray:
    vectors = embed(encoder, texts)
    if vectors is None:
        raise UserError(f"The study needs the sentence encoder '{encoder}', which cannot be loaded.")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def k_means_labels(
    encoder: str,
    labels: Sequence[str],
    examples: Sequence[Question],
    unlabelled: Sequence[Question],
    test: Sequence[Question],
) -> list[str]:
    """Clusters the unlabelled rows, and gives each test row the label of the nearest centre.

    Each centre starts at the mean of its class's examples and name.
    """
    texts = [question.text for question in (*unlabelled, *test, *examples)]
    names = [label.replace("_", " ") for label in labels]
    vectors = unit_embeddings(encoder, [*texts, *names])
    ends = np.cumsum([len(unlabelled), len(test), len(examples)])
    unlabelled_vectors, test_vectors, example_vectors, name_vectors = np.split(vectors, ends)

    example_labels = np.array([question.target for question in examples])
    starts = [
        np.vstack([example_vectors[example_labels == label], name_vector]).mean(0)
        for label, name_vector in zip(labels, name_vectors, strict=True)
    ]
    centres, _ = kmeans2(unlabelled_vectors, np.array(starts), iter=_K_MEANS_ITERATIONS, minit="matrix")
    nearest, _ = vq(test_vectors, centres)
    return [labels[index] for index in nearest]


def setfit_labels(
    encoder: str, labels: Sequence[str], examples: Sequence[Question], test: Sequence[Question]
) -> list[str]:
    """Trains SetFit on the examples, and labels the test rows. It needs the package `setfit`."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(encoder)
    rows = [{"text": question.text, "label": labels.index(question.target)} for question in examples]
    with TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder, num_iterations=_SETFIT_PAIRS_PER_EXAMPLE, save_strategy="no", report_to="none"
        )
        Trainer(model, arguments, Dataset.from_list(rows)).train()
    return [labels[int(index)] for index in model.predict([question.text for question in test])]
