"""A custom control flow. In this directory, run:

    fedmq init demo --sites a,b,c
    fedmq broker demo --exit-when-done &
    for site in a b c; do python train.py demo/sites/$site.kit & done
    python flow.py demo/admin.kit

The first round relays the model through all sites. Each later round averages two sampled sites,
with a decaying learning rate, until the mean loss of all three is below TARGET_LOSS.
"""

import sys

import numpy as np

import fedmq

MAX_ROUNDS = 30
TARGET_LOSS = 0.02


class RelayThenAverage(fedmq.ModelController):
    def run(self):
        self.wait_for_sites(3)
        model = self.load_model({"w": np.zeros(3)})
        while model.round < MAX_ROUNDS:
            model = self.train_round(model)
            self.save_model(model)
            loss = self.broadcast_model("evaluate", model, round=model.round).metrics["loss"]
            print(f"round {model.round}: loss {loss:.4f}")
            if loss < TARGET_LOSS:
                return
        self.panic(f"the loss is not below {TARGET_LOSS} after {MAX_ROUNDS} rounds")

    def train_round(self, model):
        config = {"lr": 0.5 * 0.95**model.round}
        if model.round == 0:
            return self.relay_model("train", model, config=config).model
        sites = self.sample_sites(2, seed=0, round=model.round + 1)
        return self.broadcast_model(
            "train", model, targets=sites, config=config, aggregate="mean"
        ).model


if __name__ == "__main__":
    RelayThenAverage(sys.argv[1], job="line").start()
