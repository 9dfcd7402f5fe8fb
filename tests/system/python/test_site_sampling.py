import numpy as np


def test_controller_and_job_sample_the_same_sites_in_each_round(harness):
    futures = {site: harness.start_site(site) for site in "abc"}
    job = {"name": "job", "rounds": 12, "min_sites": 3, "sites_per_round": 2, "seed": 7}
    harness.connect_admin().submit(job, {"w": np.zeros(1)})
    rounds = {site: [task.round for task in tasks.result()] for site, tasks in futures.items()}
    expected = [[site for site in "abc" if round in rounds[site]] for round in range(1, 13)]
    assert len(set(map(tuple, expected))) == 3

    def run(controller):
        for site in "abc":
            harness.connect_worker(site, "own")
        controller.wait_for_sites(3)
        assert [
            controller.sample_sites(2, seed=7, round=round) for round in range(1, 13)
        ] == expected

    harness.run_controller(run, "own")


def test_warns_once_of_a_seed_that_repeats_across_rounds(harness, caplog):
    harness.start_site("a")

    def run(controller):
        controller.wait_for_sites(1)
        model = controller.load_model({"w": np.zeros(1)})
        for _ in range(3):
            targets = controller.sample_sites(1, seed=0)
            model = controller.broadcast_model(
                "train", model, targets=targets, aggregate="mean"
            ).model

    harness.run_controller(run)
    assert caplog.text.count("selects the same sites in every round") == 1
