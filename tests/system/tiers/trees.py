"""A root and its leaves, with sites in the test's own process."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import fedmq
from support import Federation


class Tree:
    """`leaves` maps each leaf to its sites, and `direct` names the root's own sites. Instead of its
    sites a leaf may have a nested map, in which a site has an empty value."""

    def __init__(self, processes, directory, reserve_port, cleanup, leaves, direct):
        self._processes, self._directory, self._reserve_port = processes, directory, reserve_port
        self._cleanup = cleanup
        self.threads = cleanup.enter_context(ThreadPoolExecutor(16))
        self.root = Federation(processes, directory / "root", direct, reserve_port(), leaves=leaves)
        self.leaves, self.site_federations = {}, dict.fromkeys(direct, self.root)
        for name, sites in leaves.items():
            self._add_leaf(self.root, name, sites)

    def _add_leaf(self, parent, name, children):
        leaves = {
            key: children[key] for key in children if isinstance(children, dict) and children[key]
        }
        sites, port = [site for site in children if site not in leaves], self._reserve_port()
        leaf = Federation(self._processes, self._directory / name, sites, port, leaves=leaves)
        leaf.configure(upstream=f"../{parent.directory.name}/sites/{name}.kit")
        self.leaves[name] = leaf
        self.site_federations |= dict.fromkeys(sites, leaf)
        for item in leaves.items():
            self._add_leaf(leaf, *item)

    def start(self, model, **settings):
        """Starts all brokers, and returns their processes by name."""
        self.root.write_model(model)
        job = self.root.write_job(**{"min_sites": len(self.site_federations), **settings})
        leaves = {name: leaf.start_broker() for name, leaf in self.leaves.items()}
        return {"root": self.root.start_broker(job, exit_when_done=True), **leaves}

    def connect(self, site, job="job"):
        worker = fedmq.Worker(self.site_federations[site].get_kit_path(site), job)
        return self._cleanup.enter_context(contextlib.closing(worker))

    def start_sites(self, handle_task, job="job"):
        """Starts a thread per site that calls handle_task(site, task). Returns the futures."""

        def run_site(worker):
            for task in worker:
                with contextlib.suppress(fedmq.Refused):
                    handle_task(worker.site, task)

        return [
            self.threads.submit(run_site, self.connect(site, job)) for site in self.site_federations
        ]
