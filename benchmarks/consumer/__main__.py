"""Consumer benchmarks. Most commands take a workspace and the name of a hoplite that has a release there."""

import click

from hoplite_core.utils import environment


def main() -> None:
    environment.disable_provider_telemetry()
    from benchmarks.consumer import clients, inference, install, publishing, serving

    commands = [
        install.benchmark_install,
        inference.benchmark_predict,
        serving.benchmark_server,
        clients.benchmark_clients,
        publishing.benchmark_publish,
    ]
    click.Group(commands=commands, help=__doc__)()


if __name__ == "__main__":
    main()
