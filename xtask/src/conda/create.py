"""Makes an environment of conda-forge's packages, with the arguments of `micromamba create`."""

import argparse
import asyncio

import rattler


async def create(arguments):
    records = await rattler.solve(
        ["conda-forge"], arguments.packages, virtual_packages=rattler.VirtualPackage.detect()
    )
    if arguments.no_deps:
        wanted = {package.split("=")[0] for package in arguments.packages}
        records = [record for record in records if record.name.normalized in wanted]
    await rattler.install(records, arguments.prefix, show_progress=False)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("packages", nargs="+")
parser.add_argument("--no-deps", action="store_true")
parser.add_argument("--prefix", required=True)
asyncio.run(create(parser.parse_args()))
