"""What tracing adds to a step. A tiny model makes it stand out: the spans are as many as ever."""

import os
import sys
from statistics import median

from groupmesh.local.mesh import scratch_folder
from tests.support.collectors import collector
from tests.support.commands import Project
from tests.support.models import make_model

STEPS = 60
# 3% of an arithmetic step on two cores.
TARGET_MS = 60


def main() -> None:
    with scratch_folder() as folder, collector(keep=False) as spans:
        model, medians = make_model(folder / "model"), []
        for name, environment in (("off", {}), ("on", {"OTEL_EXPORTER_OTLP_ENDPOINT": spans.url})):
            project = Project(folder / name, model, trainer__steps=STEPS)
            project.train(env=os.environ | environment)
            medians.append(1e3 * median(line["seconds"] for line in project.lines("metrics")))
    off, on = medians
    print(f"a step takes {off:.0f} ms, and {on:.0f} ms with {spans.count / STEPS:.0f} spans")
    sys.exit(on - off > TARGET_MS)


if __name__ == "__main__":
    main()
