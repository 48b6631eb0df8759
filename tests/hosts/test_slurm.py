"""The recipe in examples/, under a real SLURM."""

import pytest

from tests.hosts import slurm
from tests.hosts.network import PATIENCE_S, ROOT, eventually


@pytest.mark.cluster
def test_the_recipe_runs_pbt_across_two_nodes_and_frees_them(network):
    environment = slurm.start(network)
    login, checkout = network.hosts[2], network.shared / "a checkout"
    checkout.mkdir()
    (checkout / "examples").symlink_to(ROOT / "examples")
    job = login.start(
        *("sbatch", "--wait", "--cpus-per-task=2", "--output=job.log"),
        "examples/slurm_two_nodes.sbatch",
        cwd=checkout,
        **environment,
    )
    try:
        job.wait(2 * PATIENCE_S)
    finally:
        print(output := (checkout / "job.log").read_text())
    assert "The checkpoint reproduces the reported score." in output
    # Each node gives Ray one CPU, and a trial's two workers hold one each.
    assert output.count("Ray runtime started") == 2 and "/2 CPUs" in output
    assert "[PopulationBasedTraining] [Exploit]" in output

    def ray_has_ended():
        return all("raylet" not in host.run("ps", "-eo", "comm") for host in network.hosts)

    eventually(ray_has_ended, "Ray to end with the job")
