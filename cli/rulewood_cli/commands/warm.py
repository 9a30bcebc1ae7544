"""The warm command."""

from tempfile import TemporaryDirectory

from rulewood.core.learner import ALGORITHMS
from rulewood_cli.output.terminal import print_notice
from rulewood_service.server.warm_up import warm_up_service
from rulewood_store import Store
from rulewood_store.operations import warm_up_algorithm, warm_up_flows


def run_command() -> None:
    """Compile and cache the kernels of every algorithm, flows and the service, so later runs start faster."""
    with TemporaryDirectory() as directory, Store(f"sqlite:///{directory}/warm.db") as store:
        for algorithm in ALGORITHMS:
            warm_up_algorithm(store, algorithm)
            print_notice(f"{algorithm} is ready.")
        warm_up_flows(store)
        print_notice("flow is ready.")
        warm_up_service(store)
        print_notice("service is ready.")
