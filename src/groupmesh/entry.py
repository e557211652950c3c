"""How each process of the mesh starts and reports a failure."""

import logging
import sys
from collections.abc import Callable

from groupmesh.errors import GroupmeshError

# The supervisor shows what follows this mark in a log as the reason that the process ended.
ERROR_MARK = "groupmesh error: "


def run_process(main: Callable[[], object]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for package in ("__main__", "groupmesh", "groupmesh_services", "groupmesh_trainer"):
        logging.getLogger(package).setLevel(logging.DEBUG)
    try:
        main()
    except GroupmeshError as error:
        print(f"{ERROR_MARK}{error}", file=sys.stderr, flush=True)
        sys.exit(error.exit_code)
