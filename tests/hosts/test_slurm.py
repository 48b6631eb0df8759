"""The recipe in examples/, under a real SLURM."""

from tests.hosts import slurm
from tests.hosts.network import ROOT, eventually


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
        job.wait(280)
    finally:
        print(output := (checkout / "job.log").read_text())
    assert "The checkpoint reproduces the reported score." in output
    for rank, host in enumerate(network.hosts[:2]):
        assert f"ip={host.address}, pid=" in output and f"world_rank={rank}" in output

    def ray_has_ended():
        return all("raylet" not in host.run("ps", "-eo", "comm") for host in network.hosts)

    eventually(ray_has_ended, "Ray to end with the job", 60)
