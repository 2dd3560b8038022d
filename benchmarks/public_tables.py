"""Public tables, each as training and test rows. docs/benchmarks.md says where the files are from."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits


class Table(NamedTuple):
    read: Callable[[Path], pd.DataFrame]
    target: str
    is_number: bool
    texts: tuple[str, ...] = ()
    rows: int | None = None  # A seeded sample of so many.

    def split(self, folder: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
        """A fifth is for the test."""
        frame = self.read(folder).sample(frac=1, random_state=0)[: self.rows].reset_index(drop=True)
        return frame[len(frame) // 5 :], frame[: len(frame) // 5]


def books(folder: Path) -> pd.DataFrame:
    frame = pd.read_excel(folder / "Predict-The-Price-Of-Books/Data_Train.xlsx")
    return frame.assign(Price=np.log1p(frame["Price"]))  # As its competition scores it.


def csv(path: str, *columns: str) -> Callable[[Path], pd.DataFrame]:
    return lambda folder: pd.read_csv(folder / path, usecols=columns or None)


R_SETS, RECOMMENDED = "Machine-Learning-with-R-datasets", "Recommended IND"
GOODBOOKS = ("title", "authors", "original_publication_year", "language_code", "books_count", "ratings_count")
TWEETS = ("text", "airline", "retweet_count", "user_timezone", "airline_sentiment")
CLOTHING = ("Title", "Review Text", "Age", "Positive Feedback Count", "Department Name", "Class Name", RECOMMENDED)

# The defaults were chosen on these.
DEVELOPMENT = {
    "cancer": Table(lambda folder: load_breast_cancer(as_frame=True).frame, "target", False),
    "wine": Table(csv(f"{R_SETS}/whitewines.csv"), "quality", True),
    "books": Table(books, "Price", True, ("Title", "Edition", "Synopsis"), 1500),
    "goodbooks": Table(
        csv("goodbooks-10k/books.csv", *GOODBOOKS, "average_rating"), "average_rating", True, ("title",), 2500
    ),
}
REPORTED = {
    "credit": Table(csv(f"{R_SETS}/credit.csv"), "default", False),
    "housing": Table(csv("data/housing/housing.csv"), "median_house_value", True, rows=20_000),
    "clothing": Table(csv("clothing_reviews/train.csv", *CLOTHING), RECOMMENDED, False, ("Title", "Review Text"), 2500),
    "tweets": Table(
        csv("kaggle-Twitter-US-Airline-Sentiment-/Tweets.csv", *TWEETS), "airline_sentiment", False, ("text",), 6000
    ),
}
FOR_ABLATION = {
    "diabetes": Table(lambda folder: load_diabetes(as_frame=True).frame, "target", True),
    "digits": Table(lambda folder: load_digits(as_frame=True).frame, "target", False, rows=1000),
    "sst2": Table(lambda folder: pd.read_json(folder / "sst2/train.jsonl", lines=True), "label", False, ("text",)),
}
TABLES = DEVELOPMENT | REPORTED | FOR_ABLATION
