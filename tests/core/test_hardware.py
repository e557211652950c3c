import itertools

from groupmesh import hardware
from tests.support.builders import make_config


def test_ranks_that_see_only_their_own_gpus_agree_on_whether_engines_sleep(monkeypatch):
    def seeing(count):
        monkeypatch.setattr(hardware, "gpu_ids", lambda: list(map(str, range(count))))

    for gpus, replicas, processes, nodes in itertools.product((2, 3, 8), (1, 2), (1, 2), (1, 2)):
        config = make_config(
            engine={"kind": "vllm", "replicas": replicas},
            trainer={"processes": processes, "max_nodes": nodes},
        )
        seeing(gpus)
        hardware.settle_gpu_sharing(config)
        crowded = gpus < replicas + processes * nodes
        assert hardware.shares_gpu(config) == crowded
        seeing(processes)
        assert hardware.shares_gpu(config) == crowded
