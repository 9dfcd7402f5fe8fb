"""Gradient-boosted trees across sites, split first by rows and then by columns.

Each site runs: fedmq xgboost --kit SITE.kit -- python train.py
This is plain XGBoost and does not import fedmq. The data is the Breast Cancer Wisconsin
(Diagnostic) set by Wolberg, Street and Mangasarian, as scikit-learn ships it. Every site loads the
whole set and keeps its partition; a real site would load only its own data.
"""

import json
import os
from typing import Any

import numpy as np
import xgboost
from numpy.typing import NDArray
from sklearn.datasets import load_breast_cancer
from xgboost import collective
from xgboost.core import DataSplitMode

Array = NDArray[Any]


def split_by_rows(
    features: Array, labels: Array, test_features: Array
) -> tuple[xgboost.DMatrix, ...]:
    """Horizontal split: each site has different patients, with all features and labels."""
    partition = slice(collective.get_rank(), None, collective.get_world_size())
    return xgboost.DMatrix(features[partition], labels[partition]), xgboost.DMatrix(test_features)


def split_by_columns(
    features: Array, labels: Array, test_features: Array
) -> tuple[xgboost.DMatrix, ...]:
    """Vertical split: each site has different features of all patients. Rank 0 has the labels."""
    rank = collective.get_rank()
    partition = np.array_split(np.arange(features.shape[1]), collective.get_world_size())[rank]
    local_labels = labels if rank == 0 else None
    return (
        xgboost.DMatrix(features[:, partition], local_labels, data_split_mode=DataSplitMode.COL),
        xgboost.DMatrix(test_features[:, partition], data_split_mode=DataSplitMode.COL),
    )


def main() -> None:
    config = json.loads(os.environ["FEDMQ_CONFIG"])
    features, labels = load_breast_cancer(return_X_y=True)
    is_test = np.arange(len(labels)) % 4 == 0
    with collective.CommunicatorContext(dmlc_communicator="federated"):
        for name, split_data in ("rows", split_by_rows), ("columns", split_by_columns):
            train, test = split_data(features[~is_test], labels[~is_test], features[is_test])
            model = xgboost.train(config["params"], train, config["rounds"])
            predictions = model.predict(test)
            model.save_model(f"{name}-{collective.get_rank()}.json")
            np.save(f"{name}-{collective.get_rank()}.npy", predictions)
            if collective.get_rank() == 0:
                accuracy = np.mean((predictions > 0.5) == labels[is_test])
                print(f"split by {name}: test accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
